"""The eight ways in which a picture may be stored, by their EXIF numbers."""

from collections.abc import Iterable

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


def turned(image: Image.Image, orientation: int) -> Image.Image:
    """As stored → upright."""
    return image.transpose(TURNS[orientation]) if orientation in TURNS else image


def turned_back(image: Image.Image, orientation: int) -> Image.Image:
    """Upright → as stored."""
    return turned(image, {6: 8, 8: 6}.get(orientation, orientation))


def turned_size(size: Size, orientation: int) -> Size:
    return size[::-1] if orientation >= 5 else size


def combined(orientations: Iterable[int]) -> int:
    """The one turn that does all of these, in order."""
    corners = result = Image.frombytes("L", (2, 2), b"abcd")
    for orientation in orientations:
        result = turned(result, orientation)
    return next(one for one in range(1, 9) if turned(corners, one) == result)
