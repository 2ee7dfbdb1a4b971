"""Decoding of any photo source to a Pillow image, no larger than needed, with its orientation."""

import io
import re
import struct
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import IO, NamedTuple, TypeAlias, TypeVar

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

from metafit.bundle.signature import Size
from metafit.errors import InputError
from metafit.images.budget import budget, coefficient_bytes, reading_bytes
from metafit.images.sources import Content, ImageSource, lock_of, opened
from metafit.images.spaces import note_code_points
from metafit.images.turns import TURNS, heif_orientation, turned, turned_size

Pixels: TypeAlias = NDArray[np.uint8]
Result = TypeVar("Result")

PIXEL_LIMIT = 250_000_000

PHOTO_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".avif", ".heic", ".heif", ".hif"}
    | {".tif", ".tiff", ".bmp", ".gif"}
)


class Detail(NamedTuple):
    """How many pixels to keep on each side or, with `longest`, on the longer one."""

    pixels: int
    longest: bool

    def factors(self, size: Size) -> Size:
        """Give the largest whole numbers by which a height and a width may be divided."""
        height, width = (max(size),) * 2 if self.longest else size
        return max(1, height // self.pixels), max(1, width // self.pixels)


@dataclass(frozen=True)
class Decoded:
    """An image in its stored mode. It may be the caller's: never change it."""

    image: Image.Image
    size: Size
    """Height and width of the upright original."""
    orientation: int
    """The EXIF orientation in which the file stores the picture."""
    is_upright: bool
    """Whether `image` is upright already, as the readers of TIFF and HEIC leave it."""
    detail: Detail

    @property
    def turn(self) -> int:
        """The EXIF orientation that is still to be undone in `image`."""
        return 1 if self.is_upright else self.orientation

    def reduced(self, image: Image.Image) -> Image.Image:
        """Shrink a converted copy of the image by whole factors, as far as `detail` allows."""
        down, across = self.detail.factors((image.height, image.width))
        return image if down == across == 1 else image.reduce((across, down))

    def upright(self, image: Image.Image) -> Image.Image:
        """Reduce a converted copy of the image, and orient it."""
        return turned(self.reduced(image), self.turn)


def decode(
    source: ImageSource, detail: int, use: Callable[[Decoded], Result], *, longest: bool = False
) -> Result:
    """Read `source`, keeping at least `detail` pixels on each side that has so many, and `use` it.

    With `longest`, `detail` applies to the longer side only. The call holds a share of the memory
    budget, so `use` must return nothing of full size, and decode nothing else.
    """
    with opened(source) as content, ExitStack() as share, _dropping_pixels():
        return use(_load(content, Detail(detail, longest), share))


def _load(content: Content, detail: Detail, share: ExitStack) -> Decoded:
    file = None if isinstance(content, Image.Image | np.ndarray) else content
    with _as_input_error(), lock_of(content) if isinstance(content, Image.Image) else nullcontext():
        with budget.turnstile:  # even an unloaded image takes memory, so only one may wait
            image, needed = _open(content)
            size = image.height, image.width
            _check_size(size)
            if isinstance(image, JpegImageFile):
                needed += coefficient_bytes(image)
            if file:  # a JPEG decodes at as little as 1/8 scale; a HEIC may have a large thumbnail
                shape = min(size) / max(size) if detail.longest else 1
                image.draft(None, (max(1, int(shape * detail.pixels)),) * 2)
            needed += reading_bytes(image, detail.factors((image.height, image.width)))
            share.enter_context(budget.share(needed))

        applied = _orientation_applied_by_reader(image, file)
        if isinstance(image, PngImageFile | AvifImageFile):
            note_code_points(image)
        image.load()
        if image.format == "TIFF":  # an orientation that is only in its XMP shows no sooner
            size = image.height, image.width
        if (remaining := _orientation(image)) != 1:
            return Decoded(image, turned_size(size, remaining), remaining, False, detail)
        return Decoded(image, size, applied, True, detail)


@contextmanager
def _as_input_error() -> Iterator[None]:
    """Report any decoder's failure as an InputError that gives the cause."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        cause = f"it is too large for Pillow; scale it down first ({error})"
        raise InputError(cause, "photo_too_large") from error
    except Exception as error:  # each decoder has its own ways of reporting damage
        cause = getattr(error, "strerror", None) or f"the picture is damaged or cut short ({error})"
        raise InputError(" ".join(cause.split())) from error


@contextmanager
def _dropping_pixels() -> Iterator[None]:
    """Clear a traceback's variables, lest an error that the caller keeps hold the pixels."""
    try:
        yield
    except (InputError, MemoryError) as error:
        for link in filter(None, (error, error.__cause__)):
            traceback.clear_frames(link.__traceback__)
        raise


def _open(content: Content) -> tuple[Image.Image, int]:
    """Read the header, and return the image with its file's length.

    Image.open would run any registered plugin, Ghostscript's too, and refuses a 200-megapixel
    photo unless its process-wide limit is changed.
    """
    if isinstance(content, Image.Image):
        return content, 0
    if isinstance(content, np.ndarray):
        _check_size((content.shape[0], content.shape[1]))
        return Image.fromarray(content), 0
    content.seek(0)
    signature, length = content.read(12), content.seek(0, io.SEEK_END)
    if not signature:
        raise InputError("the file is empty")
    cause = "not a readable JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP or GIF picture"
    detail = ""
    for pattern, reader in _READERS:
        if re.match(pattern, signature, re.DOTALL):
            budget.check(2 * length)  # some readers begin by copying the whole file
            content.seek(0)
            try:
                return reader(content), length
            except (SyntaxError, RuntimeError) as error:
                detail = f" ({error})"  # such as a JPEG's having 12 bits
    raise InputError(cause + detail)


class _Tiff(TiffImageFile):
    def load_prepare(self) -> None:
        """Allocate the image first, so that Pillow skips its process-wide size limit."""
        size = self.tag_v2[ExifTags.Base.ImageWidth], self.tag_v2[ExifTags.Base.ImageLength]
        self.im = Image.new(self.mode, size, None).im
        super().load_prepare()


def _jpeg(file: IO[bytes]) -> Image.Image:
    image = JpegImageFile(file)
    image.decodermaxblock = 2**21  # It takes the GIL back after each block, by default of 64 kB.
    return image


def _heic(file: IO[bytes]) -> Image.Image:
    try:  # an extra, since its wheels are GPL
        from pillow_heif import HeifImageFile
    except ImportError as error:
        raise InputError(
            "reading HEIC needs metafit's heic extra: pip install -U pillow-heif", "no_heic"
        ) from error
    reader: Callable[[IO[bytes]], Image.Image] = HeifImageFile
    return reader(file)


_READERS: list[tuple[bytes, Callable[[IO[bytes]], Image.Image]]] = [
    (rb"\xff\xd8", _jpeg),
    (rb"\x89PNG", PngImageFile),
    (rb"RIFF....WEBP", WebPImageFile),
    (rb"....ftyp", AvifImageFile),
    (rb"....ftyp", _heic),
    (rb"II|MM", _Tiff),
    (rb"BM", BmpImageFile),
    (rb"GIF", GifImageFile),
]


def _check_size(size: Size) -> None:
    height, width = size
    if width * height == 0:
        raise InputError("the picture has no pixels")
    if width * height > PIXEL_LIMIT:
        raise InputError(
            f"{width}×{height} is over the limit of {PIXEL_LIMIT // 10**6} megapixels; "
            "scale it down first",
            "photo_too_large",
        )


def _orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # viewers, too, ignore broken EXIF
        return 1
    return int(orientation) if orientation in TURNS else 1


def _orientation_applied_by_reader(image: Image.Image, file: IO[bytes] | None) -> int:
    """Return the orientation that loading a TIFF or HEIC will undo, and then forget."""
    if image.format != "HEIF":
        return _orientation(image) if image.format == "TIFF" else 1
    if file is None:
        tagged = image.info.get("original_orientation")
        return tagged if tagged in TURNS else 1
    file.seek(0)
    return heif_orientation(file.read())
