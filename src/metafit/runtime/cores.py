"""Sharing a model's cores among the stages that are ready to run.

Splitting every op over all cores moves its data between their caches, and makes each wait for
the slowest. So when there is enough work, each stage gets a lane of its own: one core, or a few
on a large machine. A stage is loaded once more for each such use, when that is first needed.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from metafit.bundle.measures import Arrays
from metafit.errors import BackendError
from metafit.runtime import forks

StageRunner = Callable[[Arrays], Arrays]
"""Runs one stage, for one thread at a time. The results belong to the caller."""
Loader = Callable[[str, int], StageRunner]
"""Loads the stage of this name for this many threads."""

_CROWDED = 0.75  # With a smaller share of the lanes in use, taking turns on all cores is faster.


class Lanes(NamedTuple):
    """A number of equal parts of a number of threads."""

    number: int
    threads: int

    @classmethod
    def within(cls, threads: int, most: int) -> "Lanes":
        """Make as many lanes as `most` allows, and leave few threads over."""
        filling = (n for n in range(1, min(most, threads) + 1) if threads % n <= threads // 8)
        return cls(max(filling), threads)


ONE_LANE = Lanes(1, 1)


class _Loaded:
    def __init__(self, run: StageRunner, *, busy: bool) -> None:
        self.run, self.busy = run, busy
        self.running = forks.watch(self)

    def forked(self) -> None:
        """Keep the runner from being destroyed, which would wait for threads that are gone."""
        forks.abandon(self.run)
        self.busy = False


class Cores:
    """Runs stages on all cores in turn or, for enough callers, on a lane each."""

    def __init__(
        self, runners: Mapping[str, StageRunner], lanes: Lanes, load: Loader | None = None
    ) -> None:
        """`runners` use all threads. With several lanes, `load` makes runners that use fewer."""
        self._stages, self._lanes, self._load = list(runners), lanes, load
        self._loaded: defaultdict[tuple[str, int], list[_Loaded]] = defaultdict(list)
        for stage, run in runners.items():
            self._loaded[stage, lanes.number].append(_Loaded(run, busy=False))
        self._free, self.callers, self._closed = lanes.number, 0, False
        self._changed = threading.Condition(forks.watch(self))

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Count as a caller for this block, so that others leave room between its stages too."""
        with self._changed:
            self.callers += 1
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self.callers -= 1

    def run(self, stage: str, inputs: Arrays, parts: int = 1) -> Arrays:
        """Run a stage on one of `parts` of the cores, or on one lane if they are crowded."""

        def share() -> int:
            crowded = self.callers >= _CROWDED * self._lanes.number
            return 1 if crowded else max(1, self._lanes.number // parts)

        with self._changed:
            self._changed.wait_for(lambda: self._free >= share() or self._closed)
            if self._closed:
                raise BackendError("this model is closed")
            self._free -= (lanes := share())
            if loaded := next((x for x in self._loaded[stage, lanes] if not x.busy), None):
                loaded.busy = True
        try:
            loaded = loaded or self._add(stage, lanes, busy=True)
            with loaded.running:
                return loaded.run(inputs)
        finally:
            with self._changed:
                if loaded:
                    loaded.busy = False
                self._free += lanes
                self._changed.notify_all()

    def load_lanes(self) -> None:
        """Load every stage for every lane."""
        for stage in self._stages:
            while len(self._loaded[stage, 1]) < self._lanes.number:
                self._add(stage, 1, busy=False)

    def close(self) -> None:
        """Free the stages once those that are running have ended. Waiting calls fail."""
        with self._changed:
            self._load, self._closed = None, True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._free == self._lanes.number)
            self._loaded.clear()

    def forked(self) -> None:
        self._free, self.callers = self._lanes.number, 0

    def _add(self, stage: str, lanes: int, *, busy: bool) -> _Loaded:
        if not (load := self._load):
            raise BackendError("this model is closed")
        threads = self._lanes.threads // self._lanes.number * lanes
        with forks.postponed:
            loaded = _Loaded(load(stage, threads), busy=busy)
            self._loaded[stage, lanes].append(loaded)
        return loaded
