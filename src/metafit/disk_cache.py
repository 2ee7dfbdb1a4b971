"""Compiled kernels, compiled models and timings in the user's cache. Losing one only costs time."""

import hashlib
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from metafit.files import replacing_folder, write_atomically

FOLDERS_BYTES = 3 * 10**9
"""The limit on the total size of the cached folders with one parent."""

_CHECKSUM_FILE = "crc32"
_DIGEST_BYTES = hashlib.sha256().digest_size


class CacheFile:
    """A cached file, written atomically and with its hash, so that damage reads as a miss."""

    def __init__(self, prefix: str, *key: object) -> None:
        """`prefix` starts its path in the cache, and the `repr` of `key` decides the rest."""
        self._prefix, self._key = prefix, key

    def read(self) -> bytes:
        """Return the content, or no bytes if the file is missing or damaged."""
        # Path.home raises RuntimeError for a user without a home, as in some containers.
        with suppress(OSError, RuntimeError):
            entry = _path(self._prefix, self._key).read_bytes()
            digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
            if digest == hashlib.sha256(content).digest():
                return content
        return b""

    def write(self, content: bytes) -> None:
        with suppress(OSError, RuntimeError):
            entry = hashlib.sha256(content).digest() + content
            write_atomically(_path(self._prefix, self._key), entry)


@contextmanager
def cached_folder(prefix: str, *key: object) -> Iterator[Path]:
    """Yield the intact folder that a library filled before, or else an empty one to fill.

    A new one is kept if the block succeeds. Raises OSError or RuntimeError if there is no cache.
    """
    folder = _path(prefix, key)
    if _is_intact(folder):
        with suppress(OSError):  # A read-only cache is still of use.
            folder.touch()
        yield folder
        return
    with replacing_folder(folder) as draft:
        draft.chmod(0o700)  # It will hold the user's weights.
        yield draft
        (draft / _CHECKSUM_FILE).write_bytes(_checksum(draft))
    with suppress(OSError):  # Another process may be doing the same.
        _drop_oldest(folder.parent)


def _is_intact(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / _CHECKSUM_FILE).read_bytes() == _checksum(folder)
    return False


def _checksum(folder: Path) -> bytes:
    crc = 0
    for path in sorted(set(folder.iterdir()) - {folder / _CHECKSUM_FILE}):
        with path.open("rb") as file:
            while piece := file.read(2**20):
                crc = zlib.crc32(piece, crc)
    return crc.to_bytes(4)


def _drop_oldest(parent: Path) -> None:
    total = 0
    for folder in sorted(parent.iterdir(), key=lambda folder: -folder.stat().st_mtime):
        size = sum(file.stat().st_size for file in folder.iterdir())
        if total + size > FOLDERS_BYTES:
            shutil.rmtree(folder, ignore_errors=True)
        else:
            total += size


def _path(prefix: str, key: object) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "metafit")
    return cache / f"{prefix}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"
