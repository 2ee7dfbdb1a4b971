"""A request's way from upload to result."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from fastapi import HTTPException, Request
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from metafit.errors import AccuracyError, InputError
from metafit.machine import usable_cores
from metafit.pipelines.cache import DEFAULT_CACHE_BYTES, EncodingCache
from metafit.pipelines.tryon import TryOn
from metafit.runtime.photos import Photo
from metafit.serve.batcher import Answer, Batcher
from metafit.serve.catalog import Catalog
from metafit.serve.pictures import choose_format
from metafit.serve.uploads import Upload, read_upload

Result = TypeVar("Result")

_CLIENT_LEFT = 499

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30)


@dataclass(frozen=True)
class Limits:
    queue: int = 32
    upload_bytes: int = 64_000_000
    cache_bytes: int = DEFAULT_CACHE_BYTES


@dataclass(frozen=True)
class Rendering:
    answer: Answer
    person: Photo
    garment: Photo
    image_format: str


class Service:
    def __init__(self, model: TryOn, catalog: Path | None, limits: Limits) -> None:
        cache = EncodingCache(model, limits.cache_bytes)
        self.catalog = Catalog(model, catalog)
        model.warm_up()
        self.metrics = Metrics(cache)
        self._model, self._limits, self._in_flight = model, limits, 0
        self.metrics.in_flight.set_function(lambda: self._in_flight)
        # Few threads, because each may hold a large photo decoded.
        self._decoders = ThreadPoolExecutor(min(8, max(2, usable_cores())), "metafit-decoder")
        self._batcher = Batcher(model, cache, self.metrics.record_batch)

    async def dress(self, request: Request, *, traced: bool = False) -> Rendering:
        with self._admitted():
            upload = await read_upload(request, self._limits.upload_bytes)
            named = upload.format or request.query_params.get("format")
            image_format = choose_format(named, request.headers.get("accept", ""))
            person, garment = await self.decoding(partial(self._prepare, upload))
            del upload  # up to tens of megabytes, not to be held through the queue
            if await request.is_disconnected():
                raise HTTPException(_CLIENT_LEFT, "the client left")
            answer = self._batcher.submit(person, garment, traced=traced)
            try:
                return Rendering(await asyncio.wrap_future(answer), person, garment, image_format)
            except AccuracyError as error:
                raise HTTPException(500, str(error)) from error

    async def decoding(self, work: Callable[[], Result]) -> Result:
        """Run `work` off the event loop; a photo that it refuses becomes a 422."""

        # A message, not the exception: its traceback would keep the photo alive in a cycle.
        def attempt() -> tuple[Result] | str:
            try:
                return (work(),)
            except InputError as error:
                return str(error)

        outcome = await asyncio.wrap_future(self._decoders.submit(attempt))
        if isinstance(outcome, str):
            raise HTTPException(422, outcome)
        return outcome[0]

    def listed(self, garment_id: str) -> str:
        if garment_id not in self.catalog:
            raise HTTPException(404, f"the catalogue has no garment {garment_id[:80]!r}")
        return garment_id

    def close(self) -> None:
        self._decoders.shutdown()
        self._batcher.close()

    def _prepare(self, upload: Upload) -> tuple[Photo, Photo]:
        if isinstance(upload.garment, str):
            garment = self.catalog.photo(self.listed(upload.garment))
        else:
            garment = self._model.prepare_garment(upload.garment, upload.mask)
        return self._model.prepare_person(upload.person), garment

    @contextmanager
    def _admitted(self) -> Iterator[None]:
        """Counts a request from before its body is read, which bounds memory as well as waiting."""
        start, status = time.perf_counter(), 500
        self._in_flight += 1
        try:
            if self._in_flight > self._limits.queue:
                raise HTTPException(503, "the queue is full; try again", {"Retry-After": "1"})
            yield
            status = 200
            self.metrics.request_seconds.observe(time.perf_counter() - start)
        except HTTPException as error:
            status = error.status_code
            raise
        finally:
            self._in_flight -= 1
            self.metrics.requests.labels(status).inc()


class Metrics(Collector):
    def __init__(self, cache: EncodingCache) -> None:
        self._cache = cache
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("metafit_requests", "Try-ons asked", ["status"], registry=registry)
        self.in_flight = Gauge("metafit_in_flight", "Accepted and unanswered", registry=registry)
        self.request_seconds = Histogram(
            "metafit_request_seconds", "First byte to picture", buckets=_SECONDS, registry=registry
        )
        self._batch_seconds = Histogram(
            "metafit_batch_seconds", "A batch in the network", buckets=_SECONDS, registry=registry
        )
        self._batch_size = Histogram(
            "metafit_batch_size", "Pairs a batch", buckets=(1, 2, 4, 8, 16, 32), registry=registry
        )
        registry.register(self)
        ProcessCollector(registry=registry)

    def record_batch(self, size: int, seconds: float) -> None:
        self._batch_size.observe(size)
        self._batch_seconds.observe(seconds)

    def collect(self) -> list[Metric]:
        return [
            CounterMetricFamily("metafit_cache_hits", "Encodings reused", self._cache.hits),
            CounterMetricFamily("metafit_cache_misses", "Encodings computed", self._cache.misses),
            GaugeMetricFamily("metafit_cache_bytes", "Encodings held", self._cache.bytes),
        ]
