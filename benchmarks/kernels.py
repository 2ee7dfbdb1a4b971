"""Times each kernel beside plain PyTorch, torch.compile and, where installed, localcorr.

    python -m benchmarks.kernels [--only correlation] [--no-compile] [--json FILE]

Each contender is checked against float64 first. It is then replayed from a CUDA graph, so that
Python's overhead counts for nobody, between events and on a cold L2 cache, in interleaved rounds.
"""

import argparse
import functools
import importlib.util
import json
import math
import statistics
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from metafit.files import write_atomically
from metafit.plugins import torch_cuda
from metafit.plugins.tensors import DISPLACEMENTS, SPAN, Operation, result_shape
from metafit.plugins.torch_ops import plain_correlation, plain_gradient

Job = Callable[[], Tensor]

OURS = "metafit"
ROUNDS = 50
# Of the largest error to the largest value. It admits a peer that sums in FP16.
TOLERANCE = {torch.float16: 5e-3, torch.float32: 2e-4}


@dataclass(frozen=True)
class Problem:
    operation: Operation
    shape: tuple[int, int, int, int]
    dtype: torch.dtype
    channels_last: bool
    option: float = 1.0

    def __str__(self) -> str:
        of = f" of {'b' if self.option else 'a'}" if self.operation is Operation.GRADIENT else ""
        size, bits = "×".join(map(str, self.shape)), 8 * self.dtype.itemsize
        return f"{self.operation}{of} {size} FP{bits} {'NHWC' if self.channels_last else 'NCHW'}"

    def tensors(self, device: str) -> tuple[Tensor, Tensor, Tensor]:
        """Make two inputs, and a result full of NaN, padded to 8 channels as in an engine."""
        batch, _, height, width = self.shape
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        generator = torch.Generator(device).manual_seed(0)

        def normal(channels: int) -> Tensor:
            values = torch.randn(batch, channels, height, width, generator=generator, device=device)
            return values.to(self.dtype, memory_format=layout)

        first, second = normal(self.shape[1]), normal(self.shape[1])
        if self.operation is Operation.GRADIENT:
            first = normal(DISPLACEMENTS)
        elif self.operation in (Operation.WARP, Operation.COMPOSE_WARP):
            second = grid(normal(2).float()).contiguous()
        elif self.operation is Operation.COMPOSE_FLOW:
            first = grid(first.float()).contiguous()
        channels = result_shape(self.operation, first.shape, second.shape)[1]
        stored = math.ceil(channels / 8) * 8 if self.channels_last else channels
        result = first.new_full((batch, stored, height, width), math.nan)
        return first, second, result.contiguous(memory_format=layout)[:, :channels]

    def plain(self, first: Tensor, second: Tensor) -> Tensor:
        match self.operation:
            case Operation.CORRELATION:
                return plain_correlation(first, second)
            case Operation.GRADIENT:
                return plain_gradient(first, second, bool(self.option))
            case Operation.WARP:
                return sample(first.to(second.dtype), second).to(first.dtype)
            case Operation.COMPOSE_FLOW:
                return sample(first, grid(second.to(first.dtype)))
            case Operation.COMPOSE_WARP:  # The flow serves as its own offset.
                return sample(first.to(second.dtype), sample(second, grid(second))).to(first.dtype)


def grid(offset: Tensor) -> Tensor:
    height, width = offset.shape[2:]
    x = torch.arange(width, device=offset.device) + offset[:, 0]
    y = torch.arange(height, device=offset.device)[:, None] + offset[:, 1]
    return torch.stack([x / ((width - 1) / 2) - 1, y / ((height - 1) / 2) - 1], 1)


def sample(source: Tensor, flow: Tensor) -> Tensor:
    return functional.grid_sample(source, flow.permute(0, 2, 3, 1), "bilinear", "border", True)


LARGE = (16, 256, 128, 96)
PROBLEMS = [
    Problem(Operation.CORRELATION, LARGE, torch.float16, True),
    Problem(Operation.CORRELATION, LARGE, torch.float16, False),
    Problem(Operation.CORRELATION, LARGE, torch.float32, False),
    *(
        Problem(Operation.CORRELATION, (1, 256, 128 >> level, 96 >> level), torch.float16, True)
        for level in range(5)
    ),
    *(Problem(Operation.GRADIENT, LARGE, torch.float32, False, of_b) for of_b in (0, 1)),
    Problem(Operation.WARP, LARGE, torch.float16, True, 0),
    Problem(Operation.WARP, (1, 256, 128, 96), torch.float16, True, 0),
    Problem(Operation.WARP, (1, 3, 256, 192), torch.float32, False, 0),
    Problem(Operation.COMPOSE_FLOW, (1, 2, 128, 96), torch.float16, False),
    Problem(Operation.COMPOSE_WARP, (1, 256, 128, 96), torch.float16, True, 0),
]


@dataclass
class Row:
    problem: str
    contender: str
    error: float | None = None
    microseconds: float | None = None
    gigabytes_per_second: float | None = None  # Counting each input and the result once.
    failure: str | None = None


