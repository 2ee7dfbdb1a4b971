"""The eight EXIF orientations in which a picture may be stored."""

import re

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from metafit.bundle.signature import Size

TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# After transposing, from 5 on: OpenCV's code for left to right (1), top to bottom (0) or both.
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}


def turned(image: Image.Image, orientation: int) -> Image.Image:
    """Make a stored image upright."""
    return image.transpose(TURNS[orientation]) if orientation in TURNS else image


def turned_pixels(pixels: NDArray[np.uint8], orientation: int) -> NDArray[np.uint8]:
    """Make a stored array upright."""
    upright = cv2.transpose(pixels) if orientation >= 5 else pixels
    return np.asarray(cv2.flip(upright, _FLIPS[orientation]) if orientation in _FLIPS else upright)


def turned_back(image: Image.Image, orientation: int) -> Image.Image:
    """Put an upright image back as it was stored."""
    return turned(image, {6: 8, 8: 6}.get(orientation, orientation))


def turned_size(size: Size, orientation: int) -> Size:
    return size[::-1] if orientation >= 5 else size


def heif_orientation(file: bytes) -> int:
    """Return the EXIF number of a HEIC's first rotation and mirroring, which EXIF need not repeat.

    They are nine-byte boxes (ISO/IEC 23008-12) that pillow-heif applies and does not report.
    """
    boxes = dict(reversed(re.findall(rb"\0\0\0\x09i(rot|mir)(.)", file, re.DOTALL)))
    mirror = ord(boxes[b"mir"]) % 2 if b"mir" in boxes else None
    by_quarter_turns = {None: (1, 8, 3, 6), 0: (4, 5, 2, 7), 1: (2, 7, 4, 5)}[mirror]
    return by_quarter_turns[ord(boxes.get(b"rot", b"\0")) % 4]
