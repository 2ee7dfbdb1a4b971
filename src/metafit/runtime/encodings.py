"""Reuse of encodings: what an encoder stage makes of its inputs is kept under their hash."""

import hashlib
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from metafit.runtime.backend import Tensors, on_gpu
from metafit.runtime.bounded_cache import BoundedCache

DEFAULT_CACHE_BYTES = 250_000_000


@dataclass(eq=False)
class Feed:
    """Some of a network's input tensors, such as all that come from one photo."""

    tensors: Tensors = field(repr=False)
    salt: bytes = field(default=b"", kw_only=True)
    """Hashed with the tensors, so that a benchmark can make the same ones count as new."""
    encoding: "Encoding | None" = field(default=None, kw_only=True, repr=False)
    """Set by `Session.encode`. It is used in place of the tensors, whatever the cache holds."""
    _digest: bytes | None = field(default=None, init=False, repr=False)

    @property  # Up to Python 3.11, `cached_property` has one lock for all objects and threads.
    def key(self) -> Hashable:
        """A hash of the content. A device array is not read back for that, so it has none."""
        if not self._digest and not any(map(on_gpu, self.tensors.values())):
            digest = hashlib.sha256(self.salt)
            for name, array in self.tensors.items():
                digest.update(name.encode())
                digest.update(np.ascontiguousarray(array).data)
            self._digest = digest.digest()
        return self._digest or self


@dataclass(frozen=True, eq=False)
class Encoding:
    """An encoder's outputs, on the device of the session whose `Encodings` is `owner`."""

    tensors: Tensors
    owner: object


class Encodings(BoundedCache[Encoding]):
    """One session's recently used encodings."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__(max_bytes, lambda each: sum(x.nbytes for x in each.tensors.values()))
        self.hits = self.misses = 0
        self._being_encoded: set[Hashable] = set()
        self._changed = threading.Condition(self._lock)

    @contextmanager
    def looking_up(self, feeds: Sequence[Feed]) -> Iterator[dict[Hashable, Encoding]]:
        """Yield the known encodings by key, and keep those that the block adds.

        A thread that needs one of the missing encodings waits for the block to end.
        """
        keys = [feed.key for feed in feeds]
        with self._changed:
            # All are claimed at once, so two threads never wait for each other.
            self._changed.wait_for(lambda: self._being_encoded.isdisjoint(keys))
            known = {key: found for key in keys if (found := self.get(key))}
            missing = [key for key in dict.fromkeys(keys) if key not in known]
            self._being_encoded.update(missing)
        try:
            yield known
            with self._changed:
                self.misses += len(missing)
                self.hits += len(keys) - len(missing)
                for key in missing:
                    if isinstance(key, bytes):
                        self.put(key, known[key])
        finally:
            with self._changed:
                self._being_encoded.difference_update(missing)
                self._changed.notify_all()

    def forked(self) -> None:
        self._being_encoded.clear()
