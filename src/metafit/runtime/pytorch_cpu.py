"""PyTorch on the CPU. It runs the same graphs and ops as `pytorch-cuda`, without our kernels."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from metafit.bundle import Bundle
from metafit.bundle.measures import Arrays
from metafit.graphs.walker import load_stage
from metafit.machine import usable_cores
from metafit.runtime.cores import StageRunner
from metafit.runtime.host import HostBackend


def open_backend(bundle: Bundle, threads: int | None) -> HostBackend:
    """Load the bundle's stages. PyTorch has one thread count, which `threads` lowers or raises."""
    torch.set_num_threads(threads or min(torch.get_num_threads(), usable_cores()))
    return _PytorchBackend(
        bundle.network,
        {stage.name: _runner(bundle.folder / stage.file) for stage in bundle.network.stages},
        {"torch": str(torch.__version__), "threads": str(torch.get_num_threads())},
    )


class _PytorchBackend(HostBackend):
    def forked(self) -> None:
        """Use one thread, since OpenMP would wait for those that the fork left behind."""
        torch.set_num_threads(1)


def _runner(file: Path) -> StageRunner:
    stage = load_stage(ir.load(file).graph, torch.device("cpu"))

    def run(inputs: Arrays) -> Arrays:
        results = stage({name: torch.from_numpy(np.array(x)) for name, x in inputs.items()})
        return {name: result.contiguous().numpy() for name, result in results.items()}

    return run