def localcorr(mode: str, a: Tensor, b: Tensor) -> Tensor:
    """Compute N × 7 × 7 × H × W sums; turning them into means is not timed."""
    sums: Tensor = importlib.import_module("localcorr").get_localcorr_sampler(
        patch_size=SPAN, corr_mode=mode
    )(a, b)
    return sums


def measure(problem: Problem, device: str = "cuda", compiled: bool = True) -> list[Row]:
    first, second, result = problem.tensors(device)
    expected = problem.plain(first.double(), second.double())
    step = (second, torch.empty_like(second)) if problem.operation is Operation.COMPOSE_WARP else ()

    def ours() -> Tensor:
        torch_cuda.launch(problem.operation, first, second, result, problem.option, *step)
        return result

    jobs: dict[str, Job] = {OURS: ours, "PyTorch": lambda: problem.plain(first, second)}
    if compiled:
        torch.compiler.reset()  # Or else it falls back to eager after eight shapes.
        function = torch.compile(problem.plain, dynamic=False, fullgraph=True)
        jobs["torch.compile"] = lambda: function(first, second)
    if problem.operation is Operation.CORRELATION and importlib.util.find_spec("localcorr"):
        for mode in ("localcorr_triton", "localcorr_cuda"):
            jobs[mode] = functools.partial(localcorr, mode, first, second)

    rows, replays = {name: Row(str(problem), name) for name in jobs}, {}
    for name, job in jobs.items():
        try:
            answer = job().double()
            if answer.dim() == 5:
                answer = answer.flatten(1, 2) / problem.shape[1]
            error = float((answer - expected).abs().max() / expected.abs().max())
            if not error <= TOLERANCE[result.dtype]:
                raise ValueError(f"wrong result: error {error:.1e}")
            rows[name].error, replays[name] = error, captured(job)
        except Exception as failure:  # One contender's failure is a finding, not the end.
            rows[name].failure = (str(failure) or repr(failure)).strip().splitlines()[0]
    moved = first.nbytes + second.nbytes + result.nbytes
    for name, microseconds in time_interleaved(replays).items():
        rows[name].microseconds = microseconds
        rows[name].gigabytes_per_second = moved / microseconds / 1e3
    return list(rows.values())


def captured(job: Job) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        job()
    return graph.replay


def time_interleaved(replays: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Return each one's median time, in microseconds."""
    # Reading this evicts the L2 cache and, unlike writing it, leaves nothing to write back. It also
    # keeps the GPU busy while the host enqueues what is to be timed.
    ballast = torch.zeros(2**27, device="cuda")
    events: dict[str, list[Any]] = {name: [] for name in replays}
    for _ in range(ROUNDS):
        for name, replay in replays.items():
            start, end = _event(), _event()
            ballast.sum()
            start.record()
            replay()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: 1e3 * statistics.median(start.elapsed_time(end) for start, end in pairs)
        for name, pairs in events.items()
    }


def _event() -> Any:
    return torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]


def copy_bandwidth() -> float:
    """Measure a device-to-device copy in GB/s, counting the bytes read and the bytes written."""
    source, target = torch.rand(2, 2**26, device="cuda")
    microseconds = time_interleaved({"copy": lambda: target.copy_(source)})["copy"]
    return 2 * int(source.nbytes) / microseconds / 1e3


def format_row(row: Row, bandwidth: float) -> str:
    start = f"{row.problem:40} {row.contender:17}"
    if row.gigabytes_per_second is None:
        return f"{start} {row.failure}"
    speed = f"{row.gigabytes_per_second:7.0f} {row.gigabytes_per_second / bandwidth:8.0%}"
    return f"{start} {row.microseconds:9.1f} {speed} {row.error:8.1e}"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Time each kernel beside its peers on a GPU.")
    parser.add_argument("--only", choices=list(map(str, Operation)), help="just this operation")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        sys.exit("Nothing was measured: this needs an NVIDIA GPU and PyTorch built with CUDA.")

    gpu, bandwidth = torch.cuda.get_device_name(), copy_bandwidth()
    print(f"{gpu}, PyTorch {torch.__version__}, copy bandwidth {bandwidth:.0f} GB/s\n")
    print(f"{'':58} {'µs':>9} {'GB/s':>7} {'of copy':>8} {'error':>8}")
    rows: list[Row] = []
    for problem in PROBLEMS:
        if options.only in (None, problem.operation):
            measured = measure(problem, compiled=not options.no_compile)
            print(*(format_row(row, bandwidth) for row in measured), sep="\n", flush=True)
            rows += measured
    if options.json:
        report = {
            "gpu": gpu,
            "torch": torch.__version__,
            "copy_gigabytes_per_second": bandwidth,
            "rows": [asdict(row) for row in rows],
        }
        write_atomically(options.json, json.dumps(report, indent=2).encode())
    if any(row.failure for row in rows if row.contender == OURS):
        sys.exit("One of metafit's kernels failed.")


if __name__ == "__main__":
    main()
