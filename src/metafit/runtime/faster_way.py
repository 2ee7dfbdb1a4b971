"""Choosing between two ways to do the same work, by timing both now and then."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_FIRST_CALLS = (False, False, True, True)
"""A probe and one picture never set the other way up. Its own first run is slow, so it gets two."""
_RETRY_EVERY = 32


class FasterWay:
    """Picks the way whose last run was faster. For one thread at a time."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._calls = clock, 0
        self._seconds = {False: math.inf, True: math.inf}

    @contextmanager
    def timing(self) -> Iterator[bool]:
        """Yield whether the block should take the other way instead of the usual one."""
        if self._calls < len(_FIRST_CALLS):
            other = _FIRST_CALLS[self._calls]
        else:
            other = self._seconds[True] < self._seconds[False]
            other ^= self._calls % _RETRY_EVERY == 0
        self._calls += 1
        start = self._clock()
        yield other
        self._seconds[other] = self._clock() - start
