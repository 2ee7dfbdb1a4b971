"""Pairs through one model, with decoding and writing on threads beside the inference."""

from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from operator import call
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from metafit.batch.names import Task
from metafit.batch.order import DECODED_BYTES, DECODED_PHOTOS, largest_photo_bytes
from metafit.batch.pools import map_ahead, thread_pool
from metafit.batch.results import Results
from metafit.errors import AccuracyError, InputError
from metafit.images.decode import Pixels
from metafit.machine import pool_threads
from metafit.pipelines.protocol import Prepared
from metafit.pipelines.settings import Mode
from metafit.pipelines.tryon import TryOn
from metafit.runtime.bounded_cache import BoundedCache
from metafit.sheets import Picture

_LOOK_AHEAD = 64  # pairs whose photos are being decoded, and again pairs waiting to be written
_LOOK_AHEAD_BYTES = 14 * 10**6  # the same for each thread, where results are of full size
_FEWEST_SHARES = 8  # of those bytes, however few the threads

Outcome = tuple[Task, Path | str]
"""A task with the path of its result, or with why it failed."""
Outcomes = Generator[Outcome, None, None]


class _Decoded(NamedTuple):
    photo: Prepared[Any]
    hashes: list[str]


# A failure is a message and not an error, whose traceback would keep the decoder's memory.
_Decoding = Future[_Decoded | str]
_Started = tuple[Task, _Decoding, _Decoding]


def render(
    model: TryOn,
    tasks: Iterable[Task],
    results: Results,
    cache_bytes: int,
    threads: int | None = None,
) -> Outcomes:
    """Yield each task's outcome once its files are written. A bad photo fails only its own pairs.

    It decodes on `threads` threads, by default one for each core, and writes on as many.
    Close the iterator to stop early: what is running ends, and what is queued is dropped.
    """
    model.encodings.max_bytes = cache_bytes
    threads = threads or pool_threads()
    with (
        thread_pool(threads) as writers,
        thread_pool(threads) as decoders,
        thread_pool(model.concurrency) as device,
    ):
        ahead = _LOOK_AHEAD
        if model.settings.fit == "auto" or model.pipeline.is_heavy:
            room = _LOOK_AHEAD_BYTES * max(threads, _FEWEST_SHARES)
            ahead = max(
                model.max_batch, min(2 * threads, room // largest_photo_bytes(model.settings))
            )

        steps = _Steps(model, results, decoders)
        started = map(steps.start, tasks)
        batches = iter(lambda: list(islice(started, model.max_batch)), [])
        drawn = map_ahead(device, steps.draw, batches, model.concurrency + ahead // model.max_batch)
        yield from map_ahead(writers, call, chain.from_iterable(drawn), ahead)


class _Steps:
    """Decoding, drawing and writing. Recent photos stay decoded, up to `DECODED_BYTES`."""

    def __init__(self, model: TryOn, results: Results, decoders: ThreadPoolExecutor) -> None:
        self._model, self._results, self._decoders = model, results, decoders
        self._recent = BoundedCache[_Decoding](DECODED_BYTES, _bytes_of)
        self._recent_or_in_flight = WeakValueDictionary[tuple[object, ...], _Decoding]()

    def start(self, task: Task) -> _Started:
        person, *garment = filter(None, task.pair[:3])
        return (
            task,
            self._decoding("person", None, person),
            self._decoding("garment", task.pair.mode, *garment),
        )

    def draw(self, batch: Sequence[_Started]) -> list[Callable[[], Outcome]]:
        """Run the network, and return for each task a function that writes its result."""
        failed, writers, pairs = [], [], []
        for task, *sides in batch:
            person, garment = (side.result() for side in sides)
            for side in sides:
                self._recent.put(side, side)
            if isinstance(person, str) or isinstance(garment, str):
                failed.append(_failure(task, str(person if isinstance(person, str) else garment)))
            else:
                writers.append(partial(self._write, task, person.hashes + garment.hashes))
                pairs.append((person.photo, garment.photo))
        if self._model.concurrency > 1:
            # Then a thread that shares a new photo waits for its encoder, not for a whole pair.
            encoded = self._model.encode(chain.from_iterable(pairs))
            pairs = list(zip(encoded[::2], encoded[1::2], strict=True))
        if self._results.outputs.stages:
            finishers = [partial(self._with_stages, *pair) for pair in pairs]
        else:
            finishers = [partial(_alone, finish) for finish in self._model.start(pairs)]
        return failed + list(map(partial, writers, finishers))

    def _decoding(self, role: str, mode: Mode | None, *paths: Path) -> _Decoding:
        if (decoding := self._recent_or_in_flight.get((role, mode, paths))) is None:
            decoding = self._decoders.submit(self._decode, role, mode, paths)
            self._recent_or_in_flight[role, mode, paths] = decoding
        return decoding

    def _decode(self, role: str, mode: Mode | None, paths: Sequence[Path]) -> _Decoded | str:
        if mode and mode not in self._model.pipeline.modes:
            kind = "trousers or a skirt" if mode == "lower" else "a dress or a whole outfit"
            cause = f"it is listed as {kind}, and this bundle tries on only tops (not_a_top)"
            return f"garment photo {paths[0]}: {cause}"
        prepare: Callable[..., Prepared[Any]] = self._model.prepare_person
        if role == "garment":
            prepare = partial(self._model.prepare_garment, mode=mode)
        reader, outputs = self._results.reader, self._results.outputs
        side_hashes = list(map(reader.hash, outputs.side_files(paths[0])))
        try:
            with ExitStack() as stack:
                opened = map(reader.open, paths, (f"{role} photo", "mask"))
                files = list(map(stack.enter_context, opened))
                return _Decoded(prepare(*files), [file.hash for file in files] + side_hashes)
        except (InputError, AccuracyError) as error:
            return str(error)

    def _with_stages(self, person: Prepared[Any], garment: Prepared[Any]) -> list[Picture]:
        trace = self._model.trace(person, garment)
        return [trace.picture, *trace.stage_pictures().values()]

    def _write(self, task: Task, hashes: list[str], finish: Callable[[], list[Picture]]) -> Outcome:
        try:
            pictures = finish()
        except (InputError, AccuracyError) as error:
            return task, str(error)
        return task, self._results.save(task, hashes, pictures)


def _bytes_of(decoding: _Decoding) -> int:
    """Give a decoded photo's size, or a least size that bounds the number of small ones."""
    size = 0 if isinstance(decoded := decoding.result(), str) else decoded.photo.nbytes
    return max(size, DECODED_BYTES // DECODED_PHOTOS)


def _alone(finish: Callable[[], Pixels]) -> list[Picture]:
    return [finish()]


def _failure(task: Task, cause: str) -> Callable[[], Outcome]:
    return lambda: (task, cause)
