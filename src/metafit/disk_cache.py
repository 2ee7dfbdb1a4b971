"""Compiled kernels, compiled models and timings in the user's cache. A loss only costs time."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from metafit.files import write_atomically
from metafit.machine import usable_cores

FOLDERS_BYTES = 3 * 10**9
"""Of all cached folders with one parent."""

_DIGEST_FILE, _PIECE_BYTES = "sha256", 2**21
_DIGEST_BYTES = hashlib.sha256().digest_size


class CacheFile:
    """Replaced whole, so of two writers the later wins; and hashed, as its reader trusts it."""

    def __init__(self, prefix: str, *key: object) -> None:
        """`prefix` starts its path in the cache, and the `repr` of `key` decides the rest."""
        self._name = _name(prefix, key)

    def read(self) -> bytes:
        """Empty if the file is missing or damaged."""
        # Path.home raises RuntimeError for a user without a home, as in some containers.
        with suppress(OSError, RuntimeError):
            entry = _path(self._name).read_bytes()
            digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
            if digest == hashlib.sha256(content).digest():
                return content
        return b""

    def write(self, content: bytes) -> None:
        with suppress(OSError, RuntimeError):
            write_atomically(_path(self._name), hashlib.sha256(content).digest() + content)


@contextmanager
def cached_folder(prefix: str, *key: object) -> Iterator[Path | None]:
    """For a library that keeps its own files: the folder that it filled before, or an empty one.

    A new one is kept if the block succeeds. None if the cache cannot be written.
    """
    with ExitStack() as stack:
        try:
            folder = _path(_name(prefix, key))
            known = _is_whole(folder)
            if not known:
                shutil.rmtree(folder, ignore_errors=True)
                folder.parent.mkdir(parents=True, exist_ok=True)
                draft = Path(tempfile.mkdtemp(dir=folder.parent))
                stack.callback(shutil.rmtree, draft, ignore_errors=True)
        except (OSError, RuntimeError):
            known = None
        yield None if known is None else folder if known else draft
        with suppress(OSError):  # as when another process was quicker
            if known:
                folder.touch()
            elif known is not None:
                (draft / _DIGEST_FILE).write_text(_digest(draft))
                draft.rename(folder)
                _drop_oldest(folder.parent)


def _is_whole(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / _DIGEST_FILE).read_bytes() == _digest(folder).encode()
    return False


def _digest(folder: Path) -> str:
    """Piece by piece, so that one large file is hashed on several cores."""

    def of_piece(file: Path, start: int) -> str:
        with file.open("rb") as content:
            content.seek(start)
            return hashlib.sha256(content.read(_PIECE_BYTES)).hexdigest()

    files = sorted(file for file in folder.iterdir() if file.name != _DIGEST_FILE)
    pieces = [(file, at) for file in files for at in range(0, file.stat().st_size, _PIECE_BYTES)]
    with ThreadPoolExecutor(min(4, usable_cores())) as pool:
        return "".join(pool.map(lambda piece: of_piece(*piece), pieces))


def _drop_oldest(parent: Path) -> None:
    total = 0
    for folder in sorted(parent.iterdir(), key=lambda folder: -folder.stat().st_mtime):
        if (total := total + sum(file.stat().st_size for file in folder.iterdir())) > FOLDERS_BYTES:
            shutil.rmtree(folder, ignore_errors=True)


def _name(prefix: str, key: object) -> str:
    return f"{prefix}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"


def _path(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "metafit" / name
