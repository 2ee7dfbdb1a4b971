"""The most memory that reading a picture will take, from its header.

The figures follow the buffers of Pillow and its codecs; `benchmarks/photo_memory.py` compares
them with real peaks.
"""

import io
import math
import struct
from contextlib import suppress
from typing import IO

import numpy as np
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import TiffImageFile

from metafit.images.heif import HeifHeader
from metafit.images.sources import Content

_FIXED = 40_000_000  # finding a mask, or before that the codecs' tables and threads
_PER_KEPT_PIXEL = 24  # colour management, turning and framing, all after shrinking
_PNG_TEXT = 64 << 20  # Pillow inflates up to this much, from a thousandth of it
_WEBP = 18  # two canvases, the frame as bytes, the image, and the planes of a lossy one
_TIFF_BYTE_TYPES = (1, 2, 6, 7)
_PER_TIFF_NUMBER = 250  # each becomes Python objects; a strip's place, several
_LEAN_TIFFS = ("tiff_lzw", "tiff_deflate", "tiff_adobe_deflate", "packbits")


def opening_bytes(content: Content) -> int:
    """For reading the header. Readers keep all metadata, and some the whole file."""
    if isinstance(content, Image.Image):
        return 0
    if isinstance(content, np.ndarray):
        return content.nbytes * 4 // 3
    start, length = _start_and_length(content)
    if start.startswith(b"BM"):
        return 0
    if start.startswith((b"II", b"MM")):
        return _tiff_tag_bytes(content)
    if start.startswith(b"\x89PNG"):
        return 2 * length + min(1000 * length, _PNG_TEXT)
    if start.startswith(b"GIF"):  # its backdrop is filled at once
        return 2 * length + _little(start[6:8]) * _little(start[8:10])
    if start[8:12] == b"WEBP":  # its canvases are allocated at once
        return 2 * length + _WEBP * _webp_pixels(start)
    return 2 * length if start.startswith(b"\xff\xd8") or start[4:8] == b"ftyp" else 0


def peak_bytes(
    content: Content,
    image: Image.Image,
    full_size: tuple[int, int],
    heif: HeifHeader,
    detail: int,
    *,
    as_mask: bool,
    in_bands: bool,
) -> int:
    """For loading and using `image`, which has just been opened from `content`."""
    converting = _converting_bytes(image, detail, as_mask)
    if isinstance(content, Image.Image) and not getattr(content, "fp", None):  # loaded already
        return _FIXED + converting
    file = None if isinstance(content, Image.Image | np.ndarray) else content
    decoding, kept = _decoding_bytes(image, heif, in_bands)
    if isinstance(image, JpegImageFile):
        decoding += round(_coefficient_bytes(image, file) * _pixels(full_size))
    length = _start_and_length(file)[1] if file else 0
    if image.format in ("BMP", "TIFF"):  # read piecemeal, but libtiff maps the file
        decoding += length * getattr(image, "use_load_libtiff", False)
        return _FIXED + opening_bytes(content) + max(decoding, kept + converting)
    text = min(1000 * length, _PNG_TEXT) if image.format == "PNG" else 0
    return _FIXED + text + length + max(decoding + length, kept + converting)


def full_size_mask_bytes(size: tuple[int, int]) -> int:
    return 3 * _pixels(size)


def _coefficient_bytes(image: JpegImageFile, file: IO[bytes] | None) -> float:
    """A JPEG of several scans keeps this for each pixel, however small a picture is asked of it."""
    one_scan = not image.info.get("progressive")
    if one_scan and file:  # unless each colour has its own; Pillow has just read the first's header
        header = 6 + 2 * image.layers
        file.seek(max(0, file.tell() - header - 2))
        one_scan = file.read(5) == bytes([0xFF, 0xDA, 0, header, image.layers])
    if one_scan:
        return 0
    blocks = [across * down for _, across, down, _ in image.layer]
    return 2 * sum(blocks) / max(blocks)


