"""Pictures as PNG, JPEG and WebP files. Each codec releases the GIL."""

import io
import os
import struct
from pathlib import Path

import cv2
import numpy as np
from isal import isal_zlib
from PIL import ExifTags, Image

from metafit.errors import InputError
from metafit.files import write_atomically
from metafit.images.decode import Pixels

FORMATS = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp"}
"""The format for each ending of a file's name."""

_LONGEST_SIDES = {"png": 2**31 - 1, "jpeg": 65_500, "webp": 16_383}
_PNG_GREY, _PNG_RGB = 0, 2
_PNG_FILTER_UP = 2


def save_picture(picture: Image.Image | Pixels, path: str | os.PathLike[str]) -> None:
    """Write a picture to a file whose name ends in .png, .jpg or .webp.

    It takes what `picture_bytes` takes. The file appears whole or not at all.
    """
    file = Path(path)
    if file.suffix.lower() not in FORMATS:
        raise InputError(f"cannot write {file}: end its name with .png, .jpg or .webp")
    write_atomically(file, picture_bytes(picture, FORMATS[file.suffix.lower()]))


def picture_bytes(
    picture: Image.Image | Pixels, image_format: str = "png", *, quality: int = 95, note: str = ""
) -> bytes:
    """Make a "png", "jpeg" or "webp" file of an RGB or grey picture: a PIL image or uint8 array.

    PNG is lossless; the others have a `quality` from 1 to 100. The file carries no metadata but
    `note`, a line of ASCII, as PNG text or in Exif.
    """
    image_format, pixels = format_named(image_format), _pixels(picture)
    if quality not in range(1, 101):
        raise InputError(f"quality must be a whole number from 1 to 100, not {quality!r}")
    if max(pixels.shape[:2]) > (longest := _LONGEST_SIDES[image_format]):
        raise InputError(f"a {image_format} file has at most {longest:,} pixels a side; use png")
    if image_format == "png":
        return _png(pixels, note)
    return (_jpeg if image_format == "jpeg" else _webp)(pixels, int(quality), _exif(note))


def format_named(name: str) -> str:
    """Return the format that a user means, as "jpeg" for "JPG", or raise InputError."""
    if found := FORMATS.get(f".{name.lower()}"):
        return found
    raise InputError("format must be one of png, jpeg, webp", "bad_field")


def _pixels(picture: Image.Image | Pixels) -> Pixels:
    if isinstance(picture, Image.Image) and picture.mode not in ("RGB", "L"):
        raise InputError(f'expected an "RGB" or "L" image, not "{picture.mode}"')
    pixels = np.asarray(picture)
    is_picture = pixels.size and pixels.ndim > 1 and pixels.shape[2:] in ((), (1,), (3,))
    if pixels.dtype != np.uint8 or not is_picture:
        raise InputError(f"expected uint8 of H×W×3 or H×W, not {pixels.dtype} of {pixels.shape}")
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels


def _png(pixels: Pixels, note: str) -> bytes:
    """Store each row as its difference from the one above, and deflate that with ISA-L.

    A photo comes out as small as at Pillow's fastest level, which takes eight times as long.
    """
    height, width = pixels.shape[:2]
    rows = pixels.reshape(height, -1)
    filtered = np.empty((height, 1 + rows.shape[1]), np.uint8)
    filtered[:, 0], filtered[0, 1:] = _PNG_FILTER_UP, rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    colour_type = _PNG_RGB if pixels.ndim == 3 else _PNG_GREY
    chunks = [
        (b"IHDR", struct.pack(">2I2B3x", width, height, 8, colour_type)),
        *([(b"tEXt", b"metafit\0" + note.encode("ascii", "backslashreplace"))] if note else []),
        (b"IDAT", isal_zlib.compress(filtered.data, 2)),
        (b"IEND", b""),
    ]
    parts = [b"\x89PNG\r\n\x1a\n"]
    for kind, body in chunks:
        checksum = isal_zlib.crc32(body, isal_zlib.crc32(kind))
        parts += len(body).to_bytes(4), kind, body, checksum.to_bytes(4)
    return b"".join(parts)


def _jpeg(pixels: Pixels, quality: int, exif: bytes) -> bytes:
    """Encode with OpenCV, since Pillow holds the GIL when it writes a JPEG to memory."""
    stored = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR) if pixels.ndim == 3 else pixels
    file = cv2.imencode(".jpg", stored, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].data
    after_jfif = 4 + int.from_bytes(file[4:6])
    segment = b"\xff\xe1" + (2 + len(exif)).to_bytes(2) + exif if exif else b""
    return b"".join([file[:after_jfif], segment, file[after_jfif:]])


def _webp(pixels: Pixels, quality: int, exif: bytes) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "WEBP", quality=quality, method=0, exif=exif)
    return file.getvalue()


def _exif(note: str) -> bytes:
    exif = Image.Exif()
    exif[ExifTags.Base.ImageDescription] = f"metafit {note}"
    return exif.tobytes() if note else b""
