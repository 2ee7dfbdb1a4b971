"""Cutting clothes into ten patches along one body, and pasting them onto another.

The weights were trained on these very roundings and oddities, so none of them is tidied.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from metafit.images.decode import Pixels
from metafit.pipelines.annotations.skeletons import NECK, Joints

CANVAS, PATCH = 512, 128
TORSO, COLLAR, LEFT_ARM, RIGHT_ARM = 0, 1, 2, 4
SLEEVES, LEGS = (2, 3, 4, 5), (6, 7, 8, 9)

Quads = Mapping[int, NDArray[np.float64]]
"""For each part that has one, the homography from a patch to the canvas."""
Points = NDArray[np.float32]

_SHOULDERS, _HIPS = [2, 5], [8, 11]
# A limb's joints, half its width in lengths, and how much wider it is on either side.
_LIMBS = {
    2: (5, 6, 0.25, 0.1, 0.45),
    3: (6, 7, 0.25, 0.1, 0.45),
    4: (2, 3, 0.25, 0.45, 0.1),
    5: (3, 4, 0.25, 0.45, 0.1),
    6: (11, 12, 0.2, 0, 1),
    7: (12, 13, 0.2, 0, 1),
    8: (8, 9, 0.2, 1, 0),
    9: (9, 10, 0.2, 1, 0),
}
_CORNERS = np.array([[0, 0], [0, PATCH], [PATCH, PATCH], [PATCH, 0]], np.float64)


def quadrilaterals(joints: Joints) -> Quads:
    """Find each body part's homography, from joints on the canvas."""
    places, valid = joints[:, :2].astype(np.float32), joints[:, 2] >= 0.1
    corners: dict[int, list[Points]] = {}
    if valid[_SHOULDERS].all():
        right, left = _widened(places[_SHOULDERS], 5)
        if valid[_HIPS].all():
            corners[TORSO] = [right, *_widened(places[_HIPS], 4), left]
        corners[COLLAR] = _collar(right, left)
    for part, (first, last, half_width, outer, inner) in _LIMBS.items():
        start, end = places[first], places[last]
        if not valid[last] and part in LEGS and valid[[first, NECK, *_HIPS]].all():
            torso = np.linalg.norm(places[_HIPS] - places[NECK], axis=1).mean()
            way = end - start if joints[last, 2] > 0 else np.array([0, 1], np.float32)
            length = (0.85 if first in _HIPS else 0.8) * torso
            end = start + length * (way / max(np.linalg.norm(way), np.float32(1e-9)))
        elif not valid[[first, last]].all():
            continue
        side = half_width * normal(end - start)
        corners[part] = [at + side + outer * side for at in (start, end)]
        corners[part] += [at - side - inner * side for at in (end, start)]
    found = {part: _homography(np.array(quad, np.float64)) for part, quad in corners.items()}
    return {part: matrix for part, matrix in found.items() if matrix is not None}


def normal(way: NDArray[Any]) -> NDArray[Any]:
    return np.array([-way[1], way[0]])


def _widened(ends: Points, share: int) -> list[Points]:
    step = (ends[1] - ends[0]) / share
    wider = ends[0] - step, ends[1] + step
    return [
        new if ((new > 0) & (new < CANVAS)).all() else old
        for old, new in zip(ends, wider, strict=True)
    ]


def _collar(right: Points, left: Points) -> list[Points]:
    up = normal(right - left)
    above = np.array([right, left]) + (-up if up[1] > 0 else up)
    above[:, 1] += ((right[1] + left[1]) / 2 - above[:, 1].mean()) / 2
    return [above[0], right, left, above[1]]


def _homography(quad: NDArray[np.float64]) -> NDArray[np.float64] | None:
    """Map a patch to these corners. None if three are in a line, as where joints coincide."""
    (x, y), (next_x, next_y) = (
        np.diff(np.roll(quad, -n, 0)[[0, 1, 2, 3, 0]], axis=0).T for n in (0, 1)
    )
    if np.abs(x * next_y - y * next_x).min() < 1e-3:
        return None
    return np.asarray(
        cv2.getPerspectiveTransform(_CORNERS.astype(np.float32), quad.astype(np.float32))
    )


def cut(garment: Pixels, quads: Quads, parts: Iterable[int]) -> dict[int, Pixels]:
    """Cut a garment into patches. Both are RGB with a mask as the fourth channel."""
    whole = slice(0, PATCH), slice(0, PATCH)
    return {part: _warped(garment, quads[part], *whole) for part in parts if part in quads}


def paste(patches: Mapping[int, Pixels], quads: Quads, erosion: int) -> tuple[Pixels, Pixels]:
    """Paste patches on the canvas, with and without sleeves; the latter shows where a top ends."""
    canvas, trunk = np.zeros((2, CANVAS, CANVAS, 3), np.uint8)
    for part in sorted(patches.keys() & quads.keys()):
        area = _bounds(quads[part])
        if canvas[area].size and patches[part][..., 3].any():
            warped = _warped(patches[part], np.linalg.inv(quads[part]), *area)
            solid = eroded(warped[..., 3], erosion) // 255
            for target in [canvas] if part in SLEEVES else [canvas, trunk]:
                cv2.copyTo(cv2.cvtColor(warped, cv2.COLOR_RGBA2RGB), solid, target[area])
    return canvas, trunk


def eroded(mask: Pixels, side: int) -> Pixels:
    return np.asarray(cv2.erode(mask, np.ones((side, side), np.uint8)), np.uint8)


def _bounds(homography: NDArray[np.float64]) -> tuple[slice, slice]:
    """Bound the rows and columns that a patch can cover, with a rim for the erosion."""
    x, y, depth = homography @ np.vstack([_CORNERS.T, np.ones(4)])
    if depth.min() <= 0:  # A twisted quadrilateral reaches through infinity.
        return slice(0, CANVAS), slice(0, CANVAS)
    places = np.array([y, x]) / depth
    first, last = np.clip([places.min(1) - 3, places.max(1) + 4], 0, CANVAS).astype(int)
    return slice(first[0], last[0]), slice(first[1], last[1])


def _warped(image: Pixels, to_image: NDArray[Any], rows: slice, columns: slice) -> Pixels:
    """Warp as OpenCV 4's `warpPerspective` does, reading at the nearest 1/32 of a pixel."""
    down, across = (np.arange(at.start, at.stop, dtype=np.float64) for at in (rows, columns))
    x, y, depth = (a * across + (b * down + c)[:, None] for a, b, c in to_image)
    with np.errstate(all="ignore"):
        places = cv2.merge([x * (depth := 32 / depth), y * depth])
    steps = np.rint(places, out=places).astype(np.float32)
    whole, fractions = cv2.convertMaps(steps[..., 0] / 32, steps[..., 1] / 32, cv2.CV_16SC2)
    return np.asarray(cv2.remap(image, whole, fractions, cv2.INTER_LINEAR), np.uint8)
