"""A request's way from upload to result."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from fastapi import Request

from metafit.errors import AccuracyError, InputError
from metafit.machine import pool_threads
from metafit.pipelines.protocol import Prepared
from metafit.pipelines.settings import Mode
from metafit.pipelines.tryon import TryOn
from metafit.runtime.bounded_cache import BoundedCache
from metafit.runtime.encodings import DEFAULT_CACHE_BYTES
from metafit.serve.batcher import TimedResult
from metafit.serve.catalog import Catalog, unusable
from metafit.serve.metrics import Metrics
from metafit.serve.models import Loaded, Models
from metafit.serve.people import People, Person
from metafit.serve.pictures import choose_format, encode, thumbnail
from metafit.serve.refusals import Refusal, bad_field
from metafit.serve.uploads import GARMENT_FIELDS, PERSON_FIELDS, TRYON_FIELDS, Upload, Uploads

Result = TypeVar("Result")

_CLIENT_LEFT = 499
_THUMBNAIL_BYTES = 20_000_000


@dataclass(frozen=True)
class Limits:
    queue: int = max(32, 2 * pool_threads())
    upload_bytes: int = 64_000_000
    cache_bytes: int = DEFAULT_CACHE_BYTES
    people_bytes: int = 500_000_000
    people_seconds: float = 30 * 60
    mirrors: int = 4


@dataclass(frozen=True)
class Rendering:
    answer: TimedResult
    image_format: str
    model_name: str


class Service:
    """The server's state, and the steps of each kind of request."""

    def __init__(self, model: TryOn, catalog: Path | None, limits: Limits) -> None:
        self.limits, self.metrics = limits, Metrics()
        self.in_flight = self.open_mirrors = 0
        self.models = Models(model, limits.cache_bytes, self.metrics)
        self.catalog = Catalog(catalog, self.models, lambda: self.in_flight + self.open_mirrors)
        self.people = People(limits.people_seconds, limits.people_bytes)
        self.uploads = Uploads(limits.upload_bytes)
        self._thumbnails = BoundedCache[bytes](_THUMBNAIL_BYTES, len)
        self.metrics.in_flight.set_function(lambda: self.in_flight)
        self.metrics.mirrors.set_function(lambda: self.open_mirrors)
        self.metrics.people_bytes.set_function(lambda: self.people.bytes)
        # Browsing has its own threads, so that a page of thumbnails keeps no try-on waiting.
        self._decoders = ThreadPoolExecutor(max(2, pool_threads()), "metafit-decoder")
        self._browsers = ThreadPoolExecutor(2, "metafit-browser")

    @asynccontextmanager
    async def dressing(self, request: Request, *, traced: bool = False) -> AsyncIterator[Rendering]:
        """Run a request's network. It keeps its place in the queue until the block ends."""
        with self._counted():
            async with self._admitted(request, TRYON_FIELDS) as (upload, loaded, left):
                named = upload.texts.get("format") or request.query_params.get("format")
                image_format = choose_format(named, request.headers.get("accept", ""))
                given = upload.file_or_id("person")
                held = self.people[given] if isinstance(given, str) else Person(given)
                garment = await self.decoding(partial(self.garment, loaded, upload))
                with self._forgetting_unless_held(held):
                    person = await self.decoding(partial(held.photo, loaded.model))
                    _require_client(left)
                    running = loaded.batcher.submit((person, garment), traced=traced)
                    answer = await _unless_left(left, running)
                yield Rendering(answer, image_format, loaded.name)

    async def add_person(self, request: Request) -> str:
        async with self._admitted(request, PERSON_FIELDS) as (upload, loaded, left):
            person = Person(upload.file("person"))
            with self._forgetting_unless_held(person):
                await self.decoding(partial(person.photo, loaded.model))
                _require_client(left)  # or nobody could delete it
                return self.people.add(person, upload.texts.get("id"))

    async def person_picture(self, person_id: str) -> bytes:
        person = self.people[person_id]
        with self.models.using() as loaded, self._forgetting_unless_held(person):
            model = loaded.model
            return await self.decoding(lambda: encode(model.before(person.photo(model)), "jpeg"))

    async def preview(self, request: Request) -> bytes:
        async with self._admitted(request, GARMENT_FIELDS) as (upload, loaded, _):
            file = upload.file("garment")
            await self.decoding(partial(self.garment, loaded, upload))
            return await self.decoding(partial(thumbnail, file))

    async def garment_picture(self, garment_id: str) -> tuple[bytes, str]:
        """Give a garment's thumbnail, and a tag that changes when its files do."""

        def read() -> tuple[bytes, str]:
            file, tag = self.catalog.offered_photo(garment_id)
            try:
                return self._thumbnails.get(tag) or self._thumbnails.put(tag, thumbnail(file)), tag
            except InputError as error:
                raise unusable(garment_id, error) from None

        return await self.browsing(read)

    def garment(self, loaded: Loaded, upload: Upload) -> Prepared[Any]:
        """Prepare the garment that a request sends or names."""
        given, mask = upload.file_or_id("garment"), upload.files.get("mask")
        mode = mode_for(loaded.model, upload.texts.get("mode"))
        if not isinstance(given, str):
            return loaded.model.prepare_garment(given, mask, mode=mode)
        if mask is not None:
            raise bad_field("a catalogue garment has its own mask")
        try:
            return loaded.garments.prepared("garment", self.catalog.read(given), mode)
        except InputError as error:
            raise unusable(given, error) from None

    async def decoding(self, work: Callable[[], Result]) -> Result:
        """Run `work` off the event loop; a photo that it refuses becomes a 422."""
        return await run_on(self._decoders, work)

    async def browsing(self, work: Callable[[], Result]) -> Result:
        return await run_on(self._browsers, work)

    def close(self) -> None:
        self.catalog.stop()
        self._decoders.shutdown()
        self._browsers.shutdown()
        self.models.current.batcher.close()
        self.people.clear()

    @contextmanager
    def _forgetting_unless_held(self, person: Person) -> Iterator[None]:
        """Leave nothing of a photo that has no id, or whose id ended while the block ran."""
        try:
            yield
        finally:
            if person not in self.people.values():
                person.forget()

    @asynccontextmanager
    async def _admitted(
        self, request: Request, fields: Collection[str]
    ) -> AsyncIterator[tuple[Upload, Loaded, asyncio.Future[Any]]]:
        """Read the whole upload, and only then give the request a place in the queue.

        The future is done once the client has left.
        """
        self._require_room()
        async with self.uploads.reading(request, fields) as upload:
            self._require_room()
            self.in_flight += 1
            # Listen from now on: uvicorn stops reading after a large body until it is asked again.
            left = asyncio.ensure_future(request.receive())
            try:
                with self.models.using() as loaded:
                    yield upload, loaded, left
            finally:
                left.cancel()
                self.in_flight -= 1

    def _require_room(self) -> None:
        if self.in_flight >= self.limits.queue:
            raise Refusal(503, "busy", "the queue is full; try again")

    @contextmanager
    def _counted(self) -> Iterator[None]:
        start, status = time.perf_counter(), 500
        try:
            yield
            status = 200
            self.metrics.request_seconds.observe(time.perf_counter() - start)
        except Refusal as error:
            status = error.status_code
            raise
        finally:
            self.metrics.requests.labels(status).inc()


