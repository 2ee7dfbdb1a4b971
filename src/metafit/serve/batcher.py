"""Gathering concurrent requests into batches."""

import queue
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from metafit.pipelines.cache import EncodingCache
from metafit.pipelines.tryon import TryOn
from metafit.runtime.photos import Photo


@dataclass(frozen=True)
class Answer:
    result: Any
    """A function that finishes the picture's pixels, or a `Trace`."""
    seconds: float


@dataclass(frozen=True)
class _Job:
    person: Photo
    garment: Photo
    traced: bool
    future: Future[Answer] = field(default_factory=Future)


class Batcher:
    """A free worker takes whatever is waiting, so batching never delays a lone request."""

    def __init__(
        self, model: TryOn, cache: EncodingCache, on_batch: Callable[[int, float], None]
    ) -> None:
        self._model, self._cache, self._on_batch = model, cache, on_batch
        self._waiting: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        # Its threads start with the first job, so also in a process that was forked before that.
        self._workers = ThreadPoolExecutor(model.concurrency, "metafit-batcher")

    def submit(self, person: Photo, garment: Photo, *, traced: bool = False) -> Future[Answer]:
        job = _Job(person, garment, traced)
        self._waiting.put(job)
        self._workers.submit(self._take_a_batch)
        return job.future

    def close(self) -> None:
        """Finish what has been submitted, then stop."""
        self._workers.shutdown()

    def _take_a_batch(self) -> None:
        taken: list[_Job] = []
        with suppress(queue.Empty):
            while len(taken) < self._model.max_batch:
                taken.append(self._waiting.get_nowait())
        jobs = [job for job in taken if job.future.set_running_or_notify_cancel()]
        if plain := [job for job in jobs if not job.traced]:
            self._settle(plain)
        for job in jobs:
            if job.traced:
                self._settle([job])

    def _settle(self, jobs: list[_Job]) -> None:
        start = time.perf_counter()
        try:
            results = self._run(jobs)
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].future.set_exception(error)
            else:  # so that only the job at fault fails
                for job in jobs:
                    self._settle([job])
            return
        seconds = time.perf_counter() - start
        self._on_batch(len(jobs), seconds)
        for job, result in zip(jobs, results, strict=True):
            job.future.set_result(Answer(result, seconds))

    def _run(self, jobs: list[_Job]) -> list[Any]:
        pairs = [(job.person, job.garment) for job in jobs]
        return [self._cache.trace(*pairs[0])] if jobs[0].traced else self._cache.dress(pairs)
