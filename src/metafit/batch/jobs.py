"""A pair's work, and the stamp in its pictures that says what they were made from.

The stamp is written with the picture, in one step, so no crash leaves the two at odds.
"""

import hashlib
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngImageFile, PngInfo

from metafit.batch.outputs import FORMATS, Target
from metafit.files import sha256, write_atomically

_STAMP = "metafit"


@dataclass(frozen=True, slots=True)
class Job:
    target: Target
    person: str
    """Equal for photos of equal content."""
    garment: str
    """Equal for photos and masks of equal content."""
    stamp: str | None
    """None if a photo cannot be read."""

    def is_done(self) -> bool:
        return bool(self.stamp) and all(_stamp(path) == self.stamp for path in self.target.files)

    def set_stale_pictures_aside(self) -> None:
        """Rename what an earlier run made from something else, lest it pass for this result."""
        for path in self.target.files if self.stamp else []:
            if _stamp(path) not in (None, self.stamp):
                path.replace(path.with_name(f"{path.name}.stale"))


def make_jobs(targets: Sequence[Target], recipe: str) -> Iterator[Job]:
    """`recipe` stands for all that decides a picture besides its photos."""
    content = cache(_content)
    for target in targets:
        person, garment, mask = (content(path) if path else "found" for path in target.pair)
        stamp = hashlib.sha256(f"{recipe} {person} {garment} {mask}".encode()).hexdigest()
        readable = person and garment and mask
        yield Job(target, person, garment + mask, stamp if readable else None)


def save_picture(picture: Image.Image, path: Path, stamp: str | None = None) -> None:
    notes, file = PngInfo(), io.BytesIO()
    if stamp:
        notes.add_text(_STAMP, stamp)
    picture.save(file, FORMATS[path.suffix.lower()], pnginfo=notes, compress_level=3, quality=95)
    write_atomically(path, file.getvalue())


def _content(path: Path) -> str:
    try:
        return sha256(path) if path.is_file() else ""
    except OSError:  # decoding it will name the cause
        return ""


def _stamp(path: Path) -> str | None:
    """None unless the file is ours and whole."""
    try:
        with PngImageFile(path) as picture:
            picture.verify()
            stamp: str | None = picture.info.get(_STAMP)
            return stamp
    except (OSError, SyntaxError, ValueError, IndexError):
        return None
