"""Compiled kernels and TensorRT's timings in the user's cache folder. A loss only costs time."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from metafit.files import write_atomically

_DIGEST_BYTES = hashlib.sha256().digest_size


class CacheFile:
    """Replaced whole, so of two writers the later wins; and hashed, as its reader trusts it."""

    def __init__(self, prefix: str, *key: object) -> None:
        """`prefix` starts its path in the cache, and the `repr` of `key` decides the rest."""
        self._name = f"{prefix}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"

    def read(self) -> bytes:
        """Empty if the file is missing or damaged."""
        # Path.home raises RuntimeError for a user without a home, as in some containers.
        with suppress(OSError, RuntimeError):
            entry = self._path().read_bytes()
            digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
            if digest == hashlib.sha256(content).digest():
                return content
        return b""

    def write(self, content: bytes) -> None:
        with suppress(OSError, RuntimeError):
            write_atomically(self._path(), hashlib.sha256(content).digest() + content)

    def _path(self) -> Path:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return root / "metafit" / self._name
