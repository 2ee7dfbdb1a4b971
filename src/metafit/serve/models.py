"""The model in service, and putting another in its place with no request lost."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from metafit.machine import release_free_memory
from metafit.pipelines.cache import EncodingCache, PhotoCache
from metafit.pipelines.tryon import TryOn
from metafit.serve.batcher import Batcher
from metafit.serve.metrics import Metrics

log = logging.getLogger(__name__)


class Loaded:
    """A model with all that is valid for it alone."""

    def __init__(self, model: TryOn, cache_bytes: int, metrics: Metrics) -> None:
        model.warm_up()
        self.model, self.cache, self.garments = (
            model,
            EncodingCache(model, cache_bytes),
            PhotoCache(model),
        )
        self.batcher = Batcher(model, self.cache, metrics.record_batch)
        network = model.bundle.network
        self.name = f"{network.architecture}/{network.precision}/{model.bundle.fingerprint[:12]}"
        self.users = 0


class Models:
    def __init__(self, model: TryOn, cache_bytes: int, metrics: Metrics) -> None:
        self._cache_bytes, self._metrics = cache_bytes, metrics
        self._changed = threading.Condition()
        self.current = Loaded(model, cache_bytes, metrics)
        metrics.cache = self.current.cache

    @contextmanager
    def using(self) -> Iterator[Loaded]:
        """The current one, which stays open until the block ends."""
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
        """Both are in memory for a while. If `load` fails, as by its probe, nothing changes."""
        try:
            new = Loaded(load(), self._cache_bytes, self._metrics)
        except Exception as error:
            self._metrics.reloads.labels("failed").inc()
            log.error("still serving %s, since the reload failed: %s", self.current.name, error)
            return
        with self._changed:
            old, self.current, self._metrics.cache = self.current, new, new.cache
            self._changed.wait_for(lambda: not old.users)
        old.batcher.close()
        old.model.close()
        release_free_memory()
        self._metrics.reloads.labels("done").inc()
        log.info("now serving %s", new.name)