def mode_for(model: TryOn, named: Any) -> Mode:
    return model.pipeline.checked_mode(named or model.settings.mode)


def _require_client(left: asyncio.Future[Any]) -> None:
    if left.done():
        raise Refusal(_CLIENT_LEFT, "client_left", "the client left")


async def _unless_left(left: asyncio.Future[Any], running: Future[TimedResult]) -> TimedResult:
    """Wait for the answer, but drop the request if its client leaves before it starts."""
    answer = asyncio.wrap_future(running)
    await asyncio.wait([answer, left], return_when=asyncio.FIRST_COMPLETED)
    if not answer.done() and running.cancel():
        raise Refusal(_CLIENT_LEFT, "client_left", "the client left")
    try:
        return await answer
    except (InputError, AccuracyError) as error:
        raise Refusal.of(error) from None


async def run_on(pool: ThreadPoolExecutor, work: Callable[[], Result]) -> Result:
    """Run `work` in a pool, and raise a Refusal for any photo that it refuses."""

    def attempt() -> list[Result] | list[Refusal]:
        try:
            return [work()]
        except (InputError, AccuracyError) as error:
            return [Refusal.of(error)]

    outcome: list[Any] = await asyncio.wrap_future(pool.submit(attempt))
    if isinstance(outcome[0], Refusal):
        raise outcome.pop()  # held by no frame, or it and the photo would live on in a cycle
    result: Result = outcome[0]
    return result
