"""The network in PyTorch, as a user would run it without a bundle."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from metafit.errors import BackendError
from metafit.models.network import Correlate, Network
from metafit.models.sampling import Sampler
from metafit.plugins import torch_cuda


class Peer(NamedTuple):
    run: Callable[[], object]
    """Runs one batch, from host memory to host memory; this is what is timed."""
    result: Callable[[], NDArray[Any]]


def eager(
    network: Network, correlate: Correlate, inputs: Sequence[torch.Tensor], device: str
) -> Peer:
    network = _placed(network, correlate, device, torch.float32)

    @torch.inference_mode()
    def run() -> NDArray[Any]:
        return _result(network, [tensor.to(device) for tensor in inputs]).cpu().numpy()

    return Peer(run, run)


def half_cuda_graph(
    network: Network, correlate: Correlate, inputs: Sequence[torch.Tensor], device: str
) -> Peer:
    run = partial(captured(network, correlate, inputs, device), pinned(inputs))
    return Peer(run, run)


def captured(
    network: Network, correlate: Correlate, example: Sequence[torch.Tensor], device: str
) -> Callable[[Sequence[torch.Tensor]], NDArray[Any]]:
    """FP16 and channels-last, with tuned convolutions, as one graph for inputs like `example`."""
    network = _placed(network, correlate, device, torch.float16)
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    resident = [
        tensor.to(device, torch.float16, copy=True, memory_format=torch.channels_last)
        for tensor in example
    ]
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
    def replay(inputs: Sequence[torch.Tensor], _weights: Network = network) -> NDArray[Any]:
        with torch.cuda.device(device):
            for target, source in zip(resident, inputs, strict=True):
                target.copy_(source, non_blocking=True)
            graph.replay()
            return result.cpu().numpy()

    return replay


def pinned(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """As `captured` holds them on the GPU, so that each is one plain copy."""
    return [t.to(torch.float16, memory_format=torch.channels_last).pin_memory() for t in inputs]


def with_kernels(network: Network) -> Network:
    """The same weights, warping and composing flows with our kernels, and so on a GPU only."""
    network = copy.copy(network)
    network.sampler = _KernelSampler(network.corners)
    return network


class _KernelSampler(Sampler):
    def sample(
        self, source: torch.Tensor, flow: torch.Tensor, padding: str = "border"
    ) -> torch.Tensor:
        zeros, aligned = padding == "zeros", self.corners == "aligned"
        return torch_cuda.warp(source, flow, zero_padding=zeros, align_corners=aligned)

    def compose(self, flow: torch.Tensor, offset: torch.Tensor) -> torch.Tensor:
        return torch_cuda.compose_flow(flow, offset, align_corners=self.corners == "aligned")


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
