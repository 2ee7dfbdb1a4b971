"""Any photo source → a loaded Pillow image, no larger than the job needs, and which way is up."""

import re
import struct
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import IO, TypeAlias, TypeVar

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
from metafit.images import footprint
from metafit.images.budget import budget
from metafit.images.heif import HeifHeader, read_header
from metafit.images.sources import Content, ImageSource, lock_of, opened
from metafit.images.turns import TURNS, turned, turned_size

Pixels: TypeAlias = NDArray[np.uint8]
Result = TypeVar("Result")

PIXEL_LIMIT = 250_000_000

PHOTO_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".avif", ".heic", ".heif", ".hif"}
    | {".tif", ".tiff", ".bmp", ".gif"}
)


@dataclass(frozen=True)
class Decoded:
    """An image in its stored mode. It may be the caller's: never change it."""

    image: Image.Image
    size: Size
    """Height and width of the upright original."""
    orientation: int
    """How the file stores the picture."""
    is_upright: bool
    """The readers of TIFF and HEIC turn the image themselves."""
    detail: int

    def upright(self, image: Image.Image) -> Image.Image:
        """Shrink `image`, a conversion of ours, towards `detail` pixels a side and turn it up."""
        factors = _shrinking(image.size, self.detail)
        if factors != (1, 1):
            image = image.reduce(factors)
        return image if self.is_upright else turned(image, self.orientation)


def decode(
    source: ImageSource,
    detail: int,
    use: Callable[[Decoded], Result],
    *,
    as_mask: bool = False,
    longest: bool = False,
) -> Result:
    """Read `source`, keeping at least `detail` pixels on each side that has so many, and `use` it.

    With `longest`, `detail` is of the longer side.
    That takes a share of the memory budget, which ends with the call: `use` must return
    nothing of full size, and decode nothing else.
    """
    with opened(source) as content:
        needed = footprint.opening_bytes(content)
        while True:
            with budget.share(needed) as resize, _leaving_nothing():
                picture = _Picture(content, detail, as_mask, longest)
                try:
                    needed = picture.peak_bytes
                    if resize(needed):
                        return use(picture.load())
                finally:
                    del picture  # even an open one takes memory, so it is opened again after a wait


@contextmanager
def _explaining() -> Iterator[None]:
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
def _leaving_nothing() -> Iterator[None]:
    """An error that the caller keeps would keep the pixels, in its traceback's variables."""
    try:
        yield
    except (InputError, MemoryError) as error:
        for link in filter(None, (error, error.__cause__)):
            traceback.clear_frames(link.__traceback__)
        raise


class _Picture:
    """One whose header has been read, and what loading and using it will take."""

    def __init__(self, content: Content, detail: int, as_mask: bool, longest: bool) -> None:
        self._file = file = None if isinstance(content, Image.Image | np.ndarray) else content
        self._lock = lock_of(content) if isinstance(content, Image.Image) else nullcontext()
        with _explaining(), self._lock:
            self._image, self._heif = image, heif = _open(content)
            self._size = image.height, image.width
            _check_size(*image.size)
            if longest:
                detail = max(1, detail * min(image.size) // max(image.size))
            self._detail = detail
            # A JPEG decodes straight to as little as 1/8 scale; a HEIC may have a large thumbnail.
            drafted = file and image.draft(None, (detail, detail))
            plain_heic = (image.format, image.mode) == ("HEIF", "RGB")
            self._in_bands = bool(file and plain_heic and not drafted and not as_mask)
            self.peak_bytes = footprint.peak_bytes(
                content, image, self._size, heif, detail, as_mask=as_mask, in_bands=self._in_bands
            )

    def load(self) -> Decoded:
        image, size = self._image, self._size
        with _explaining(), self._lock:
            applied = self._readers_turn()
            if self._file and self._in_bands:
                image = _shrunken_heic(self._file, self._detail)
                return Decoded(image, size, applied, True, self._detail)
            image.load()
            if image.format == "TIFF":  # a turn that only its XMP asks for shows no sooner
                size = image.height, image.width
            if (left := _orientation(image)) != 1:
                return Decoded(image, turned_size(size, left), left, False, self._detail)
            return Decoded(image, size, applied, True, self._detail)

    def _readers_turn(self) -> int:
        """The orientation that loading will undo, and then forget."""
        if self._image.format == "HEIF":
            tagged = self._image.info.get("original_orientation")
            return self._heif.orientation if self._file else tagged if tagged in TURNS else 1
        return _orientation(self._image) if self._image.format == "TIFF" else 1


def _open(content: Content) -> tuple[Image.Image, HeifHeader]:
    """Stands in for Image.open, which would run any registered plugin, Ghostscript's too, and
    refuses a 200-megapixel photo unless its process-wide limit is changed."""
    heif = HeifHeader()
    if isinstance(content, Image.Image):
        return content, heif
    if isinstance(content, np.ndarray):
        _check_size(content.shape[1], content.shape[0])
        return Image.fromarray(content), heif
    content.seek(0)
    signature = content.read(12)
    if not signature:
        raise InputError("the file is empty")
    if signature[4:8] == b"ftyp":
        heif = read_header(content)
        _check_size(*heif.size)  # the decoders' own limits would pass for damage
    cause = "not a readable JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP or GIF picture"
    detail = ""
    for pattern, reader in _READERS:
        if re.match(pattern, signature, re.DOTALL):
            content.seek(0)
            try:
                return reader(content), heif
            except (SyntaxError, RuntimeError) as error:
                detail = f" ({error})"  # such as a JPEG's having 12 bits
    raise InputError(cause + detail)


class _Tiff(TiffImageFile):
    def load_prepare(self) -> None:
        """Pillow would apply its process-wide limit here, were the image not allocated yet."""
        size = self.tag_v2[ExifTags.Base.ImageWidth], self.tag_v2[ExifTags.Base.ImageLength]
        self.im = Image.new(self.mode, size, None).im
        super().load_prepare()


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
    (rb"\xff\xd8", JpegImageFile),
    (rb"\x89PNG", PngImageFile),
    (rb"RIFF....WEBP", WebPImageFile),
    (rb"....ftyp", AvifImageFile),
    (rb"....ftyp", _heic),
    (rb"II|MM", _Tiff),
    (rb"BM", BmpImageFile),
    (rb"GIF", GifImageFile),
]


def _shrunken_heic(file: IO[bytes], detail: int) -> Image.Image:
    """Band by band from libheif's buffer: a 200-megapixel photo leaves no room for a copy."""
    from pillow_heif import open_heif

    file.seek(0)
    heic = open_heif(file, remove_stride=False)
    pixels, stride, (width, height) = memoryview(heic.data), heic.stride, heic.size
    across, down = _shrinking(heic.size, detail)
    small = Image.new("RGB", (-(-width // across), -(-height // down)))
    small.info = heic.info
    for top in range(0, height, 16 * down):
        size = width, min(16 * down, height - top)
        band = Image.frombytes("RGB", size, pixels[top * stride :], "raw", "RGB", stride)
        small.paste(band.reduce((across, down)), (0, top // down))
    return small


def _shrinking(size: tuple[int, int], detail: int) -> tuple[int, int]:
    return max(1, size[0] // detail), max(1, size[1] // detail)


def _check_size(width: int, height: int) -> None:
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
