"""Timing several things in turns, so that changes in the machine's load affect all alike."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from metafit.machine import wall_clock
from metafit.progress import progress

Timer = Callable[[], float]
"""Does the work once and returns the seconds that it took."""

WARM_UPS = 3
_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 10, 20, 2000


@dataclass(frozen=True)
class Latency:
    runs: int
    p50_ms: float
    p90_ms: float
    p99_ms: float
    pictures_per_second: float

    @classmethod
    def of(cls, seconds: Sequence[float], batch: int) -> Self:
        p50, p90, p99 = (float(ms) for ms in np.percentile(seconds, [50, 90, 99]) * 1000)
        return cls(len(seconds), p50, p90, p99, batch * len(seconds) / sum(seconds))


def interleaved(timers: Mapping[str, Timer], batch: int, runs: int | None) -> dict[str, Latency]:
    """Time `timers` in turns, and give each one's percentiles."""
    return {name: Latency.of(seconds, batch) for name, seconds in in_turns(timers, runs).items()}


def in_turns(timers: Mapping[str, Timer], runs: int | None) -> dict[str, list[float]]:
    """Warm up, then run every timer once a round. By default the rounds fill about ten seconds."""
    one_round = wall_clock(lambda: [timer() for timer in timers.values()])
    fastest = min(one_round() for _ in progress(range(WARM_UPS), "warming up", WARM_UPS))
    runs = runs or int(np.clip(_SECONDS / fastest, _FEWEST_RUNS, _MOST_RUNS))
    seconds = defaultdict(list)
    for _ in progress(range(runs), "timing", runs):
        for name, timer in timers.items():
            seconds[name].append(timer())
    return dict(seconds)
