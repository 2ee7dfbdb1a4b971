"""The model in service, and putting another in its place with no request lost."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from metafit.machine import release_free_memory
from metafit.pipelines.photo_cache import PhotoCache
from metafit.pipelines.tryon import TryOn
from metafit.serve.batcher import Batcher
from metafit.serve.metrics import Metrics

log = logging.getLogger(__name__)

_GARMENT_BYTES = 150_000_000


class Loaded:
    """A model with its own cache of garments and its batcher."""

    def __init__(self, model: TryOn, cache_bytes: int, metrics: Metrics) -> None:
        model.warm_up()
        model.encodings.max_bytes = cache_bytes
        self.model, self.garments = model, PhotoCache(model, _GARMENT_BYTES)
        self.batcher = Batcher(model, metrics.record_batch)
        network = model.bundle.network
        self.name = f"{network.architecture}/{network.precision}/{model.bundle.fingerprint[:12]}"
        self.users = 0


class Models:
    def __init__(self, model: TryOn, cache_bytes: int, metrics: Metrics) -> None:
        self._cache_bytes, self._metrics = cache_bytes, metrics
        self._changed = threading.Condition()
        self.current = Loaded(model, cache_bytes, metrics)
        metrics.encodings = model.encodings

    @contextmanager
    def using(self) -> Iterator[Loaded]:
        """Yield the current model, which stays open until the block ends."""
        with self._changed:
            loaded = self.current
            loaded.users += 1
        try:
            yield loaded
        finally:
            with self._changed:
                loaded.users -= 1
                self._changed.notify_all()

    def reload(self, load: Callable[[], TryOn]) -> None:
        """Load a new model beside the old, then switch. If loading fails, the old one stays."""
        try:
            new = Loaded(load(), self._cache_bytes, self._metrics)
        except Exception as error:
            self._metrics.reloads.labels("failed").inc()
            log.error("still serving %s, since the reload failed: %s", self.current.name, error)
            return
        with self._changed:
            old, self.current = self.current, new
            self._metrics.encodings = new.model.encodings
            self._changed.wait_for(lambda: not old.users)
        old.batcher.close()
        old.model.close()
        release_free_memory()
        self._metrics.reloads.labels("done").inc()
        log.info("now serving %s", new.name)
