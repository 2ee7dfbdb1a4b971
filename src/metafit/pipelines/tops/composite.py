"""Laying a result back into the person's own photo, at that photo's size.

There are three layers. Lowest is the photo. Over it, enlarged, goes what the network had to paint
anew, such as an arm where a sleeve was, unless the old clothes are kept. On top is the garment's
large photo, read through the flow.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from metafit.bundle.measures import Arrays
from metafit.bundle.signature import Corners, OldClothes
from metafit.images.affine import Affine
from metafit.images.decode import Pixels
from metafit.pipelines.tops.filters import colour_shares, disc, extended, largest, ramp
from metafit.pipelines.tops.garment import Cloth
from metafit.pipelines.tops.person import Scene
from metafit.pipelines.tops.pose import Floats
from metafit.pipelines.tops.tailoring import Mask, hemmed, let_out, warped_silhouette, without_holes

NEEDED = ("picture", "flow", "warped_mask", "blend_mask")

_UNCHANGED, _CHANGED = 14, 30  # levels of difference between the photo and the network's picture


class Layers(NamedTuple):
    """What is laid over a photo, in the network's frame. Keeping the old clothes needs two."""

    places: Floats
    """Which pixel of the garment each one reads."""
    shown: Floats
    """1 where cloth would show, and 0 behind hair and hands."""
    painted: Floats | None = None
    repaint: Floats | None = None
    """The opacity of `painted`."""
    shading: Floats | None = None
    """What the network added to the cloth's colours."""

    def each(self, change: Callable[..., Any], *others: "Layers") -> "Layers":
        """Change every layer. `change` also gets the same layer of each of the `others`."""
        alike = zip(self, *others, strict=True)
        changed: list[Any] = [None if same[0] is None else change(*same) for same in alike]
        return Layers(*changed)

    def cover(self, cloth: Cloth) -> Floats:
        """Give the cloth's opacity."""
        return np.asarray(warped_silhouette(cloth, self.places) * self.shown / 255, np.float32)


def composite(
    scene: Scene, cloth: Cloth, made: Arrays, corners: Corners, old_clothes: OldClothes = "remove"
) -> Pixels:
    """Dress the person's photo from the network's outputs. With "keep", nothing is painted."""
    layers = layers_of(scene, cloth, made, corners, old_clothes)
    return laid_over(scene.photo, scene.to_photo, cloth, layers)


