"""Looking for people in a photo, with BlazePose's two networks and a segmenter."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from metafit.bundle.measures import Arrays
from metafit.images.affine import Affine
from metafit.images.decode import Pixels

Floats = NDArray[np.float32]
Point = NDArray[np.floating]
Region = NDArray[np.bool_]
"""A part of the photo, which is squeezed to the size `GRID`."""
RunNetwork = Callable[[Arrays], Arrays]

GRID = (256, 256)
_DETECTOR_SIDE, _LANDMARKS_SIDE = 224, 256
_SURE = 0.5
_ALIVE = 0.72
"""Among 110 photos of each, people scored 0.75 or more, and garments alone 0.68 or less."""
_PLAIN_FACE = 0.85  # A roll neck laid flat has scored 0.8.
_MOST_PEOPLE = 3
_CROP_IN_TORSOS = 2.1


class Joint(IntEnum):
    """Left and right are the person's own. A right joint follows its left one."""

    NOSE = 0
    LEFT_EAR, LEFT_MOUTH = 7, 9
    LEFT_SHOULDER, LEFT_ELBOW, LEFT_WRIST, LEFT_HIP = 11, 13, 15, 23
    LEFT_FINGERS = 19
    CROP = 33  # the middle of the next frame's crop, then a point above the head


@dataclass(frozen=True, eq=False)
class Body:
    """One person's pose. Places are x and y in the photo's pixels, from its outer corner."""

    joints: Floats
    face: float
    """How sure the detector is of the face, from 0 to 1; 0 if the pose was found without one."""
    presence: float
    mask: Floats
    mask_to_photo: Affine
    region: Region
    """Where the mask lies."""
    sees_wrists: tuple[bool, ...] = (True, True)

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

    @property
    def shows_face(self) -> bool:
        return self.face > _PLAIN_FACE and not self.is_headless


class PoseNetworks(NamedTuple):
    detector: RunNetwork
    landmarks: RunNetwork
    segmenter: RunNetwork | None = None
    """Bundles built before it was added have none."""


class Search:
    """The ways to look for people in one photo.

    A view is a map from a square of side 1 to a part of the photo.
    """

    def __init__(self, networks: PoseNetworks, photo: Pixels) -> None:
        self.networks, self.size = networks, (photo.shape[0], photo.shape[1])
        self.grid_to_photo = Affine.scaling(np.divide(self.size[::-1], GRID))
        self._levels = [photo]  # and its halvings, so that no square is sampled too sparsely

    def hide(self, corners: ArrayLike) -> None:
        """Black out a box for all later looks. The caller's photo is left alone."""
        self._levels, (one, other) = [self._levels[0].copy()], np.asarray(corners, int).tolist()
        cv2.rectangle(self._levels[0], one, other, (0, 0, 0), cv2.FILLED)

    def close_views(self) -> list[Affine]:
        """Cover the photo with overlapping squares, half as long as it is."""
        side = max(self.size) / 2
        tops, lefts = (
            np.linspace(0, length - side, math.ceil(2 * length / side - 1))
            if length > side
            else [(length - side) / 2]
            for length in self.size
        )
        return [Affine.scaling(side, corner) for corner in product(lefts, tops)]

    def marked(self, view: Affine | None = None) -> Region:
        """Mark all that may be a person. The landmark network stands in for a missing segmenter."""
        view = view or Affine.scaling(self.size[::-1])
        to_photo = Affine.scaling(1 / _LANDMARKS_SIDE).then(view)
        run = self.networks.segmenter or self.networks.landmarks
        [chances] = run({"square_pixels": self._sampled(to_photo, _LANDMARKS_SIDE)})["body"]
        return self._on_grid(chances, to_photo)

    def by_faces(self, view: Affine | None = None) -> list[Body]:
        """Find the pose below each face in a view, by default of the whole photo."""
        side = max(self.size)
        view = view or Affine.scaling(side, np.subtract(self.size[::-1], side) / 2)
        to_photo = Affine(view.axes / _DETECTOR_SIDE, view.shift)
        made = self.networks.detector({"square_pixels": self._sampled(to_photo, _DETECTOR_SIDE)})
        bodies = []
        for score, places in _merged(made["scores"], made["places"]):
            hips, above = to_photo(places[4:8].reshape(2, 2) * _DETECTOR_SIDE).astype(np.float32)
            bodies.append(self.by_crop(hips, above, score))
        return [body for body in bodies if body.presence > _SURE and body.torso >= 1]

    def by_crop(self, hips: Point, above: Point, face: float = 0) -> Body:
        """Find the pose of a person whom the detector, or the previous frame, has located."""
        return self._body(hips, 1.25 * (above - hips), face)

    def by_torso(self, shoulders: Point, hips: Point) -> Iterator[Body]:
        """Refine a guess at a torso in three looks, each framed by the last answer."""
        for _ in range(3):
            body = self._body(hips, _CROP_IN_TORSOS * (shoulders - hips), face=0)
            if body.torso < 1:
                return
            yield body
            shoulders, hips = body.between(Joint.LEFT_SHOULDER), body.between(Joint.LEFT_HIP)

    def _body(self, hips: Point, up: Point, face: float) -> Body:
        """Run the landmark network on the square whose top is `up` from its centre, the hips."""
        axes = np.array([[-up[1], -up[0]], [up[0], -up[1]]], np.float64) * 2 / _LANDMARKS_SIDE
        to_photo = Affine(axes, hips - axes.sum(1) * _LANDMARKS_SIDE / 2)
        found = self.networks.landmarks({"square_pixels": self._sampled(to_photo, _LANDMARKS_SIDE)})
        joints = to_photo(found["joints"][:, :2] * _LANDMARKS_SIDE).astype(np.float32)
        [presence], [mask] = found["presence"], found["body"]
        region, seen = self._on_grid(mask, to_photo), found["joints"][Joint.LEFT_WRIST :, 3] > _SURE
        return Body(joints, face, float(presence), mask, to_photo, region, (seen[0], seen[1]))

    def _on_grid(self, chances: Floats, to_photo: Affine) -> Region:
        return self.grid_to_photo.then(to_photo.inverse()).sample(chances, GRID) > _SURE

    def _sampled(self, to_photo: Affine, side: int) -> Pixels:
        level = int(math.log2(max(1, 1.2 * to_photo.zoom.min())))
        while len(self._levels) <= level and min(self._levels[-1].shape[:2]) > 1:
            half = cv2.resize(self._levels[-1], None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
            self._levels.append(np.asarray(half, np.uint8))
        level = min(level, len(self._levels) - 1)
        return to_photo.then(Affine.scaling(0.5**level)).sample(self._levels[level], (side, side))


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
