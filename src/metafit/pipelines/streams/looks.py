"""Noticing that the torso in a video is no longer the one that was followed."""

import math

import cv2
import numpy as np

from metafit.images.decode import Pixels
from metafit.pipelines.tops.filters import largest
from metafit.pipelines.tops.pose import Floats

_MEMORY = 1.5  # seconds
_ANOTHER_COLOUR = 18  # levels, in a thumbnail
_MOST_CHANGED = 0.7  # of the torso; two forearms have covered half


class Looks:
    """A thumbnail of how the person's torso has lately looked."""

    def __init__(self, frame: Pixels, framed: Pixels, seconds: float) -> None:
        self._usual = _torso(framed)
        self._room, self._seconds = thumbnail(frame, 10), seconds

    def recognises(self, frame: Pixels, framed: Pixels, seconds: float) -> bool:
        """Tell whether a torso is this one, perhaps in other light. If so, remember it."""
        now, room = _torso(framed), thumbnail(frame, 10)
        usual = self._usual * float(np.median((room + 1) / (self._room + 1)))
        if changed_share(usual, now) >= _MOST_CHANGED:
            return False
        kept = math.exp((self._seconds - seconds) / _MEMORY)
        self._usual = np.asarray(now + kept * (usual - now), np.float32)
        self._room, self._seconds = room, seconds
        return True


def thumbnail(picture: Pixels, side: int) -> Floats:
    sampled = cv2.resize(picture, (6 * side,) * 2)
    return cv2.resize(sampled, (side, side), interpolation=cv2.INTER_AREA).astype(np.float32)


def changed_share(one: Floats, other: Floats) -> float:
    """Measure how much of two thumbnails differs, from 0 to 1."""
    return float((largest(one - other) > _ANOTHER_COLOUR).mean())


def _torso(framed: Pixels) -> Floats:
    height, width, _ = framed.shape
    return thumbnail(framed[height // 3 : 3 * height // 4, width // 3 : -width // 3], 10)
