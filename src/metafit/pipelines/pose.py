"""Finding the people in a photo, with BlazePose's detector and its landmark network."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from metafit.bundle.measures import Arrays
from metafit.images.decode import Pixels

JOBS = ("detector", "landmarks")

Floats = NDArray[np.float32]
RunNetwork = Callable[[Arrays], Arrays]

_DETECTOR_SIDE, _LANDMARKS_SIDE = 224, 256
_SURE = 0.5
_ALIVE = 0.72
"""Among 110 photos of each, people scored 0.75 or more, and garments alone 0.68 or less."""
_MOST_PEOPLE = 3


class Joint(IntEnum):
    """Left and right are the person's own. A right joint follows its left one."""

    NOSE = 0
    LEFT_EAR, LEFT_MOUTH = 7, 9
    LEFT_SHOULDER, LEFT_ELBOW, LEFT_WRIST, LEFT_HIP = 11, 13, 15, 23


@dataclass(frozen=True, eq=False)
class Body:
    """Places are x and y in the photo's pixels, counted from its outer corner."""

    joints: Floats
    seen: Floats
    """For each joint, from 0 to 1."""
    score: float
    mask: Floats
    mask_to_photo: NDArray[np.float64]
    """An affine map, 2 × 3."""

    def both(self, left: Joint) -> Floats:
        return self.joints[left : left + 2]

    def between(self, left: Joint) -> Floats:
        return np.asarray(self.both(left).mean(0))

    @property
    def torso(self) -> float:
        return math.dist(self.between(Joint.LEFT_SHOULDER), self.between(Joint.LEFT_HIP))

    @property
    def shoulder_width(self) -> float:
        return math.dist(*self.both(Joint.LEFT_SHOULDER))


@dataclass(frozen=True)
class PoseFinder:
    detector: RunNetwork
    landmarks: RunNetwork

    def find(self, photo: Pixels) -> list[Body]:
        """From one look at the whole photo; the largest first."""
        height, width, _ = photo.shape
        centre = np.array([width, height]) / 2
        return distinct(self._search(_Pyramid(photo), centre, max(width, height)))

    def look_again(self, photo: Pixels) -> list[Body]:
        """From wider and closer views, so one person may be there several times."""
        levels, windows = _Pyramid(photo), _windows(*photo.shape[1::-1])
        return [body for window in windows for body in self._search(levels, *window)]

    def _search(self, levels: "_Pyramid", centre: NDArray[np.float64], side: float) -> list[Body]:
        square, to_photo = levels.square(centre, np.array([0, -side / 2]), _DETECTOR_SIDE)
        made = self.detector({"square_pixels": square})
        bodies = []
        for score, places in _merged(made["scores"], made["places"]):
            hips, above = _mapped(to_photo, places[4:8].reshape(2, 2) * _DETECTOR_SIDE)
            square, crop_to_photo = levels.square(hips, 1.25 * (above - hips), _LANDMARKS_SIDE)
            found = self.landmarks({"square_pixels": square})
            joints = _mapped(crop_to_photo, found["joints"][:, :2] * _LANDMARKS_SIDE)
            body = Body(joints, found["joints"][:, 3], score, found["body"][0], crop_to_photo)
            if found["presence"][0] > _SURE and body.torso >= 1:
                bodies.append(body)
        return bodies


def distinct(bodies: Iterable[Body]) -> list[Body]:
    """The surest of each person's; the largest person first."""
    kept: list[Body] = []
    for body in sorted(bodies, key=lambda body: -body.score):
        chest = body.between(Joint.LEFT_SHOULDER)
        if all(math.dist(chest, b.between(Joint.LEFT_SHOULDER)) > 0.35 * b.torso for b in kept):
            kept.append(body)
    return sorted(kept, key=lambda body: -body.torso)


class _Pyramid:
    """A photo and its halvings, so that no square of it is sampled too sparsely."""

    def __init__(self, photo: Pixels) -> None:
        self._levels = [photo]

    def square(
        self, centre: NDArray[np.floating], up: NDArray[np.floating], side: int
    ) -> tuple[Pixels, NDArray[np.float64]]:
        """On black, with `up` leading from its centre to its top; and the map back to the photo."""
        axes = np.array([[-up[1], -up[0]], [up[0], -up[1]]], np.float64) * 2 / side
        to_photo = np.column_stack([axes, centre - axes.sum(1) * side / 2])
        level = int(math.log2(max(1, 1.2 * math.hypot(*axes[0]))))
        while len(self._levels) <= level and min(self._levels[-1].shape[:2]) > 1:
            half = cv2.resize(self._levels[-1], None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
            self._levels.append(np.asarray(half, np.uint8))
        level = min(level, len(self._levels) - 1)
        return resampled(self._levels[level], to_photo / 2**level, (side, side)), to_photo


def resampled(
    source: NDArray[Any], to_source: NDArray[np.float64], size: tuple[int, int]
) -> NDArray[Any]:
    """`to_source` maps from outer corners, where OpenCV counts from the first pixel's centre."""
    matrix = to_source.copy()
    matrix[:, 2] += matrix[:, :2].sum(1) / 2 - 0.5
    return cv2.warpAffine(source, matrix, size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)


def _mapped(affine: NDArray[np.float64], points: Floats) -> Floats:
    return np.asarray(points @ affine[:, :2].T + affine[:, 2], np.float32)


def _merged(scores: Floats, places: Floats) -> Iterator[tuple[float, Floats]]:
    """One for each face: the mean, by score, of the anchors whose boxes overlap the best one's."""
    places, scores = places[scores > _SURE], scores[scores > _SURE]
    for _ in range(_MOST_PEOPLE):
        if scores.max(initial=0) < _ALIVE:
            return
        best = scores.argmax()
        low, high = (places[:, :2] + sign * abs(places[:, 2:4]) / 2 for sign in (-1, 1))
        shared = (np.minimum(high, high[best]) - np.maximum(low, low[best])).clip(0).prod(1)
        areas = (high - low).prod(1)
        same = shared >= 0.3 * (areas + areas[best] - shared)
        yield float(scores[best]), np.average(places[same], 0, scores[same])
        places, scores = places[~same], scores[~same]


def _windows(width: int, height: int) -> Iterator[tuple[NDArray[np.float64], float]]:
    """Views with room for a head above the photo; then overlapping closer ones."""
    for room in (0.1, 0.25, 0.5):
        yield np.array([width, (1 - room) * height]) / 2, max(width, (1 + room) * height)
    side = max(width, height) / 2
    xs, ys = (
        np.linspace(side / 2, length - side / 2, math.ceil(2 * length / side - 1))
        if length > side
        else [length / 2]
        for length in (width, height)
    )
    yield from ((np.array([x, y]), side) for x in xs for y in ys)
