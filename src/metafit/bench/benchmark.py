"""One bundle's latency, throughput and memory."""

import platform
from dataclasses import dataclass

from metafit import __version__
from metafit.bench.timing import Latency, Timer, interleaved, wall_clock
from metafit.bench.workload import Reuse, Workload
from metafit.machine import peak_memory_bytes, processor_name
from metafit.runtime.tryon import TryOn


@dataclass(frozen=True)
class Benchmark:
    setting: dict[str, str]
    psnr_db: float
    end_to_end: Latency
    """From 8-bit pixels in host memory to 8-bit pixels in host memory."""
    device_only: Latency
    stages: dict[str, Latency]
    peak_host_bytes: int | None
    peak_device_bytes: int | None


def benchmark(
    model: TryOn, batch: int = 1, reuse: Reuse = "none", runs: int | None = None
) -> Benchmark:
    work = Workload.of(model, batch, reuse)
    score = work.check()
    whole = {
        "end to end": wall_clock(work),
        "device only": model.backend.timer(work.items, ["picture"]),
    }
    latencies = interleaved(whole | _stage_timers(work), batch, runs)
    return Benchmark(
        setting(model, batch) | {"reuse": reuse},
        score,
        latencies.pop("end to end"),
        latencies.pop("device only"),
        latencies,
        peak_memory_bytes(),
        model.backend.peak_device_bytes(),
    )


def setting(model: TryOn, batch: int) -> dict[str, str]:
    """What a figure depends on: the bundle, the hardware and the versions."""
    manifest = model.bundle.manifest
    return {
        "architecture": manifest.architecture,
        "size": "x".join(map(str, manifest.size)),
        "precision": manifest.precision,
        "batch": str(batch),
        "processor": processor_name(),
        **model.backend.describe(),
        "metafit": __version__,
        "python": platform.python_version(),
    }


def _stage_timers(work: Workload) -> dict[str, Timer]:
    backend, known, timers = work.model.backend, dict(work.items[0]), {}
    for stage in work.model.bundle.manifest.plan(known, ["picture"]):
        inputs = {spec.name: known[spec.name] for spec in stage.inputs}
        outputs = [spec.name for spec in stage.outputs]
        timers[stage.name] = backend.timer([inputs] * work.batch, outputs)
        known |= backend.run([inputs], outputs, on_device=True)[0]
    return timers
