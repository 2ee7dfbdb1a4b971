"""Any photo source → a loaded Pillow image, no larger than the job needs, and which way is up."""

import struct
import threading
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from typing import IO, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from metafit.errors import InputError
from metafit.images.sources import ImageSource, opened

Pixels: TypeAlias = NDArray[np.uint8]

PIXEL_LIMIT = 250_000_000

PHOTO_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".avif", ".heic", ".heif", ".hif"}
    | {".tif", ".tiff", ".bmp", ".gif"}
)

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HUGE_PIXELS = 25_000_000
_huge_images = threading.RLock()  # each takes up to 13 bytes a pixel, however small its file
_callers_images = threading.Lock()  # threads may share one that Pillow has yet to load


@dataclass(frozen=True)
class Decoded:
    """An image in its stored mode and orientation. It may be the caller's: never change it."""

    image: Image.Image
    stored_size: tuple[int, int]
    orientation: int
    detail: int

    @property
    def size(self) -> tuple[int, int]:
        """Width and height of the upright original."""
        return self.stored_size[::-1] if self.orientation >= 5 else self.stored_size

    def upright(self, image: Image.Image) -> Image.Image:
        """Shrink `image`, a conversion of ours, towards `detail` pixels a side and turn it up."""
        factors = max(1, image.width // self.detail), max(1, image.height // self.detail)
        if factors != (1, 1):
            image = image.reduce(factors)
        return turned(image, self.orientation)


def turned(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def decode(source: ImageSource, detail: int, in_use: ExitStack) -> Decoded:
    """Read `source`, keeping at least `detail` pixels on each side that has so many.

    A huge picture keeps other threads' huge pictures waiting until `in_use` closes.
    """
    try:
        with opened(source) as content:
            if isinstance(content, Image.Image):
                return _load(content, detail, in_use, ours=content is not source)
            return _load(_identify(content), detail, in_use, ours=True)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each decoder has its own ways of reporting damage
        cause = getattr(error, "strerror", None) or f"the picture is damaged or cut short ({error})"
        raise InputError(" ".join(cause.split())) from error


def _identify(file: IO[bytes]) -> Image.Image:
    """Stands in for Image.open, which would run any registered plugin, Ghostscript's too, and
    refuses a 200-megapixel photo unless its process-wide limit is changed."""
    signature = file.read(12)
    if not signature:
        raise InputError("the file is empty")
    readers: list[Callable[[IO[bytes]], Image.Image]]
    if signature[4:8] == b"ftyp":
        readers = [AvifImageFile, _heif]
    elif signature[8:] == b"WEBP":
        readers = [WebPImageFile]
    else:
        readers = [JpegImageFile, PngImageFile, TiffImageFile, BmpImageFile, GifImageFile]
    for reader in readers:
        file.seek(0)
        with suppress(SyntaxError, RuntimeError):
            return reader(file)
    raise InputError("not a readable JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP or GIF picture")


def _heif(file: IO[bytes]) -> Image.Image:
    try:  # late, so that those who cannot ship its GPL wheel may leave it out
        from pillow_heif import HeifImageFile
    except ImportError as error:
        raise InputError("reading HEIC needs `pip install pillow-heif`") from error
    reader: Callable[[IO[bytes]], Image.Image] = HeifImageFile
    return reader(file)


def _load(image: Image.Image, detail: int, in_use: ExitStack, *, ours: bool) -> Decoded:
    width, height = image.size
    _check_size(width, height)
    if ours:
        image.draft(None, (detail, detail))  # a JPEG decodes straight to as little as 1/8 scale
    if image.width * image.height > _HUGE_PIXELS:
        in_use.enter_context(_huge_images)
    with nullcontext() if ours else _callers_images:
        image.load()
        orientation = _orientation(image)
    return Decoded(image, (width, height), orientation, detail)


def _check_size(width: int, height: int) -> None:
    if width * height == 0:
        raise InputError("the picture has no pixels")
    if width * height > PIXEL_LIMIT:
        raise InputError(
            f"{width}×{height} is over the limit of {PIXEL_LIMIT // 10**6} megapixels; "
            "scale it down first"
        )


def _orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # viewers, too, ignore broken EXIF
        return 1
    return int(orientation) if orientation in _TURNS else 1
