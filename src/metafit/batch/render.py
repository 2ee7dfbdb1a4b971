"""Jobs through one model, with decoding and writing on threads beside the inference."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from PIL import Image

from metafit.batch.sources import Place
from metafit.batch.stamps import Source, Stamp, content_of, digest, read_stamp, save_picture
from metafit.datasets.folders import version_of
from metafit.datasets.pairs import Pair
from metafit.errors import AccuracyError, InputError
from metafit.images.decode import Pixels
from metafit.machine import usable_cores
from metafit.pipelines.cache import EncodingCache
from metafit.pipelines.tryon import TryOn
from metafit.runtime.photos import Photo
from metafit.sheets import stage_pictures

Item = TypeVar("Item")
Result = TypeVar("Result")

_LOOK_AHEAD = 64  # pairs whose photos are being decoded, and again pairs waiting to be written
_HELPERS = min(8, usable_cores())
_MOST_KEPT = 16  # photos that an order of pairs keeps coming back to
_READINGS = 3  # of a photo that keeps changing


@dataclass(frozen=True, slots=True)
class Job:
    pair: Pair
    picture: Path
    stages: tuple[Path, ...]
    recipe: str = ""
    """Without one, the pictures get no stamp."""
    places: tuple[Place, ...] = ()
    is_new: bool = False
    """Its name was free when it was chosen."""

    @property
    def files(self) -> list[Path]:
        return [*self.stages, self.picture]

    def stamp(self, contents: Sequence[str]) -> Stamp:
        sources = (Source(*at, content) for at, content in zip(self.places, contents, strict=True))
        return Stamp(digest(self.recipe, contents), tuple(sources))


class Outcome(NamedTuple):
    job: Job
    error: str | None
    contents: tuple[str, ...] = ()
    """Of the files as they were decoded."""


class _Decoded(NamedTuple):
    photo: Photo
    contents: tuple[str, ...]


class _Decoding(NamedTuple):
    job: Job
    person: Future[_Decoded | str]
    garment: Future[_Decoded | str]


class _Drawn(NamedTuple):
    outcome: Outcome
    pictures: list[Callable[[], Image.Image]]
    """What finishes one for each of the job's files, or none after an error."""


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

        ahead, remembered = _LOOK_AHEAD, 2 * _LOOK_AHEAD
        if model.method.keeps_photos:  # Each photo and each picture then takes some ten megabytes.
            smaller = min(map(model.bundle.network.encoding_bytes, ("person", "garment")))
            ahead = max(_HELPERS, model.max_batch)
            remembered = min(_MOST_KEPT, cache.max_bytes // smaller) + 4

        @lru_cache(remembered)
        def decoded(role: str, *paths: Path) -> Future[_Decoded | str]:
            prepare = model.prepare_person if role == "person" else model.prepare_garment
            return decoders.submit(_decode, prepare, role, paths)

        decoding = (
            _Decoding(
                job,
                decoded("person", job.pair.person),
                decoded("garment", *filter(None, job.pair[1:])),
            )
            for job in jobs
        )
        batches = iter(lambda: list(islice(decoding, model.max_batch)), [])
        depth = model.concurrency + ahead // model.max_batch
        drawn = _ahead(device, partial(_draw, cache), batches, depth)
        yield from _ahead(writers, _write, chain.from_iterable(drawn), ahead)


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


def _decode(prepare: Callable[..., Photo], role: str, paths: Sequence[Path]) -> _Decoded | str:
    """The photo with hashes of the very bytes that it came from, or why there is none.

    A message and not an error, whose traceback would keep the decoder's memory.
    """
    for _ in range(_READINGS):
        before = list(map(version_of, paths))
        try:
            photo = prepare(*paths)  # first, so that what is no photo is not read through
        except InputError as error:
            return str(error)
        contents = tuple(map(content_of, paths))
        if before == list(map(version_of, paths)):
            return _Decoded(photo, contents)
    return f"{role} photo {paths[0]}: it keeps changing while it is read"


def _draw(cache: EncodingCache, batch: Sequence[_Decoding]) -> list[_Drawn]:
    failed, ready, photos = [], [], []
    for job, *sides in batch:
        person, garment = (side.result() for side in sides)
        if isinstance(person, str) or isinstance(garment, str):
            failed.append(
                _Drawn(Outcome(job, str(person if isinstance(person, str) else garment)), [])
            )
        else:
            ready.append(Outcome(job, None, person.contents + garment.contents))
            photos.append((person.photo, garment.photo))
    if not ready:
        return failed
    try:
        if ready[0].job.stages:
            pictures = [_with_stages(cache, *pair) for pair in photos]
        else:
            pictures = [[partial(_picture, finish)] for finish in cache.dress(photos)]
    except (InputError, AccuracyError) as error:
        if len(batch) > 1:  # one pair's fault must not be its neighbours'
            return [drawn for alone in batch for drawn in _draw(cache, [alone])]
        return [_Drawn(Outcome(batch[0].job, str(error)), [])]
    return failed + [_Drawn(*each) for each in zip(ready, pictures, strict=True)]


def _picture(finish: Callable[[], Pixels]) -> Image.Image:
    return Image.fromarray(finish())


def _with_stages(
    cache: EncodingCache, person: Photo, garment: Photo
) -> list[Callable[[], Image.Image]]:
    trace = cache.trace(person, garment)
    stages = stage_pictures(trace, person, garment).values()
    return [*(stage.copy for stage in stages), partial(Image.fromarray, trace.picture)]


def _write(drawn: _Drawn) -> Outcome:
    job, _, contents = drawn.outcome
    if not drawn.pictures:
        return drawn.outcome
    stamp = job.stamp(contents) if job.recipe else None
    if (
        stamp
        and job.is_new
        and (other := read_stamp(job.picture))
        and other.sources != stamp.sources
    ):
        return Outcome(job, "another run took its result's name meanwhile; run this one again")
    for picture, path in zip(drawn.pictures, job.files, strict=True):
        save_picture(picture(), path, stamp)
    return drawn.outcome
