"""A bundle beside what a user would otherwise run, in one interleaved run."""

import io
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure

from metafit.backends import BACKENDS, BackendName
from metafit.bench import torch_peers
from metafit.bench.benchmark import Workload, setting
from metafit.bench.plain_export import PlainExport
from metafit.bench.timing import Latency, interleaved
from metafit.bundle.measures import measure_of
from metafit.errors import BackendError, BuildError
from metafit.machine import wall_clock
from metafit.models.checkpoint import network_behind
from metafit.plugins.torch_ops import correlation, plain_correlation
from metafit.runtime.probe import read_probe
from metafit.runtime.session import Session

log = logging.getLogger(__name__)


OURS = "metafit"


@dataclass(frozen=True)
class Entry:
    name: str
    score: float | None
    """The score against PyTorch in FP32 on the CPU; None if the result was not finite."""
    latency: Latency


@dataclass(frozen=True)
class Comparison:
    setting: dict[str, str]
    entries: list[Entry]
    """The first is this bundle on a new pair."""
    not_run: dict[str, str]


def compare(
    session: Session,
    checkpoint: Sequence[Path],
    *,
    own_class: str | None = None,
    backend: BackendName | None = None,
    batch: int = 1,
    runs: int | None = None,
    device: int = 0,
    threads: int | None = None,
) -> Comparison:
    """Score and time the bundle and its peers. Pass the options that `session` was opened with.

    `own_class` is `--network`'s MODULE:CLASS, for a checkpoint of your own network.
    """
    network, result = (
        network_behind(session.bundle, checkpoint, "--compare", own_class),
        session.signature.result,
    )
    ours = {OURS: Workload.of(session, batch, "none")}
    if any(cut.photo for cut in session.signature.cuts):
        ours[f"{OURS}, both encodings reused"] = Workload.of(session, batch, "both")
    scores = {name: work.check() for name, work in ours.items()}
    timers = {name: wall_clock(work) for name, work in ours.items()}
    pixels, answers = read_probe(session.bundle)
    not_run = {}
    if threads:
        torch.set_num_threads(threads)
    with ExitStack() as resources:
        plain = PlainExport(network, session.bundle, [pixels] * batch, device, threads, resources)
        for name, make in _peers(plain, backend or session.bundle.manifest.backend).items():
            log.info("preparing %s", name)
            try:
                peer = make()
                scores[name] = min(
                    measure_of(result).score(x, answers[result.name]) for x in peer.result()
                )
            except (BackendError, BuildError, RuntimeError) as error:  # the last is PyTorch's
                not_run[name] = str(error).partition("\n")[0]
                continue
            timers[name] = wall_clock(peer.run)
        latencies = interleaved(timers, batch, runs)
    finite = {name: score for name, score in scores.items() if score > -float("inf")}
    entries = [Entry(name, finite.get(name), latencies[name]) for name in timers]
    return Comparison(setting(session, batch) | {"torch": str(torch.__version__)}, entries, not_run)


def _peers(plain: PlainExport, backend: BackendName) -> dict[str, Callable[[], torch_peers.Peer]]:
    """List, by name, how to make each peer for the device that `backend` runs on."""
    network, batch = plain.network, len(plain.items)
    inputs = [tensor.repeat(batch, 1, 1, 1) for tensor in network.inputs(plain.items[0]).values()]
    if not BACKENDS[backend].on_gpu:
        return {
            "PyTorch, eager, FP32": partial(torch_peers.eager, network, inputs, "cpu"),
            "plain export, ONNX Runtime": partial(plain.on, "onnxruntime"),
            "plain export, OpenVINO": partial(plain.on, "openvino"),
        }
    gpu = f"cuda:{plain.device}"
    graphed = partial(torch_peers.half_cuda_graph, network, inputs=inputs, device=gpu)
    return {
        "PyTorch, eager, FP32": partial(torch_peers.eager, network, inputs, gpu),
        "PyTorch, FP16, CUDA graph": partial(graphed, plain_correlation),
        "PyTorch, FP16, CUDA graph, our correlation": partial(graphed, correlation),
        "plain export, ONNX Runtime CUDA": partial(plain.on, "onnxruntime-cuda"),
        "plain export, TensorRT": partial(
            plain.on, backend if BACKENDS[backend].builds_engines else "tensorrt"
        ),
    }


def draw_chart(comparison: Comparison, unit: str, image_format: str) -> bytes:
    entries = sorted(comparison.entries, key=lambda entry: -entry.latency.p50_ms)
    figure = Figure(figsize=(8, 1.2 + 0.4 * len(entries)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [entry.name for entry in entries],
        [entry.latency.p50_ms for entry in entries],
        color=["#1f6feb" if entry.name.startswith(OURS) else "#a8b1bb" for entry in entries],
    )
    errors = ["not finite" if e.score is None else f"{e.score:.0f}{unit}" for e in entries]
    labels = [f"{e.latency.p50_ms:.4g} ms, {db}" for e, db in zip(entries, errors, strict=True)]
    axes.bar_label(bars, labels, padding=4)
    axes.margins(x=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("median latency in ms, with the score against PyTorch in FP32")
    title = "{architecture} {size}, {precision}, batch {batch}, on {device}"
    axes.set_title(title.format_map(comparison.setting), loc="left", parse_math=False)
    content = io.BytesIO()
    figure.savefig(content, format=image_format, dpi=110, metadata={"Title": "metafit-bench chart"})
    return content.getvalue()
