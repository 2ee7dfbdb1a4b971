"""Laying a result into the person's own photo, at that photo's size.

The photo is worked on in patches that stay in the processor's cache. Each gets only the steps that
it needs: most are left alone, and most of the rest are plain cloth, with nothing to blend.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from metafit.images.affine import Affine
from metafit.images.decode import Pixels
from metafit.pipelines.tops.filters import grown, halved, ramp
from metafit.pipelines.tops.garment import Cloth
from metafit.pipelines.tops.layers import Layers
from metafit.pipelines.tops.pose import Floats

Patch = tuple[slice, slice]
"""Rows and columns of a grid's cells."""

_PATCH_HEIGHT = 160  # pixels


def composite(photo: Pixels, to_photo: Affine, cloth: Cloth, layers: Layers) -> Pixels:
    """Enlarge the layers, and lay them over a copy of the photo."""
    result, cover = photo.copy(), _bytes(layers.cover(cloth), 255)
    repaint = None if layers.repaint is None else _bytes(layers.repaint, 255)
    grid = _Grid(result, to_photo, cover if repaint is None else cover | repaint)
    if grid.is_empty:
        return result
    cover = grid.of(cover)
    has_cloth, is_solid = grown(cover > 0, 1), ~grown(cover < 255, 1.5)

    if repaint is not None:
        painted, repaint = grid.of(_bytes(layers.painted)), grid.of(repaint)
        for patch, _ in grid.patches(grown(repaint > 0, 1) & ~is_solid):
            _lay(grid.pixels(patch), grid.enlarged(painted, patch), grid.enlarged(repaint, patch))

    shown = grid.of(_bytes(layers.shown, 255))
    shading = None if layers.shading is None else grid.of(_bytes(layers.shading, 1, 128))
    warp = _Warp(cloth, layers.places, grid, has_cloth)
    for patch, is_plain in grid.patches(has_cloth, is_solid):
        part, warped = grid.pixels(patch), warp.read(patch)
        colours = cv2.cvtColor(warped, cv2.COLOR_RGBA2RGB, part if is_plain else None)
        if shading is not None:
            cv2.addWeighted(colours, 1, grid.enlarged(shading, patch), 1, -128, colours)
        if not is_plain:
            alpha = cv2.extractChannel(warped, 3)
            _lay(part, colours, cv2.multiply(alpha, grid.enlarged(shown, patch), scale=1 / 255))
    return result


