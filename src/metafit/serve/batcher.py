"""Gathering concurrent requests into batches."""

import queue
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from metafit.pipelines.model import Item
from metafit.pipelines.tryon import TryOn


class TimedResult(NamedTuple):
    result: Any
    """A function that finishes the picture's pixels, or a trace."""
    seconds: float


class _Waiting(NamedTuple):
    photos: Item
    traced: bool
    future: Future[TimedResult]


class Batcher:
    """Runs whatever is waiting as soon as a worker is free, so a lone request is never delayed."""

    def __init__(self, model: TryOn, on_batch: Callable[[int, float], None]) -> None:
        self._model, self._on_batch = model, on_batch
        self._waiting: queue.SimpleQueue[_Waiting] = queue.SimpleQueue()
        # The threads start with the first request, so a process forked before then gets its own.
        self._workers = ThreadPoolExecutor(model.concurrency, "metafit-batcher")

    def submit(self, photos: Item, *, traced: bool = False) -> Future[TimedResult]:
        self._waiting.put(request := _Waiting(photos, traced, Future()))
        self._workers.submit(self._take_a_batch)
        return request.future

    def close(self) -> None:
        """Finish what has been submitted, then stop."""
        self._workers.shutdown()

    def _take_a_batch(self) -> None:
        taken: list[_Waiting] = []
        with suppress(queue.Empty):
            while len(taken) < self._model.max_batch:
                taken.append(self._waiting.get_nowait())
        live = [each for each in taken if each.future.set_running_or_notify_cancel()]
        plain = [each for each in live if not each.traced]
        for batch in filter(None, [plain, *([each] for each in live if each.traced)]):
            self._answer(batch)

    def _answer(self, batch: list[_Waiting]) -> None:
        start, items = time.perf_counter(), [each.photos for each in batch]
        try:
            if batch[0].traced:
                results = [self._model.trace(person, garment) for person, garment in items]
            else:
                results = self._model.start(items)
        except Exception as error:
            for each in batch:
                each.future.set_exception(error)
            return
        seconds = time.perf_counter() - start
        self._on_batch(len(batch), seconds)
        for each, result in zip(batch, results, strict=True):
            each.future.set_result(TimedResult(result, seconds))
