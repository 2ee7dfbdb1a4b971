"""The network in PyTorch, as a user would run it without a bundle."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from metafit.errors import BackendError
from metafit.models.network import Correlate, Network
from metafit.plugins.torch_ops import plain_correlation


class Peer(NamedTuple):
    run: Callable[[], object]
    """Runs one batch, from host memory to host memory; this is what is timed."""
    result: Callable[[], NDArray[Any]]


def eager(network: Network, inputs: Sequence[torch.Tensor], device: str) -> Peer:
    """Run the module in FP32 with standard ops; not in TF32, which is cuDNN's default."""
    network = _placed(network, plain_correlation, device, torch.float32)

    @torch.inference_mode()
    def run() -> NDArray[Any]:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return _result(network, [tensor.to(device) for tensor in inputs]).cpu().numpy()

    return Peer(run, run)


def half_cuda_graph(
    network: Network, correlate: Correlate, inputs: Sequence[torch.Tensor], device: str
) -> Peer:
    """Run the module in FP16 and channels-last, with tuned convolutions, as one CUDA graph."""
    network = _placed(network, correlate, device, torch.float16)
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    pinned = [x.to(torch.float16, memory_format=torch.channels_last).pin_memory() for x in inputs]
    resident = [tensor.to(device) for tensor in pinned]
    graph = torch.cuda.CUDAGraph()
    with (
        torch.cuda.device(device),
        torch.no_grad(),
        torch.backends.cudnn.flags(enabled=True, benchmark=True),
    ):
        for _ in range(3):  # tuning and compiling cannot happen inside a capture
            network(*resident)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            result = _result(network, resident)

    # The graph holds the weights' addresses only, so the default argument keeps them alive.
    def run(_weights: Network = network) -> NDArray[Any]:
        with torch.cuda.device(device):
            for target, source in zip(resident, pinned, strict=True):
                target.copy_(source, non_blocking=True)
            graph.replay()
            return result.cpu().numpy()

    return Peer(run, run)


def _result(network: Network, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    height, width = inputs[0].shape[2:]
    result: torch.Tensor = network(*inputs)[network.signature((height, width)).result.name]
    return result


def _placed(network: Network, correlate: Correlate, device: str, dtype: torch.dtype) -> Network:
    if device != "cpu" and not torch.cuda.is_available():
        raise BackendError("this PyTorch has no CUDA")
    network = copy.deepcopy(network).to(device, dtype)
    network.correlate = correlate
    return network
