"""Jobs through one model, with decoding and writing on threads beside the inference."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import lru_cache, partial
from itertools import chain, islice
from typing import NamedTuple, TypeVar

from PIL import Image

from metafit.batch.jobs import Job, save_picture
from metafit.errors import InputError
from metafit.runtime.cache import EncodingCache
from metafit.runtime.tryon import TryOn
from metafit.runtime.values import Photo
from metafit.sheets import stage_pictures

Item = TypeVar("Item")
Result = TypeVar("Result")

_LOOK_AHEAD = 64  # pairs whose photos are being decoded, and again pairs waiting to be written
_HELPERS = min(8, os.cpu_count() or 1)


class Outcome(NamedTuple):
    job: Job
    error: str | None


class _Decoding(NamedTuple):
    job: Job
    person: Future[Photo]
    garment: Future[Photo]


class _Drawn(NamedTuple):
    outcome: Outcome
    pictures: list[Image.Image]
    """One for each of the target's files, or none after an error."""


def render(
    model: TryOn, cache: EncodingCache, jobs: Iterable[Job]
) -> Generator[Outcome, None, None]:
    """Yield each job's outcome once its files are written. A bad photo fails only its own jobs.

    Close the iterator to stop early: what is running ends, and what is queued is dropped.
    """
    with ExitStack() as stack:
        writers, decoders, device = pools = [
            ThreadPoolExecutor(threads) for threads in (_HELPERS, _HELPERS, model.concurrency)
        ]
        for pool in pools:
            stack.callback(pool.shutdown, cancel_futures=True)

        recent = lru_cache(_LOOK_AHEAD)
        person = recent(lambda *paths: decoders.submit(model.prepare_person, *paths))
        garment = recent(lambda *paths: decoders.submit(model.prepare_garment, *paths))
        decoding = (
            _Decoding(job, person(job.target.pair.person), garment(*job.target.pair[1:]))
            for job in jobs
        )
        batches = iter(lambda: list(islice(decoding, model.max_batch)), [])
        depth = model.concurrency + _LOOK_AHEAD // model.max_batch
        drawn = _ahead(device, partial(_draw, model, cache), batches, depth)
        yield from _ahead(writers, _write, chain.from_iterable(drawn), _LOOK_AHEAD)


def _ahead(
    pool: ThreadPoolExecutor, work: Callable[[Item], Result], items: Iterable[Item], depth: int
) -> Iterator[Result]:
    """`map` on a pool, with at most `depth` items in flight."""
    waiting: deque[Future[Result]] = deque()
    for item in items:
        waiting.append(pool.submit(work, item))
        while waiting and (len(waiting) >= depth or waiting[0].done()):
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


def _draw(model: TryOn, cache: EncodingCache, batch: Sequence[_Decoding]) -> list[_Drawn]:
    drawn, jobs, photos = [], [], []
    for job, person, garment in batch:
        # Not raised: each raise of a photo's one error would lengthen its traceback.
        error = person.exception() or garment.exception()
        if isinstance(error, InputError):
            drawn.append(_Drawn(Outcome(job, str(error)), []))
        else:
            jobs.append(job)
            photos += [person.result(), garment.result()]
    encodings = cache.encode(photos)
    pairs = list(zip(encodings[::2], encodings[1::2], strict=True))

    if any(job.target.stages for job in jobs):
        for job, pair, photo in zip(jobs, pairs, photos[1::2], strict=True):
            trace = model.trace(*pair)
            stages = stage_pictures(trace, photo.tensors["mask_pixels"]).values()
            drawn.append(_Drawn(Outcome(job, None), [*stages, Image.fromarray(trace.picture)]))
    else:
        for job, pixels in zip(jobs, model.batch(pairs), strict=True):
            drawn.append(_Drawn(Outcome(job, None), [Image.fromarray(pixels)]))
    return drawn


def _write(drawn: _Drawn) -> Outcome:
    job = drawn.outcome.job
    if drawn.pictures:
        for picture, path in zip(drawn.pictures, job.target.files, strict=True):
            save_picture(picture, path, job.stamp)
    return drawn.outcome
