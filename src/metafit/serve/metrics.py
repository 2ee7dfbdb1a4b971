"""What `/metrics` tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from metafit.runtime.encodings import Encodings

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30)


class Metrics(Collector):
    encodings: Encodings
    """Those of the model in service."""

    def __init__(self) -> None:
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
        self.reloads = Counter("metafit_reloads", "By SIGHUP", ["outcome"], registry=registry)
        self.garments = Gauge("metafit_garments", "In the catalogue", ["state"], registry=registry)
        self.people_bytes = Gauge("metafit_people_bytes", "Photos held by id", registry=registry)
        self.mirrors = Gauge("metafit_mirrors", "Live mirrors open", registry=registry)
        self.mirrors_ended = Counter(
            "metafit_mirrors_ended", "Mirrors closed or turned away", ["code"], registry=registry
        )
        self.frames = Counter(
            "metafit_mirror_frames", "Frames received", ["outcome"], registry=registry
        )
        self.frame_seconds = Histogram(
            "metafit_mirror_frame_seconds", "Arrival to answer", buckets=_SECONDS, registry=registry
        )
        registry.register(self)
        ProcessCollector(registry=registry)

    def record_batch(self, size: int, seconds: float) -> None:
        self._batch_size.observe(size)
        self._batch_seconds.observe(seconds)

    def collect(self) -> list[Metric]:
        return [
            CounterMetricFamily("metafit_cache_hits", "Encodings reused", self.encodings.hits),
            CounterMetricFamily(
                "metafit_cache_misses", "Encodings computed", self.encodings.misses
            ),
            GaugeMetricFamily("metafit_cache_bytes", "Encodings held", self.encodings.bytes),
        ]
