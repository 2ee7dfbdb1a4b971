"""The one cache in memory: bounded in bytes and, if asked, in time."""

import math
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from cachetools import Cache, TTLCache

from metafit.runtime import forks

Value = TypeVar("Value")


class _Entries(TTLCache[Hashable, Any]):
    """Notes the values that it evicts or finds expired."""

    dropped: list[Any]

    def popitem(self) -> tuple[Hashable, Any]:
        key, value = super().popitem()
        self.dropped.append(value)
        return key, value

    def expire(self, time: float | None = None) -> list[tuple[Hashable, Any]]:
        expired = super().expire(time)
        self.dropped += [value for _, value in expired]
        return expired


class BoundedCache(Generic[Value]):
    """Drops the least recently used values when full, and each value `seconds` after it came.

    It is safe across threads and forks. `on_drop` is called with every value that leaves.
    """

    def __init__(
        self,
        max_bytes: int,
        bytes_of: Callable[[Value], int],
        *,
        seconds: float = math.inf,
        on_drop: Callable[[Value], object] = lambda _: None,
    ) -> None:
        self.max_bytes, self._bytes_of, self._on_drop = max_bytes, bytes_of, on_drop
        self._entries = _Entries(math.inf, seconds, getsizeof=bytes_of)
        self._entries.dropped = []
        self._lock, self._ticking = forks.watch(self), False

    @property
    def bytes(self) -> int:
        with self._changing():
            return int(self._entries.currsize)

    def get(self, key: Hashable) -> Value | None:
        with self._changing():
            return self._entries.get(key)

    def values(self) -> list[Value]:
        """List the values, without counting that as a use."""
        with self._changing():
            return [Cache.__getitem__(self._entries, key) for key in self._entries]

    def put(self, key: Hashable, value: Value) -> Value:
        """Keep and return `value`. One that is larger than the whole cache evicts no other."""
        with self._changing():
            if self._bytes_of(value) > self.max_bytes:
                self._entries.dropped.append(value)
            else:
                self._entries[key] = value
        return value

    def drop(self, key: Hashable) -> None:
        with self._changing():
            if key in self._entries:
                self._entries.dropped.append(self._entries.pop(key))

    def clear(self) -> None:
        with self._changing():
            while self._entries:
                self._entries.popitem()

    def forked(self) -> None:
        self._ticking = False

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock, self._entries.timer:  # Time stands still, so nothing expires midway.
            yield
            while self._entries.currsize > self.max_bytes:
                self._entries.popitem()
            if self._entries.ttl < math.inf and self._entries and not self._ticking:
                # cachetools expires values only when it is used, and a server may fall idle.
                timer = threading.Timer(min(1, self._entries.ttl), self._tick)
                timer.daemon = self._ticking = True
                timer.start()
            dropped, self._entries.dropped = self._entries.dropped, []
        for value in dropped:  # outside the lock, since this may take another cache's
            self._on_drop(value)

    def _tick(self) -> None:
        with self._changing():
            self._ticking = False
