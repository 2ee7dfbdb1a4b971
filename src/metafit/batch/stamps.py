"""The stamp in a picture that says what it was made from.

It is written with the picture, in one step, so no crash leaves the two at odds.
"""

import hashlib
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from PIL.PngImagePlugin import PngImageFile, PngInfo

from metafit.files import sha256, write_atomically

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}

_DIGEST, _SOURCES = "metafit", "metafit-photos"
_DAMAGE = (OSError, SyntaxError, ValueError, IndexError, TypeError)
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
    notes, file = PngInfo(), io.BytesIO()
    if stamp:
        notes.add_text(_DIGEST, stamp.digest)
        notes.add_text(_SOURCES, json.dumps(stamp.sources))
    picture.save(file, FORMATS[path.suffix.lower()], pnginfo=notes, compress_level=3, quality=95)
    write_atomically(path, file.getvalue())


def read_stamp(path: Path, *, if_whole: bool = False) -> Stamp | None:
    try:
        with PngImageFile(path) as picture:
            if if_whole:
                picture.verify()
            sources = tuple(Source(*each) for each in json.loads(picture.info.get(_SOURCES, "[]")))
            return Stamp(picture.info[_DIGEST], sources) if _DIGEST in picture.info else None
    except _DAMAGE:
        return None


def restamp(path: Path, stamp: Stamp) -> None:
    with PngImageFile(path) as picture:
        save_picture(picture, path, stamp)
