"""One bundle's latency, throughput and memory, on its probe."""

import platform
from dataclasses import dataclass, replace
from random import randbytes
from typing import Any, Self

from metafit import __version__
from metafit.bench.timing import Latency, Timer, interleaved
from metafit.errors import InputError
from metafit.machine import peak_memory_bytes, processor_name, wall_clock
from metafit.runtime.backend import Tensors
from metafit.runtime.encodings import Feed
from metafit.runtime.probe import check_probe, check_results, read_probe
from metafit.runtime.session import Session


@dataclass(frozen=True)
class Workload:
    """The call that gets timed: the probe, as a batch, with some encodings in hand."""

    session: Session
    feeds: list[list[Feed]]

    @classmethod
    def of(cls, session: Session, batch: int, reuse: str) -> Self:
        """`reuse` is "none", one photo's role, or "both"."""
        if batch > session.network.max_batch:
            raise InputError(
                f"--batch {batch} is over this bundle's limit of {session.network.max_batch}; "
                f"build it with --max-batch {batch}"
            )
        pixels, signature = read_probe(session.bundle)[0], session.signature
        encoded = {
            cut.photo for cut in signature.cuts if cut.photo and reuse in (cut.photo, "both")
        }
        if reuse != "none" and not encoded:
            raise InputError(f"--reuse {reuse}: {session.network.architecture} has no such encoder")
        item = [
            Feed({x.pixels: pixels[x.pixels] for x in inputs})
            for inputs in signature.photos.values()
        ]
        item = [
            session.encode([feed])[0] if role in encoded else feed
            for role, feed in zip(signature.photos, item, strict=True)
        ]
        return cls(session, [item] * batch)

    @property
    def items(self) -> list[Tensors]:
        return [
            {name: x for feed in item for name, x in (feed.encoding or feed).tensors.items()}
            for item in self.feeds
        ]

    def __call__(self) -> list[Any]:
        name, session = self.session.signature.delivered, self.session
        new = [[replace(feed, salt=randbytes(8)) for feed in item] for item in self.feeds]
        return [session.require_finite(made)[name] for made in session.run(new, [name])]

    def check(self) -> float:
        """Raise AccuracyError unless the timed call's results are right; return their score."""
        session, signature = self.session, self.session.signature
        check_probe(session.bundle, session.backend, len(self.feeds))
        made = session.backend.run(self.items, signature.results)
        timed = ({**m, signature.delivered: x} for m, x in zip(made, self(), strict=True))
        return check_results(session.bundle, timed)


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
    """List what a figure depends on: the bundle, the hardware and the versions."""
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
        timers[stage.name] = backend.timer([inputs] * len(work.feeds), outputs)
        known |= backend.run([inputs], outputs, on_device=True)[0]
    return timers
