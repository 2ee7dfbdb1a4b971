"""The hashes inside a picture that say what it was made from, and whether it is still whole."""

import hashlib
import os
import re
import zlib
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from metafit import __version__
from metafit.bundle import Bundle
from metafit.files import write_atomically
from metafit.images.encode import FORMATS, picture_bytes
from metafit.sheets import Picture

STAMP_MARK = rb"stamp (\w{32}) (\w{32}) (\w{32}) (?P<checksum>\w{8})"
SHEET_MARK = rb"metafit\W+sheet"


@dataclass(frozen=True)
class Stamp:
    """Three hashes. Pictures with equal stamps are the same picture."""

    subject: str
    """What the picture shows: the content of its photos."""
    recipe: str
    """How it was made: metafit's version, the bundle and the options."""
    origin: str = field(default="0" * 32, compare=False)
    """Where its photos lay. This tells an edited photo from another of the same name."""


def digest(*parts: object) -> str:
    """Hash plain values by their `repr`, to 32 hexadecimal digits."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def recipe(bundle: Bundle, options: object = None) -> str:
    """Hash all that decides a picture besides its photos."""
    return digest(__version__, bundle.fingerprint, options)


def encoded(picture: Picture, suffix: str, note: str) -> bytes:
    """Encode `picture` for a file ending in `suffix`, with `note` as PNG text or in Exif."""
    return picture_bytes(picture, FORMATS[suffix.lower()], note=note)


def stamped(picture: Picture, suffix: str, stamp: Stamp) -> bytes:
    """Encode `picture` with `stamp` and a checksum of the whole file."""
    note = f"stamp {stamp.subject} {stamp.recipe} {stamp.origin} {0:08x}"
    return _with_checksum(encoded(picture, suffix, note))


def read_stamp(path: Path) -> Stamp | None:
    """Return the file's stamp, or None if it has none or any byte of it has changed."""
    return _stamp_in(path.read_bytes()) if path.is_file() else None


def save_result(path: Path, content: bytes) -> None:
    """Write `path`. What is there is set aside, unless it is a whole picture of the same photos."""
    if os.path.lexists(path):
        earlier = path.read_bytes() if path.is_file() else b""
        old, new = _stamp_in(earlier), _stamp_in(content)
        if not (old.subject == new.subject if old and new else earlier == content):
            set_aside(path)
    write_atomically(path, content)


def set_aside(path: Path) -> None:
    """Rename a file to `NAME.stale`, or `NAME.2.stale` and so on if that is taken."""
    endings = (f".{number}.stale" if number > 1 else ".stale" for number in count(1))
    names = (path.with_name(path.name + ending) for ending in endings)
    path.rename(next(name for name in names if not os.path.lexists(name)))


def _stamp_in(content: bytes) -> Stamp | None:
    if (found := re.search(STAMP_MARK, content)) and _with_checksum(content) == content:
        return Stamp(*(part.decode() for part in found.group(1, 2, 3)))
    return None


def _with_checksum(content: bytes) -> bytes:
    """Set the stamp's checksum to the CRC of the rest of the file."""
    found = re.search(STAMP_MARK, content)
    assert found
    before, after = content[: found.start("checksum")], content[found.end() :]
    if not content.startswith(b"\x89PNG"):
        return b"%b%08x%b" % (before, zlib.crc32(after, zlib.crc32(before)), after)
    after = after[4:]  # The text chunk ends in a CRC of its own, which covers ours.
    before += b"%08x" % zlib.crc32(after, zlib.crc32(before))
    return before + zlib.crc32(before[before.rfind(b"tEXt") :]).to_bytes(4) + after
