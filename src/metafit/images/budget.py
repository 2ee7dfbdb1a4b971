"""The memory that all of a process's threads together may spend on photos."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from metafit.errors import InputError
from metafit.machine import release_free_memory, spare_memory_bytes

MEMORY_LIMIT = 1_100_000_000

_FOR_THE_REST = 150_000_000  # of a capped process's spare memory: the network runs meanwhile
_ORDINARY = 200_000_000  # a share up to this is worth trying under any cap, and needs no tidying


class Budget:
    """Shares are given in the order asked for, so small photos cannot starve a large one.

    A thread holds one share at a time and never waits while it does, so none can deadlock.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._waiting: deque[object] = deque()
        self._held: dict[object, int] = {}
        self._room = self.limit

    @contextmanager
    def share(self, size: int) -> Iterator[Callable[[int], bool]]:
        """Wait for `size` bytes. Yields a function that resizes the share, if that needs no wait.

        Raises MemoryError if the process's own cap leaves too little even with no other share out.
        """
        ticket = object()
        try:
            self._wait(ticket, size)
            yield partial(self._resize, ticket)
        finally:
            if self._held.get(ticket, 0) > _ORDINARY:
                release_free_memory()
            with self._changed:
                self._held.pop(ticket, None)
                self._changed.notify_all()

    def _wait(self, ticket: object, size: int) -> None:
        self._check(size)
        with self._changed:
            self._waiting.append(ticket)
            try:
                self._changed.wait_for(
                    lambda: self._waiting[0] is ticket and (not self._held or self._fits(size))
                )
            finally:
                self._waiting.remove(ticket)
                self._changed.notify_all()
            if not self._held:
                spare = spare_memory_bytes() - _FOR_THE_REST
                self._room = int(min(self.limit, max(_ORDINARY, spare)))
            if not self._fits(size):
                raise MemoryError(f"it takes {_megabytes(size)}; {_megabytes(self._room)} are free")
            self._held[ticket] = size

    def _resize(self, ticket: object, size: int) -> bool:
        self._check(size)
        with self._changed:
            more = size - self._held[ticket]
            if more > 0 and (self._waiting or not self._fits(more)):
                return False
            self._held[ticket] = size
            self._changed.notify_all()
        if size > _ORDINARY:  # what earlier photos freed would count on top
            release_free_memory()
        return True

    def _fits(self, size: int) -> bool:
        return sum(self._held.values()) + size <= self._room

    def _check(self, size: int) -> None:
        if size > self.limit:
            raise InputError(
                f"decoding it would take {_megabytes(size)} of memory, over the limit of "
                f"{_megabytes(self.limit)}; scale it down, or save it as a baseline JPEG",
                "photo_too_large",
            )


def _megabytes(size: int) -> str:
    return f"{-(-size // 10**6):,} MB"


budget = Budget(MEMORY_LIMIT)
if hasattr(os, "register_at_fork"):  # a child has none of the threads that held shares
    os.register_at_fork(after_in_child=budget.reset)
