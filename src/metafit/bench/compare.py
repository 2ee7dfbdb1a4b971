"""A bundle beside what a user would otherwise run, in one interleaved run."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from metafit.bench import torch_peers
from metafit.bench.benchmark import setting
from metafit.bench.plain_export import PlainExport
from metafit.bench.timing import Latency, interleaved, wall_clock
from metafit.bench.workload import Workload
from metafit.building.reference import network_behind, network_inputs
from metafit.errors import BackendError, BuildError
from metafit.export.pipeline import CPU_BACKENDS
from metafit.manifest import BackendName
from metafit.plugins.torch_ops import correlation, plain_correlation
from metafit.quality import psnr
from metafit.runtime.probe import read_probe
from metafit.runtime.tryon import TryOn

log = logging.getLogger(__name__)

OURS = "metafit"


@dataclass(frozen=True)
class Entry:
    name: str
    psnr_db: float | None
    """Against PyTorch in FP32 on the CPU; None if the result was not finite."""
    latency: Latency


@dataclass(frozen=True)
class Comparison:
    setting: dict[str, str]
    entries: list[Entry]
    """The first is this bundle on a new pair."""
    not_run: dict[str, str]


def compare(
    model: TryOn,
    checkpoint: Sequence[Path],
    *,
    backend: BackendName | None = None,
    batch: int = 1,
    runs: int | None = None,
    device: int = 0,
    threads: int | None = None,
) -> Comparison:
    """`backend`, `device` and `threads` are those that `model` was loaded with."""
    manifest = model.bundle.manifest
    network = network_behind(model.bundle, checkpoint, "--compare")
    ours = {
        OURS: Workload.of(model, batch, "none"),
        f"{OURS}, both encodings reused": Workload.of(model, batch, "both"),
    }
    scores = {name: work.check() for name, work in ours.items()}
    timers = {name: wall_clock(work) for name, work in ours.items()}
    pixels, answers = read_probe(model.bundle)
    not_run = {}
    if threads:
        torch.set_num_threads(threads)
    with ExitStack() as resources:
        plain = PlainExport(network, manifest, [pixels] * batch, device, threads, resources)
        for name, make in _peers(plain, backend or manifest.backend).items():
            log.info("preparing %s", name)
            try:
                peer = make()
                scores[name] = min(psnr(tryon, answers["tryon"]) for tryon in peer.tryon())
            except (BackendError, BuildError, RuntimeError) as error:  # the last is PyTorch's
                not_run[name] = str(error).partition("\n")[0]
                continue
            timers[name] = wall_clock(peer.run)
        latencies = interleaved(timers, batch, runs)
    finite = {name: score for name, score in scores.items() if score > -float("inf")}
    entries = [Entry(name, finite.get(name), latencies[name]) for name in timers]
    return Comparison(setting(model, batch) | {"torch": str(torch.__version__)}, entries, not_run)


def _peers(plain: PlainExport, backend: BackendName) -> dict[str, Callable[[], torch_peers.Peer]]:
    """Those on the device where `backend` runs."""
    network, batch = plain.network, len(plain.items)
    inputs = [tensor.repeat(batch, 1, 1, 1) for tensor in network_inputs(dict(plain.items[0]))]
    if backend in CPU_BACKENDS:
        return {
            "PyTorch, eager": partial(torch_peers.eager, network, plain_correlation, inputs, "cpu"),
            "plain export, ONNX Runtime": partial(plain.on, "onnxruntime"),
            "plain export, OpenVINO": partial(plain.on, "openvino"),
        }
    gpu = f"cuda:{plain.device}"
    graphed = partial(torch_peers.half_cuda_graph, network, inputs=inputs, device=gpu)
    return {
        "PyTorch, eager": partial(torch_peers.eager, network, plain_correlation, inputs, gpu),
        "PyTorch, FP16, CUDA graph": partial(graphed, plain_correlation),
        "PyTorch, FP16, CUDA graph, our correlation": partial(graphed, correlation),
        "plain export, ONNX Runtime CUDA": partial(plain.on, "onnxruntime-cuda"),
        "plain export, TensorRT": partial(
            plain.on, "tensorrt-rtx" if backend == "tensorrt-rtx" else "tensorrt"
        ),
    }
