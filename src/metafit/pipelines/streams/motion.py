"""How a person has moved between two pictures in the network's frame."""

import math
from typing import Any

import cv2
import numpy as np

from metafit.images.affine import Affine
from metafit.images.decode import Pixels
from metafit.pipelines.tops.filters import disc, halved, largest, ramp, stepped
from metafit.pipelines.tops.person import USUAL_HEIGHT
from metafit.pipelines.tops.pose import Floats
from metafit.pipelines.tops.tailoring import Mask

_FEWEST_POINTS = 6
_TURNS_NOISE = math.radians(0.3)
_NOISE, _MOVEMENT, _MISMATCH = 5, 14, 35  # levels of difference, in a mean over a few pixels


class Reference:
    """A framed picture of the person, which later ones are compared with."""

    def __init__(self, picture: Pixels, trunk: Mask) -> None:
        """`trunk` marks what moves as one piece: the torso with its outline, and the head."""
        self._unit = len(picture) / USUAL_HEIGHT
        self._grey, self._small = _grey(picture), halved(picture)
        self._points = cv2.goodFeaturesToTrack(
            self._grey, 60, 0.002, 9 * self._unit, mask=trunk.view(np.uint8)
        )

    def found_in(self, picture: Pixels) -> tuple[Affine, float] | None:
        """Give the trunk's shift and zoom, then its turn about the middle in radians."""
        if self._points is None:
            return None
        grey = _grey(picture)
        if found := self._found_in(grey):
            return found
        exposure = float(np.median((self._grey[::4, ::4] + 1.0) / (grey[::4, ::4] + 1.0)))
        return self._found_in(cv2.convertScaleAbs(grey, alpha=exposure))

    def _found_in(self, grey: Any) -> tuple[Affine, float] | None:
        start = self._points
        end, found = _tracked(self._grey, grey, start)
        back, found_again = _tracked(grey, self._grey, end)
        is_sure = found & found_again & (np.abs(back - start).max((1, 2)) < self._unit)
        if is_sure.sum() < _FEWEST_POINTS:
            return None
        start, end = start[is_sure, 0] + 0.5, end[is_sure, 0] + 0.5
        matrix, agree = cv2.estimateAffinePartial2D(start, end, ransacReprojThreshold=self._unit)
        if agree.sum() < _FEWEST_POINTS or not 0.7 < (zoom := np.hypot(*matrix[:, 0])) < 1.4:
            return None
        middle, turn = np.divide(grey.shape[::-1], 2), math.atan2(matrix[1, 0], matrix[0, 0])
        moved = Affine.scaling(zoom, matrix @ (*middle, 1) - zoom * middle)
        return moved, math.copysign(max(0, abs(turn) - _TURNS_NOISE), turn)

    def changes(self, picture: Pixels) -> Floats:
        """Give 0 where `picture` is the same but for noise, and 1 near whatever has moved."""
        difference = cv2.subtract(halved(picture), self._small, dtype=cv2.CV_32F)
        moved = ramp(largest(cv2.blur(difference, (3, 3))), _NOISE, _MOVEMENT)
        near = cv2.blur(cv2.dilate(cv2.blur(moved, (3, 3)), disc(3 * self._unit)), (5, 5))
        return np.asarray(cv2.resize(near, picture.shape[1::-1]), np.float32)

    def unexplained(self, picture: Pixels, steps: Floats) -> Floats:
        """Give 1 where these steps lead from `picture` to quite another colour, at half size."""
        difference = stepped(self._small, halved(steps) / 2) - halved(picture)
        return (cv2.blur(largest(difference), (5, 5)) > _MISMATCH).astype(np.float32)

    def flow_from(self, picture: Pixels) -> Floats:
        """Give the step from each pixel of `picture` to where it was here, x then y."""
        search = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        search.setFinestScale(0)
        flow = search.calc(_grey(halved(picture)), _grey(self._small), None)  # type: ignore[call-overload]
        return np.asarray(cv2.resize(2 * cv2.blur(flow, (3, 3)), picture.shape[1::-1]), np.float32)


def _grey(picture: Pixels) -> Pixels:
    return np.asarray(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), np.uint8)


def _tracked(before: Pixels, after: Pixels, points: Any) -> tuple[Floats, Mask]:
    moved, found, _ = cv2.calcOpticalFlowPyrLK(before, after, points, None, winSize=(16, 16))
    return np.asarray(moved), found[:, 0] > 0
