"""The network in PyTorch, as a user would run it without a bundle."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from metafit.errors import BackendError
from metafit.models.network import Correlate, TryOnNetwork


class Peer(NamedTuple):
    run: Callable[[], object]
    """Dresses one batch, from host memory to host memory; this is what is timed."""
    tryon: Callable[[], NDArray[Any]]


def eager(
    network: TryOnNetwork, correlate: Correlate, inputs: Sequence[torch.Tensor], device: str
) -> Peer:
    network = _placed(network, correlate, device, torch.float32)

    @torch.inference_mode()
    def run() -> NDArray[Any]:
        tryon: torch.Tensor = network(*(tensor.to(device) for tensor in inputs))["tryon"]
        return tryon.cpu().numpy()

    return Peer(run, run)


def half_cuda_graph(
    network: TryOnNetwork, correlate: Correlate, inputs: Sequence[torch.Tensor], device: str
) -> Peer:
    """FP16 and channels-last, with tuned convolutions, captured once and replayed."""
    network = _placed(network, correlate, device, torch.float16)
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    pinned = [tensor.half().pin_memory() for tensor in inputs]
    resident = [tensor.to(device, memory_format=torch.channels_last) for tensor in pinned]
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
            tryon: torch.Tensor = network(*resident)["tryon"]

    # The graph holds the weights' addresses only, so the default argument keeps them alive.
    def run(_weights: TryOnNetwork = network) -> NDArray[Any]:
        with torch.cuda.device(device):
            for target, source in zip(resident, pinned, strict=True):
                target.copy_(source, non_blocking=True)
            graph.replay()
            return tryon.cpu().numpy()

    return Peer(run, run)


def _placed(
    network: TryOnNetwork, correlate: Correlate, device: str, dtype: torch.dtype
) -> TryOnNetwork:
    if device != "cpu" and not torch.cuda.is_available():
        raise BackendError("this PyTorch has no CUDA")
    network = copy.deepcopy(network).to(device, dtype)
    network.correlate = correlate
    return network
