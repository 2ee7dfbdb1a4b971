"""`metafit-bench --photos`: the time of each step from photos' files to a result."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from PIL import Image

from metafit.bench.benchmark import Workload, setting
from metafit.bench.timing import Latency, interleaved
from metafit.errors import InputError
from metafit.machine import peak_memory_bytes, wall_clock
from metafit.pipelines.model import Model
from metafit.pipelines.table import dresses

NETWORK = "the network, a new pair"


@dataclass(frozen=True)
class StepBenchmark:
    setting: dict[str, str]
    steps: dict[str, Latency]
    peak_host_bytes: int | None


def benchmark_steps(model: Model, files: Sequence[Path], runs: int | None) -> StepBenchmark:
    roles, pipeline = list(model.session.signature.photos), model.pipeline
    if len(files) != len(roles):
        raise InputError(f"for this bundle, --photos takes {' '.join(roles).upper()}")
    photos = list(map(model.prepare, roles, files))
    [finish] = model.start([photos])

    def prepare_anew(role: str, file: Path) -> None:
        model.forget(model.prepare(role, file))

    steps: dict[str, Callable[[], object]] = {NETWORK: Workload.of(model.session, 1, "none")}
    for role, file in zip(roles, files, strict=True):
        steps[f"reading and framing the {role}"] = partial(prepare_anew, role, file)
    if pipeline.feeds(photos) is not photos:
        steps["combining the photos"] = partial(pipeline.feeds, photos)
    steps["finishing the result"] = finish
    facts: dict[str, str] = {"fit": model.settings.fit}
    if dresses(model.bundle):
        picture = Image.fromarray(finish())
        steps["encoding a JPEG"] = lambda: picture.save(io.BytesIO(), "JPEG", quality=95)
        facts["result"] = f"{picture.height}x{picture.width}"
    latencies = interleaved({name: wall_clock(step) for name, step in steps.items()}, 1, runs)
    return StepBenchmark(setting(model.session, 1) | facts, latencies, peak_memory_bytes())
