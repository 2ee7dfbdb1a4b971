"""Resizing arrays of pixels, quickly and without aliasing."""

from collections.abc import Sequence
from typing import Any

import cv2
from numpy.typing import NDArray

from metafit.bundle.signature import Size

_LARGE = 500_000  # pixels


def resized(picture: NDArray[Any], size: Sequence[int]) -> NDArray[Any]:
    """Resize a picture to this height and width."""
    height, width = size
    while (
        len(picture) >= 2 * height
        and picture.shape[1] >= 2 * width
        and not (len(picture) | picture.shape[1]) % 2
    ):
        # OpenCV has a fast path for exact halving.
        picture = cv2.resize(picture, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        if picture.shape[:2] == (height, width):
            return picture
    factors = len(picture) / height, picture.shape[1] / width
    if 1.3 < min(factors) <= max(factors) < 2 and height * width >= _LARGE:
        # This is within a level of INTER_AREA on most pixels, in half its time.
        return resized(cv2.resize(picture, (2 * width, 2 * height)), size)
    method = cv2.INTER_AREA if min(factors) >= 1 and max(factors) > 1.3 else cv2.INTER_LINEAR
    return cv2.resize(picture, (width, height), interpolation=method)


def within(picture: NDArray[Any], side: int, true_size: Size | None = None) -> NDArray[Any]:
    """Shrink a picture until no side is over `side`. `true_size` is its size before decoding."""
    own = true_size or picture.shape[:2]
    size = tuple(max(1, round(n * min(1, side / max(own)))) for n in own)
    return picture if picture.shape[:2] == size else resized(picture, size)
