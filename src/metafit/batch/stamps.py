"""The stamp in a picture that says what it was made from.

It is written with the picture, in one step, so no crash leaves the two at odds.
"""

import hashlib
import io
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile, PngInfo
from PIL.WebPImagePlugin import WebPImageFile

from metafit.files import sha256, write_atomically

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}

_READERS: dict[str, Callable[[Path], Image.Image]] = {
    "PNG": PngImageFile,
    "JPEG": JpegImageFile,
    "WEBP": WebPImageFile,
}
_DIGEST, _SOURCES = "metafit", "metafit-photos"
_DAMAGE = (OSError, SyntaxError, ValueError, LookupError, TypeError, AttributeError)
_LARGEST_HASHED = 2 * 10**9  # bytes; more than any photo that can be decoded


class Source(NamedTuple):
    folder: str
    """A hash, since pictures get published and a path is nobody's business."""
    name: str
    content: str


class Stamp(NamedTuple):
    digest: str
    """Equal for equal pictures."""
    sources: tuple[Source, ...] = ()
    """The person, the garment and any mask. The first release wrote none."""


def digest(recipe: str, contents: Sequence[str]) -> str:
    """`recipe` stands for all that decides a picture besides its photos."""
    person, garment, mask = [*contents, "found"][:3]
    return hashlib.sha256(f"{recipe} {person} {garment} {mask}".encode()).hexdigest()


def content_of(path: Path) -> str:
    """Equal for files of equal content. Empty for a pipe, or if decoding will name a cause."""
    try:
        if not path.is_file():
            return ""
        status = path.stat()
        too_large = status.st_size > _LARGEST_HASHED
        return f"{status.st_size}@{status.st_mtime_ns}" if too_large else sha256(path)
    except OSError:
        return ""


def save_picture(picture: Image.Image, path: Path, stamp: Stamp | None = None) -> None:
    write_atomically(path, encoded(picture, FORMATS[path.suffix.lower()], stamp))


def encoded(picture: Image.Image, image_format: str, stamp: Stamp | None) -> bytes:
    """A PNG has its stamp as text, and the other formats as an Exif description."""
    file = io.BytesIO()
    notes = {_DIGEST: stamp.digest, _SOURCES: json.dumps(stamp.sources)} if stamp else {}
    text, exif = PngInfo(), Image.Exif()
    for key, value in notes.items():
        text.add_text(key, value)
    if notes and image_format != "PNG":
        exif[ExifTags.Base.ImageDescription] = json.dumps(notes)
    options = {"pnginfo": text, "compress_level": 1, "quality": 95, "method": 2}
    picture.save(file, image_format, exif=exif.tobytes() if exif else b"", **options)
    return file.getvalue()


def read_stamp(path: Path, *, if_whole: bool = False) -> Stamp | None:
    try:
        with _READERS[FORMATS[path.suffix.lower()]](path) as picture:
            notes = picture.info
            if picture.format != "PNG":
                notes = json.loads(picture.getexif()[ExifTags.Base.ImageDescription])
            if if_whole:
                picture.verify()  # WebP's reader has seen any cut, and JPEG's sees none
                if picture.format == "JPEG" and not path.read_bytes().endswith(b"\xff\xd9"):
                    return None
            sources = tuple(Source(*each) for each in json.loads(notes.get(_SOURCES, "[]")))
            return Stamp(notes[_DIGEST], sources)
    except _DAMAGE:
        return None


def restamp(path: Path, stamp: Stamp) -> None:
    with PngImageFile(path) as picture:
        save_picture(picture, path, stamp)