def layers_of(
    scene: Scene, cloth: Cloth, made: Arrays, corners: Corners, old_clothes: OldClothes
) -> Layers:
    """Decide from the network's outputs what goes over the photo."""
    picture, flow = made["picture"].astype(np.float32), _garment_places(made["flow"], corners)
    places, on_mask = flow, made["warped_mask"][0] > 0.5
    inner = cv2.erode(on_mask.astype(np.uint8), disc(1.5)) > 0
    # The blend mask hides the cloth behind hair and hands. Its edge is the garment's own.
    shown = extended(ramp(made["blend_mask"][0], 0.3, 0.7), inner)
    if on_mask[-1].any() and scene.to_photo([0, len(places)])[1] < len(scene.photo):
        places, on_mask = hemmed(cloth, places, on_mask)
    if old_clothes == "keep":
        shown = without_holes(scene, shown, on_mask)
        places, on_mask, shown = let_out(scene, picture, places, on_mask, shown)
    shown *= 1 - scene.face
    covered = on_mask & (shown > 0.5)
    if old_clothes == "keep":
        return Layers(places, shown)
    plain = cv2.remap(cloth.framed, flow, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
    shading = cv2.blur(extended(picture - plain, inner & (shown > 0.9)), (3, 3))
    return Layers(places, shown, *_painted(scene, picture, covered), np.asarray(shading))


def laid_over(photo: Pixels, to_photo: Affine, cloth: Cloth, layers: Layers) -> Pixels:
    """Enlarge the layers, and lay them over a copy of the photo."""
    places, shown, painted, repaint, shading = layers
    result = photo.copy()
    cover = layers.cover(cloth)
    view = _View(photo, to_photo, (cover if repaint is None else cover + repaint) > 1 / 512)
    if view.is_empty:
        return result
    part, warped = result[view.in_photo], _warped_cloth(cloth, places, cover > 0.5, view)
    colours = cv2.cvtColor(warped, cv2.COLOR_RGBA2RGB)
    if repaint is not None and shading is not None:
        under, amount = view.enlarged(_bytes(painted)), view.enlarged(_bytes(255 * repaint))
        part[...] = _blend(part, under, amount)
        colours = cv2.addWeighted(colours, 1, view.enlarged(_bytes(shading + 128)), 1, -128)
    opacity = cv2.multiply(
        cv2.extractChannel(warped, 3), view.enlarged(_bytes(255 * shown)), scale=1 / 255
    )
    part[...] = _blend(part, colours, opacity)
    return result


def _painted(scene: Scene, picture: Floats, covered: Mask) -> tuple[Floats, Floats]:
    """Give the colours under and beside the garment, and how far they must replace the photo."""
    person = scene.framed.astype(np.float32)
    clear = cv2.dilate(covered.astype(np.uint8), disc(1.5)) == 0  # of the garment's blurred edge
    # A generator tints all that it touches. The tint shows where it was meant to change nothing.
    meant_alike = clear & (largest(person - picture) < _CHANGED) & (scene.figure == 0)
    tint = cv2.blur(extended((person - picture) * meant_alike[..., None], meant_alike), (9, 9))
    painted = extended(picture + tint, clear)

    # The network puts the new hem where the old one was, so what it changes below is an error.
    rows = covered.sum(1)
    hem = np.flatnonzero(rows >= 0.3 * rows.max())[-1] + len(rows) // 64
    above_hem = np.arange(len(rows))[:, np.newaxis] <= hem
    changeable = scene.figure * (above_hem | _sleeves(scene, covered, ~above_hem))
    differs = ramp(largest(cv2.blur(painted - person, (3, 3))), _UNCHANGED, _CHANGED)
    changed = cv2.morphologyEx(differs * changeable, cv2.MORPH_CLOSE, disc(3))
    _, pieces = cv2.connectedComponents(((changed > 0.2) | ~clear).astype(np.uint8))
    beside_garment = np.isin(pieces, np.unique(pieces[covered]))
    repaint = cv2.blur(cv2.dilate(changed * beside_garment, disc(1)), (3, 3))
    rows, columns = (np.minimum(np.arange(n), np.arange(n)[::-1]) / 6 for n in repaint.shape)
    inside_frame = np.minimum.outer(rows, columns).clip(0, 1).astype(np.float32)
    return painted, repaint * inside_frame * (1 - scene.face)


def _sleeves(scene: Scene, covered: Mask, below_hem: Mask) -> Mask:
    """Mark the arms' bones, and whatever near them is coloured more like the top than the skirt."""
    colours = np.asarray(cv2.blur(scene.framed, (5, 5)), np.uint8)
    top = colour_shares(colours, covered)
    bottom = colour_shares(colours, below_hem & (scene.figure > scene.arms))
    like_top = cv2.blur((top > 2 * bottom).astype(np.float32), (5, 5)) > 0.5
    return np.asarray(
        ((scene.arms > 0) & like_top) | (cv2.erode(scene.arms, disc(len(top) / 24)) > 0)
    )


class _View:
    """The part of the frame that changes, as far as it lies in the photo."""

    def __init__(self, photo: Pixels, to_photo: Affine, changes: Mask) -> None:
        self.zoom = to_photo.zoom[1]
        x, y, across, down = cv2.boundingRect(cv2.dilate(changes.astype(np.uint8), disc(1)))
        corners = np.rint(to_photo([(x, y), (x + across, y + down)])).astype(int)
        (left, top), (right, bottom) = corners.clip(0, photo.shape[1::-1]).tolist()
        self._size = bottom - top, right - left
        self._to_frame = Affine.scaling(1, (left, top)).then(to_photo.inverse())
        self.is_empty = not all(self._size)
        self.in_photo = slice(top, bottom), slice(left, right)

    def enlarged(self, small: NDArray[Any]) -> NDArray[Any]:
        return self._to_frame.sample(small, self._size, extend=True)


def _garment_places(flow: Floats, corners: Corners) -> Floats:
    """Turn a flow into H × W × 2 places in the garment, as `cv2.remap` takes them."""
    sides = np.array(flow.shape[:0:-1], np.float32)
    shares = (cv2.merge(list(flow)) + 1) / 2
    return np.asarray(shares * (sides - 1) if corners == "aligned" else shares * sides - 0.5)


def _warped_cloth(cloth: Cloth, places: Floats, covered: Mask, view: _View) -> Pixels:
    """Warp the cloth from the two mipmap levels that suit the flow, so that prints stay sharp."""
    steps = (
        cv2.magnitude(*cv2.split(cv2.Sobel(places, -1, dx, 1 - dx, scale=1 / 8))) for dx in (0, 1)
    )
    detail = len(cloth.levels[0]) / len(places)
    wanted = np.log2(np.maximum(np.maximum(*steps) * detail / view.zoom, 1))
    usual = float(np.percentile(wanted[covered], 25)) if covered.any() else 0
    finer = min(math.floor(usual + 0.4), len(cloth.levels) - 1)

    def read(level: Pixels) -> Pixels:
        factors = np.divide(level.shape[1::-1], places.shape[1::-1]).astype(np.float32)
        at = view.enlarged((places + 0.5) * factors - 0.5)
        return np.asarray(cv2.remap(level, at, None, cv2.INTER_LINEAR), np.uint8)

    warped, squeezed = read(cloth.levels[finer]), ramp(wanted - finer, 0.6, 1.3)
    if finer + 1 < len(cloth.levels) and squeezed[covered].any():
        warped = _blend(
            warped, read(cloth.levels[finer + 1]), view.enlarged(_bytes(255 * squeezed))
        )
    return warped


def _blend(under: NDArray[Any], over: NDArray[Any], opacity: NDArray[Any]) -> Pixels:
    """Lay `over` on `under`. Where `opacity` is 0, the result is exactly `under`."""
    weight = cv2.merge([opacity] * under.shape[2])
    kept = cv2.multiply(under, cv2.bitwise_not(weight), scale=1 / 255)
    return np.asarray(cv2.add(kept, cv2.multiply(over, weight, scale=1 / 255)), np.uint8)


def _bytes(values: Any) -> Pixels:
    return np.asarray(np.rint(values).clip(0, 255), np.uint8)
