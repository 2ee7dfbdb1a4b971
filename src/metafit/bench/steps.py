"""`metafit-bench --photos`: the time from photos' files to a result's, whole and by step."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from metafit.bench.benchmark import Workload, setting
from metafit.bench.timing import Latency, Timer, interleaved
from metafit.errors import InputError
from metafit.images.decode import Pixels
from metafit.images.encode import picture_bytes
from metafit.machine import peak_memory_bytes, wall_clock
from metafit.pipelines.model import Model
from metafit.pipelines.protocol import Prepared
from metafit.pipelines.table import dresses

NETWORK = "the network, a new pair"
_FORMATS = "PNG", "JPEG", "WebP"


@dataclass(frozen=True)
class StepBenchmark:
    setting: dict[str, str]
    steps: dict[str, Latency]
    peak_host_bytes: int | None


def benchmark_steps(model: Model, files: Sequence[Path], runs: int | None) -> StepBenchmark:
    """Time each step, and the whole request for new photos and for known ones, in each format."""
    roles, pipeline = list(model.session.signature.photos), model.pipeline
    if len(files) != len(roles):
        raise InputError(f"for this bundle, --photos takes {' '.join(roles).upper()}")
    photos = list(map(model.prepare, roles, files))
    [finish], known = model.start([photos]), model.session.encode(photos)

    def anew(work: Callable[..., object], *arguments: object) -> None:
        model.encodings.clear()
        for photo in photos:
            model.forget(photo)
        work(*arguments)

    def request(given: Iterable[Prepared[Any]]) -> object:
        return model.start([list(given)])[0]()

    def new_request() -> None:
        anew(request, map(model.prepare, roles, files))

    steps: dict[str, Callable[[], object]] = {NETWORK: Workload.of(model.session, 1, "none")}
    for role, file in zip(roles, files, strict=True):
        steps[f"reading and framing the {role}"] = partial(anew, model.prepare, role, file)
    if pipeline.feeds(photos) is not photos:
        steps["combining the photos"] = partial(pipeline.feeds, photos)
    steps["finishing the result"] = finish
    timers = {name: wall_clock(step) for name, step in steps.items()}
    facts: dict[str, str] = {"fit": model.settings.fit}
    if dresses(model.bundle):
        facts["result"] = "{}x{}".format(*(picture := finish()).shape)
        timers |= _in_each_format(picture, {"new": new_request, "known": partial(request, known)})
    else:
        timers["in all: a new photo"] = wall_clock(new_request)
    latencies = interleaved(timers, 1, runs)
    return StepBenchmark(setting(model.session, 1) | facts, latencies, peak_memory_bytes())


def _in_each_format(
    picture: Pixels, requests: Mapping[str, Callable[[], object]]
) -> dict[str, Timer]:
    """Time each request once a round, and add to it that round's time for writing each format."""
    latest: dict[str, float] = {}

    def timed(name: str, work: Callable[[], object]) -> float:
        latest[name] = wall_clock(work)()
        return latest[name]

    def total(*names: str) -> float:
        return sum(latest[name] for name in names)

    timers: dict[str, Timer] = {
        f"writing it as {name}": partial(timed, name, partial(picture_bytes, picture, name))
        for name in _FORMATS
    }
    for kind, request in requests.items():
        timers[f"in all: a {kind} pair, as pixels"] = partial(timed, kind, request)
        timers |= {f"in all: a {kind} pair, as {x}": partial(total, kind, x) for x in _FORMATS}
    return timers