def _decoding_bytes(image: Image.Image, heif: HeifHeader, in_bands: bool) -> tuple[int, int]:
    """The decoder's peak, and what stays in use afterwards. Both include the image itself."""
    pixels, own = _pixels(image.size), _pixel_bytes(image.mode)
    has_alpha = image.mode == "RGBA"
    peak: float
    kept: float
    peak = kept = own
    match image.format:
        case "WEBP":
            peak, kept = _WEBP, _WEBP - 4
        case "AVIF":  # planes, twice for film grain or tiles; the frame as bytes; the image
            planes = heif.av1_plane_bytes + 2 * has_alpha
            kept = 1.5 * planes + own + 1
            peak = kept + len(image.mode)
        case "HEIF":  # planes, twice for turning; then interleaved; then the image
            samples = {420: 1.5, 422: 2}.get(image.info.get("chroma", 0), 3) + has_alpha
            planes = samples * (2 if image.info.get("bit_depth", 16) > 8 else 1)
            peak = 2 * planes + 6
            if in_bands and image.info.get("tiling") and planes == 1.5:  # as phones write it
                peak = planes + 3
            kept = 0 if in_bands else 2 * own
        case "GIF":
            peak = kept = 2 * own
        case "BMP" if image.info.get("compression") in (1, 2):  # run lengths, undone in Python
            peak = 3.2 * own
        case "TIFF" if isinstance(image, TiffImageFile):
            turning = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
            peak = own * (1 + turning) + _strip_bytes(image) / pixels
    return round(peak * pixels), round(kept * pixels)


def _converting_bytes(image: Image.Image, detail: int, as_mask: bool) -> int:
    """For the copies that `colour` makes, and for all that follows on the shrunken picture."""
    if image.mode.startswith("I"):
        copies = 3 * _pixel_bytes(image.mode) + 6 * image.has_transparency_data
    elif image.mode in ("LA", "RGBA"):
        copies = 4
    elif image.mode in ("L", "RGB", "CMYK", "LAB") and not image.has_transparency_data:
        copies = (6 if image.mode == "LAB" else 2) if as_mask else 0
    else:
        copies = 8
    kept = math.prod(side // max(1, side // detail) for side in image.size)
    return copies * _pixels(image.size) + _PER_KEPT_PIXEL * kept


def _start_and_length(file: IO[bytes]) -> tuple[bytes, int]:
    file.seek(0)
    return file.read(30), file.seek(0, io.SEEK_END)


def _pixels(size: tuple[int, int]) -> int:
    """With a margin for row pointers, line buffers and codecs' blocks, which tell in a sliver."""
    return (size[0] + 32) * (size[1] + 32)


def _pixel_bytes(mode: str) -> int:
    return 1 if mode in ("1", "L", "P") else 2 if mode.startswith("I;16") else 4


def _strip_bytes(image: TiffImageFile) -> int:
    """libtiff inflates a strip or tile at a time, and one may be the whole picture or larger."""
    if not image.use_load_libtiff:
        return 0
    tag, tags = ExifTags.Base, image.tag_v2
    width, height = tags[tag.ImageWidth], tags[tag.ImageLength]
    rows = tags.get(tag.TileLength) or min(height, tags.get(tag.RowsPerStrip, height))
    bits = max(tags.get(tag.BitsPerSample, [1])) * tags.get(tag.SamplesPerPixel, 1)
    ycbcr = tags.get(tag.PhotometricInterpretation) == 6
    buffers = 1 if image.info["compression"] in _LEAN_TIFFS and not ycbcr else 3
    return int(buffers * rows * tags.get(tag.TileWidth, width) * bits // 8)


def _tiff_tag_bytes(file: IO[bytes]) -> int:
    """Pillow reads the first page's tags whole, twice, and Photoshop keeps its layers in one."""
    start, length = _start_and_length(file)
    order, big = "<" if start.startswith(b"II") else ">", 43 in start[2:4]
    place, count, entry = ("8xQ", "Q", "2xHQ8x") if big else ("4xI", "H", "2xHI4x")

    def read(layout: str) -> tuple[int, ...]:
        return struct.unpack(order + layout, file.read(struct.calcsize(order + layout)))

    total = 0
    with suppress(struct.error):  # damage is left for the reader to report
        file.seek(0)
        file.seek(min(length, *read(place)))
        for _ in range(min(2**16, *read(count))):
            kind, values = read(entry)
            if values <= length:
                total += values * (4 if kind in _TIFF_BYTE_TYPES else _PER_TIFF_NUMBER)
    return total


def _webp_pixels(start: bytes) -> int:
    match start[12:16]:
        case b"VP8X":
            return (_little(start[24:27]) + 1) * (_little(start[27:30]) + 1)
        case b"VP8L":
            return (_little(start[21:25]) % 2**14 + 1) * ((_little(start[21:25]) >> 14) % 2**14 + 1)
    return (_little(start[26:28]) % 2**14) * (_little(start[28:30]) % 2**14)


def _little(number: bytes) -> int:
    return int.from_bytes(number, "little")