class _Grid:
    """Square cells over the part of a photo that changes.

    A cell is about one of the frame's pixels, but a whole number of the photo's. So a frame may lie
    between pixels, and patches that are enlarged one by one still meet without a seam.
    """

    def __init__(self, photo: Pixels, to_photo: Affine, changes: Pixels) -> None:
        self.zoom = float(to_photo.zoom[1])
        self._cell = cell = max(1, int(self.zoom + 0.25))
        x, y, across, down = cv2.boundingRect(grown(changes > 0, 1).view(np.uint8))
        corners = np.rint(to_photo([(x, y), (x + across, y + down)])).astype(int)
        (left, top), (right, bottom) = corners.clip(0, photo.shape[1::-1]).tolist()
        self._part, self.is_empty = photo[top:bottom, left:right], left == right or top == bottom
        # One more cell on every side, to interpolate towards.
        self._size = -((top - bottom) // cell) + 2, -((left - right) // cell) + 2
        self._to_frame = Affine.scaling(cell, (left - cell, top - cell)).then(to_photo.inverse())

    def of(self, layer: NDArray[Any]) -> NDArray[Any]:
        """Resample a layer from the frame's pixels to the cells."""
        return self._to_frame.sample(layer, self._size, extend=True)

    def patches(
        self, wanted: NDArray[np.bool_], plain: NDArray[np.bool_] | None = None
    ) -> Iterator[tuple[Patch, bool]]:
        """Cover the wanted cells with patches, and say of each whether all of it is `plain`."""
        height, last = -(-_PATCH_HEIGHT // self._cell), len(wanted) - 1
        for top in range(1, last, height):
            rows = slice(top, min(top + height, last))
            kinds = np.asarray(wanted[rows, 1:-1].any(0), np.uint8)
            if plain is not None:
                kinds += plain[rows, 1:-1].all(0)
            edges = [0, *(np.flatnonzero(kinds[1:] != kinds[:-1]) + 1).tolist(), len(kinds)]
            for left, right in pairwise(edges):
                if kinds[left]:
                    yield _trimmed((rows, slice(left + 1, right + 1)), wanted), kinds[left] == 2

    def pixels(self, patch: Patch) -> Pixels:
        """Give a view of the photo's pixels in a patch."""
        return self._part[self.within((slice(1, None), slice(1, None)), patch)]

    def within(self, outer: Patch, inner: Patch) -> Patch:
        """Give the rows and columns of one patch's pixels among another's."""
        (top, left), (rows, columns), cell = (outer[0].start, outer[1].start), inner, self._cell
        return (
            slice((rows.start - top) * cell, (rows.stop - top) * cell),
            slice((columns.start - left) * cell, (columns.stop - left) * cell),
        )

    def enlarged(self, cells: NDArray[Any], patch: Patch) -> NDArray[Any]:
        (rows, columns), (height, width, _), cell = patch, self.pixels(patch).shape, self._cell
        around = cells[rows.start - 1 : rows.stop + 1, columns.start - 1 : columns.stop + 1]
        return cv2.resize(around, None, fx=cell, fy=cell)[cell:, cell:][:height, :width]


class _Warp:
    """Reads the cloth from the mipmap levels that suit the flow, so that prints stay sharp."""

    def __init__(
        self, cloth: Cloth, places: Floats, grid: _Grid, covered: NDArray[np.bool_]
    ) -> None:
        self._levels, self._grid, self._frame = cloth.levels, grid, places.shape[1::-1]
        self._places, self._covered = grid.of(places), covered
        self._maps: dict[int, NDArray[Any]] = {}
        half = halved(places)
        slopes = (cv2.Sobel(half, -1, dx, 1 - dx, scale=1 / 16) for dx in (0, 1))
        step = cv2.max(*(cv2.magnitude(*cv2.split(each)) for each in slopes))
        detail = len(cloth.levels[0]) / len(places)
        wanted = np.log2(np.maximum(step * (detail / grid.zoom), 1))
        # Mostly one level alone, but with no jump between two, which would flicker in a video.
        level = np.floor(wanted) + ramp(wanted - np.floor(wanted), 0.8, 1)
        self._level = grid.of(cv2.resize(np.minimum(level, len(cloth.levels) - 1), self._frame))

    def read(self, patch: Patch) -> Pixels:
        """Give the cloth's RGBA in a patch."""
        covered = self._covered[patch].view(np.uint8)
        lowest, highest, *_ = cv2.minMaxLoc(self._level[patch], covered)
        finest = int(lowest + 0.01)
        warped = self._from(finest, patch)
        for coarser in range(finest + 1, int(highest + 0.99) + 1):
            part = _trimmed(patch, (self._level > coarser - 1) & self._covered)
            share = self._grid.enlarged(_bytes(self._level, 255, 255 * (1 - coarser)), part)
            _lay(warped[self._grid.within(patch, part)], self._from(coarser, part), share)
        return warped

    def _from(self, number: int, patch: Patch) -> Pixels:
        level = self._levels[number]
        if number not in self._maps:
            (x, y) = np.divide(level.shape[1::-1], self._frame)
            matrix = np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2]])
            self._maps[number] = cv2.transform(self._places, matrix)
        at = self._grid.enlarged(self._maps[number], patch)
        return np.asarray(cv2.remap(level, at, None, cv2.INTER_LINEAR), np.uint8)


def _trimmed(patch: Patch, wanted: NDArray[np.bool_]) -> Patch:
    """Shrink a patch to the wanted cells in it."""
    x, y, across, down = cv2.boundingRect(wanted[patch].view(np.uint8))
    top, left = patch[0].start + y, patch[1].start + x
    return slice(top, top + down), slice(left, left + across)


def _lay(under: NDArray[Any], over: NDArray[Any], opacity: NDArray[Any]) -> None:
    """Blend `over` into `under`, which stays exactly as it is where `opacity` is 0."""
    weight = cv2.merge([opacity] * under.shape[2])
    kept = cv2.multiply(under, cv2.bitwise_not(weight), scale=1 / 255)
    cv2.add(kept, cv2.multiply(over, weight, scale=1 / 255), under)


def _bytes(values: Any, gain: float = 1, offset: float = 0) -> Pixels:
    return np.asarray(cv2.addWeighted(values, gain, values, 0, offset, dtype=cv2.CV_8U), np.uint8)
