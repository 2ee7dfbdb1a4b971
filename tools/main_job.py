"""Dress six pairs, check the pictures against FP32, and time a pair beside eager PyTorch.

With --engine a bundle dresses them. Without, PyTorch's FP16 convolutions, metafit's three kernels
and a CUDA graph do, which needs only PyTorch, NumPy and cuda-bindings.
"""

import argparse
import struct
import sys
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch

import metafit
from metafit.bench import torch_peers
from metafit.bundle.measures import psnr
from metafit.models.network import Network
from metafit.plugins.torch_ops import correlation, plain_correlation
from tools import job_inputs
from tools.job_inputs import Pixels

FLOOR_DB = 50  # What a build asks of FP16.
GPU = "cuda"
WARM_UPS = 3

Job = Callable[[], np.ndarray]
"""Dresses one pair, from host memory to host memory."""


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="written by tools.job_inputs")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the pictures' folder")
    parser.add_argument("--engine", type=Path, help="a bundle built from that checkpoint")
    parser.add_argument("--runs", type=int, default=200)
    options = parser.parse_args(arguments)
    has_cuda = torch.cuda.is_available()
    if not (options.engine or has_cuda):
        raise SystemExit(f"PyTorch {torch.__version__} cannot use a GPU here")
    network = job_inputs.read_checkpoint(options.checkpoint)
    data = job_inputs.reference_data()
    pairs = job_inputs.demo_pairs(data / "demo") if data else job_inputs.drawn_pairs()
    with ExitStack() as resources:
        if options.engine:
            model = resources.enter_context(metafit.TryOn.load(options.engine))
            ours = f"metafit, {model.bundle.manifest.backend}, {model.bundle.network.precision}"
            jobs = {name: bundle_job(model, pixels) for name, pixels in pairs.items()}
        else:
            ours = "PyTorch, FP16, CUDA graph, metafit's kernels"
            jobs = graph_jobs(network, pairs)
        print(f"{ours}: six {'demo' if data else 'drawn'} pairs")
        pictures = {name: as_picture(job()) for name, job in jobs.items()}
        passed = check(pictures, network, pairs)
        options.output.mkdir(parents=True, exist_ok=True)
        for name, picture in pictures.items():
            (options.output / f"{name}.png").write_bytes(png(picture))

        first = next(iter(pairs))
        inputs = network_inputs(pairs[first])
        device = GPU if has_cuda else "cpu"
        eager = torch_peers.eager(network, plain_correlation, inputs, device)
        timed = {f"PyTorch, eager, FP32, on {device}": eager.run, ours: jobs[first]}
        if has_cuda:
            graphed = torch_peers.half_cuda_graph(network, plain_correlation, inputs, device)
            timed["PyTorch, FP16, CUDA graph, without metafit's kernels"] = graphed.run
        print_times(timed, options.runs)
    return 0 if passed else 1


def bundle_job(model: "metafit.TryOn", pixels: Pixels) -> Job:
    pair = model.prepare_person(pixels[0]), model.prepare_garment(*pixels[1:])
    return lambda: model.batch([pair])[0]


def graph_jobs(network: Network, pairs: Mapping[str, Pixels]) -> dict[str, Job]:
    """One graph, replayed for every pair."""
    inputs = {name: torch_peers.pinned(network_inputs(pixels)) for name, pixels in pairs.items()}
    example = next(iter(inputs.values()))
    replay = torch_peers.captured(torch_peers.with_kernels(network), correlation, example, GPU)
    return {name: partial(replay, tensors) for name, tensors in inputs.items()}


def network_inputs(pixels: Pixels) -> list[torch.Tensor]:
    person, garment, mask = (
        torch.tensor(np.atleast_3d(array)).permute(2, 0, 1)[None].contiguous() for array in pixels
    )
    return [person / 127.5 - 1, garment / 127.5 - 1, mask / 255]


def as_picture(result: np.ndarray) -> np.ndarray:
    """A bundle's pixels as they are, or those of a network's 1 × 3 × H × W in [-1, 1]."""
    if result.dtype == np.uint8:
        return result
    if not np.isfinite(result).all():
        raise SystemExit("the network gave NaN or infinity")
    levels = (result[0].transpose(1, 2, 0).astype(np.float32) + 1) * 127.5
    return levels.round().clip(0, 255).astype(np.uint8)


def check(
    pictures: Mapping[str, np.ndarray], network: Network, pairs: Mapping[str, Pixels]
) -> bool:
    print(f"against PyTorch in FP32 on the CPU (floor {FLOOR_DB} dB):")
    scores = []
    for name, picture in pictures.items():
        eager = torch_peers.eager(network, plain_correlation, network_inputs(pairs[name]), "cpu")
        expected = as_picture(eager.result())
        scores.append(psnr(picture, expected, peak=255))
        apart = np.abs(picture.astype(int) - expected).max()
        verdict = "" if scores[-1] >= FLOOR_DB else ": FAILED"
        print(f"  {name}  {scores[-1]:5.1f} dB, levels at most {apart} apart{verdict}")
    return min(scores) >= FLOOR_DB


def print_times(jobs: Mapping[str, Callable[[], object]], runs: int) -> None:
    """In turns, so that the machine's moods fall on all alike. Speed is relative to the first."""
    seconds = np.empty((WARM_UPS + runs, len(jobs)))
    for row in seconds:
        for column, job in enumerate(jobs.values()):
            start = time.perf_counter()
            job()
            row[column] = time.perf_counter() - start
    medians = np.median(seconds[WARM_UPS:], axis=0)
    print(f"one new pair, from host memory to host memory (median of {runs}):")
    for name, median in zip(jobs, medians, strict=True):
        print(f"  {1000 * median:8.2f} ms  {medians[0] / median:5.1f}x  {name}")


def png(picture: np.ndarray) -> bytes:
    """Without Pillow, which the machine may lack."""
    height, width, _ = picture.shape
    rows = np.pad(picture.reshape(height, -1), ((0, 0), (1, 0)))  # A row starts with its filter.
    header = struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0)  # 8-bit RGB
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


if __name__ == "__main__":
    sys.exit(main())
