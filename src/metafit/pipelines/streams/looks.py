"""Noticing that the torso in a video is no longer the one that was followed."""

import math
from typing import Literal

import cv2
import numpy as np

from metafit.images.decode import Pixels
from metafit.pipelines.tops.filters import largest
from metafit.pipelines.tops.pose import Floats

_MEMORY = 1.5  # seconds
_ANOTHER_COLOUR = 18  # levels, in a thumbnail
_MOST_CHANGED = 0.6  # of the torso; two forearms have covered half
_SUDDEN = 0.45  # of the torso, from one keyframe to the next


class Looks:
    """A thumbnail of how the person's torso has lately looked."""

    def __init__(self, frame: Pixels, framed: Pixels, seconds: float) -> None:
        self._usual = self._last = _torso(framed)
        self._room, self._seconds = thumbnail(frame, 10), seconds

    def compare(
        self, frame: Pixels, framed: Pixels, seconds: float
    ) -> Literal["same", "cut", "covered"]:
        """Tell whether the torso has changed, at a stroke or bit by bit, and remember it."""
        now, room = _torso(framed), thumbnail(frame, 10)
        exposure = float(np.median((room + 1) / (self._room + 1)))
        usual, last = exposure * self._usual, exposure * self._last
        self._usual = now + (usual - now) * math.exp((self._seconds - seconds) / _MEMORY)
        self._last, self._room, self._seconds = now, room, seconds
        if changed_share(usual, now) < _MOST_CHANGED:
            return "same"
        return "cut" if changed_share(last, now) > _SUDDEN else "covered"


def thumbnail(picture: Pixels, side: int) -> Floats:
    sampled = cv2.resize(picture, (6 * side,) * 2)
    return cv2.resize(sampled, (side, side), interpolation=cv2.INTER_AREA).astype(np.float32)


def changed_share(one: Floats, other: Floats) -> float:
    """Measure how much of two thumbnails differs, from 0 to 1."""
    return float((largest(one - other) > _ANOTHER_COLOUR).mean())


def _torso(framed: Pixels) -> Floats:
    height, width, _ = framed.shape
    return thumbnail(framed[height // 3 : 3 * height // 4, width // 3 : -width // 3], 10)
