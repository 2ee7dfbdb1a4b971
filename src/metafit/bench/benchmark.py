"""One bundle's latency, throughput and memory, on its probe."""

import platform
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from metafit import __version__
from metafit.bench.timing import Latency, Timer, interleaved
from metafit.bundle.measures import measure_of
from metafit.errors import AccuracyError, InputError
from metafit.machine import peak_memory_bytes, processor_name, wall_clock
from metafit.runtime.backend import Tensors
from metafit.runtime.photos import Prepared
from metafit.runtime.probe import read_probe
from metafit.runtime.session import Session


@dataclass(frozen=True)
class Workload:
    """The call that gets timed: the probe, as a batch, with some encodings in hand."""

    session: Session
    batch: int
    photos: list[Prepared]

    @classmethod
    def of(cls, session: Session, batch: int, reuse: str) -> Self:
        """`reuse` is "none", one photo's role, or "both"."""
        if batch > session.network.max_batch:
            raise InputError(
                f"--batch {batch} is over this bundle's limit of {session.network.max_batch}; "
                f"build it with --max-batch {batch}"
            )
        photos = session.photos(read_probe(session.bundle)[0])
        reused = [p for p in photos if reuse in (p.role, "both") and session.has_encoder(p.role)]
        if reuse != "none" and not reused:
            raise InputError(f"--reuse {reuse}: {session.network.architecture} has no such encoder")
        return cls(session, batch, [session.encode([p])[0] if p in reused else p for p in photos])

    @property
    def items(self) -> list[Tensors]:
        return [{name: x for p in self.photos for name, x in p.tensors.items()}] * self.batch

    def __call__(self) -> list[Any]:
        name = self.session.signature.delivered
        return [made[name] for made in self.session.run([self.photos] * self.batch, [name])]

    def check(self) -> float:
        """The worst score in the batch, before rounding; an error if the results are wrong."""
        output, floor = self.session.signature.result, self.session.network.probe_floor
        measure, expected = measure_of(output), read_probe(self.session.bundle)[1][output.name]
        results = [
            item[output.name] for item in self.session.backend.run(self.items, [output.name])
        ]
        if (score := min(measure.score(result, expected) for result in results)) < floor:
            raise AccuracyError(
                f"the batch is {measure.show(score)} from PyTorch, under {measure.show(floor)}"
            )
        for pixels, result in zip(self(), results, strict=True) if output.pixels else ():
            is_labels = output.kind == "labels"
            levels = result.argmax(0)[None] if is_labels else np.clip((result + 1) * 127.5, 0, 255)
            if np.abs(np.moveaxis(pixels, -1, 0) - levels).max() > (not is_labels):
                raise AccuracyError(f"the 8-bit {output.pixels} is not the network's result")
        return score


@dataclass(frozen=True)
class Benchmark:
    setting: dict[str, str]
    score: float
    end_to_end: Latency
    """From 8-bit pixels in host memory to 8-bit pixels in host memory."""
    device_only: Latency
    stages: dict[str, Latency]
    peak_host_bytes: int | None
    peak_device_bytes: int | None


def benchmark(
    session: Session, batch: int = 1, reuse: str = "none", runs: int | None = None
) -> Benchmark:
    work = Workload.of(session, batch, reuse)
    score = work.check()
    whole = {
        "end to end": wall_clock(work),
        "device only": session.backend.timer(work.items, [session.signature.delivered]),
    }
    latencies = interleaved(whole | _stage_timers(work), batch, runs)
    return Benchmark(
        setting(session, batch) | {"reuse": reuse},
        score,
        latencies.pop("end to end"),
        latencies.pop("device only"),
        latencies,
        peak_memory_bytes(),
        session.backend.peak_device_bytes(),
    )


def setting(session: Session, batch: int) -> dict[str, str]:
    """What a figure depends on: the bundle, the hardware and the versions."""
    return {
        "architecture": session.network.architecture,
        "size": "x".join(map(str, session.signature.size)),
        "precision": session.network.precision,
        "batch": str(batch),
        "processor": processor_name(),
        **session.backend.describe(),
        "metafit": __version__,
        "python": platform.python_version(),
    }


def _stage_timers(work: Workload) -> dict[str, Timer]:
    backend, known, timers = work.session.backend, dict(work.items[0]), {}
    for stage in work.session.network.plan(known, [work.session.signature.delivered]):
        inputs = {spec.name: known[spec.name] for spec in stage.inputs}
        outputs = [spec.name for spec in stage.outputs]
        timers[stage.name] = backend.timer([inputs] * work.batch, outputs)
        known |= backend.run([inputs], outputs, on_device=True)[0]
    return timers
