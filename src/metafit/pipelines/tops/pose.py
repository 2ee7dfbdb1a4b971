"""Finding the people in a photo, with BlazePose's detector and its landmark network."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from metafit.bundle.measures import Arrays
from metafit.images.affine import Affine
from metafit.images.decode import Pixels
from metafit.images.shapes import like_skin

Floats = NDArray[np.float32]
RunNetwork = Callable[[Arrays], Arrays]

_DETECTOR_SIDE, _LANDMARKS_SIDE = 224, 256
_SURE = 0.5
_ALIVE = 0.72
"""Among 110 photos of each, people scored 0.75 or more, and garments alone 0.68 or less."""
_MOST_PEOPLE = 3
_TORSO_SHARES = (0.65, 0.45, 0.3)
"""First guesses at a torso's length, as shares of the photo's height."""
_CROP_IN_TORSOS = 2.1


class Joint(IntEnum):
    """Left and right are the person's own. A right joint follows its left one."""

    NOSE = 0
    LEFT_EAR, LEFT_MOUTH = 7, 9
    LEFT_SHOULDER, LEFT_ELBOW, LEFT_WRIST, LEFT_HIP = 11, 13, 15, 23


@dataclass(frozen=True, eq=False)
class Body:
    """One person's pose. Places are x and y in the photo's pixels, from its outer corner."""

    joints: Floats
    seen: Floats
    """How visible each joint is, from 0 to 1."""
    score: float
    mask: Floats
    mask_to_photo: Affine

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

    @property
    def is_headless(self) -> bool:
        """Whether the top of the photo cuts off the eyes, or more."""
        return bool(self.joints[Joint.NOSE, 1] < 0.15 * self.torso)


@dataclass(frozen=True)
class PoseFinder:
    detector: RunNetwork
    landmarks: RunNetwork

    def find(self, photo: Pixels) -> list[Body]:
        """Find the people in one look at the whole photo, the largest first."""
        height, width, _ = photo.shape
        centre = np.array([width, height]) / 2
        return distinct(self._search(_Pyramid(photo), centre, max(width, height)))

    def look_again(self, photo: Pixels) -> list[Body]:
        """Search wider and closer views. One person may be found several times."""
        levels, windows = _Pyramid(photo), _windows(*photo.shape[1::-1])
        return [body for window in windows for body in self._search(levels, *window)]

    def below_necks(self, photo: Pixels) -> list[Body]:
        """Find people cut off at the chin, whom the detector misses, since it looks for faces.

        The landmark network takes a shirt for a person too, so a neck must fit what it finds.
        """
        levels = _Pyramid(photo)
        return [
            body
            for neck, share in product(_necks(photo), _TORSO_SHARES)
            for body in self._followed(levels, neck.centre, share * len(photo))
            if body.score > _SURE and neck.belongs_to(body)
        ]

    def _followed(self, levels: "_Pyramid", x: float, torso: float) -> Iterator[Body]:
        """Refine a guess at a torso under the top edge, framing each look by the last answer."""
        hips, shoulders = np.array([x, 1.2 * torso]), np.array([x, 0.2 * torso])
        for look in range(3):
            body = self._body(levels, hips, _CROP_IN_TORSOS * (shoulders - hips))
            hips, shoulders = body.between(Joint.LEFT_HIP), body.between(Joint.LEFT_SHOULDER)
            if look:  # The first mostly echoes the guess.
                yield body

    def _search(self, levels: "_Pyramid", centre: NDArray[np.float64], side: float) -> list[Body]:
        square, to_photo = levels.square(centre, np.array([0, -side / 2]), _DETECTOR_SIDE)
        made = self.detector({"square_pixels": square})
        bodies = []
        for score, places in _merged(made["scores"], made["places"]):
            hips, above = to_photo(places[4:8].reshape(2, 2) * _DETECTOR_SIDE).astype(np.float32)
            body = self._body(levels, hips, 1.25 * (above - hips))
            if body.score > _SURE and body.torso >= 1:
                bodies.append(replace(body, score=score))
        return bodies

    def _body(
        self, levels: "_Pyramid", hips: NDArray[np.floating], up: NDArray[np.floating]
    ) -> Body:
        """Run the landmark network on one square. The body's score is that network's own."""
        square, to_photo = levels.square(hips, up, _LANDMARKS_SIDE)
        found = self.landmarks({"square_pixels": square})
        joints = to_photo(found["joints"][:, :2] * _LANDMARKS_SIDE).astype(np.float32)
        seen, [score], [mask] = found["joints"][:, 3], found["presence"], found["body"]
        return Body(joints, seen, float(score), mask, to_photo)


def distinct(bodies: Iterable[Body]) -> list[Body]:
    """Keep the surest detection of each person, and sort them by size, the largest first."""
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
    ) -> tuple[Pixels, Affine]:
        """Cut a square whose top is `up` from its centre. Return it and its map to the photo."""
        axes = np.array([[-up[1], -up[0]], [up[0], -up[1]]], np.float64) * 2 / side
        to_photo = Affine(axes, centre - axes.sum(1) * side / 2)
        level = int(math.log2(max(1, 1.2 * to_photo.zoom[0])))
        while len(self._levels) <= level and min(self._levels[-1].shape[:2]) > 1:
            half = cv2.resize(self._levels[-1], None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
            self._levels.append(np.asarray(half, np.uint8))
        level = min(level, len(self._levels) - 1)
        to_level = to_photo.then(Affine.scaling(0.5**level))
        return to_level.sample(self._levels[level], (side, side)), to_photo


def _merged(scores: Floats, places: Floats) -> Iterator[tuple[float, Floats]]:
    """Merge overlapping anchors into one detection for each face, weighted by their scores."""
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
    """Yield each view's centre and side: first with room above the photo, then closer ones."""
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


class _Neck(NamedTuple):
    """A stretch of skin along a photo's top edge. It may take in hair."""

    centre: float
    width: float

    def belongs_to(self, body: Body) -> bool:
        (x, y), span = body.between(Joint.LEFT_SHOULDER).tolist(), body.shoulder_width
        # Shoulders that lie further down are those of a small body, imagined on the chest.
        attached = abs(x - self.centre) < 0.3 * span and y < 0.45 * body.torso
        return body.is_headless and attached and 0.15 * span < self.width < 1.2 * span


def _necks(photo: Pixels) -> list[_Neck]:
    height = len(photo)
    skin = like_skin(photo[: 1 + height // 100].mean(0, np.float32)).astype(np.uint8)[np.newaxis]
    # A lock of hair or a shadow may cross a neck.
    joined = cv2.morphologyEx(skin, cv2.MORPH_CLOSE, np.ones((1, height // 50 | 1), np.uint8))
    runs = np.flatnonzero(np.diff(joined[0], prepend=0, append=0)).reshape(-1, 2).tolist()
    necks = [_Neck((start + stop) / 2, stop - start) for start, stop in runs]
    wide = (neck for neck in necks if neck.width > 0.03 * height)
    return sorted(wide, key=lambda neck: -neck.width)[:_MOST_PEOPLE]
