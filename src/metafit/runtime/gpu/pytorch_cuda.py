"""Our kernels on a GPU, with PyTorch for the other ops, captured in the lanes' CUDA graphs."""

import threading
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from metafit.bundle import Bundle
from metafit.bundle.manifest import Stage, TensorSpec
from metafit.errors import BackendError
from metafit.graphs.fusion import LAYER, fuse_layers
from metafit.graphs.nodes import attribute
from metafit.graphs.ops import apply
from metafit.graphs.walker import Inputs, load_stage
from metafit.plugins import torch_cuda
from metafit.plugins.driver import check_driver, open_device
from metafit.plugins.tensorrt.ops import OPS
from metafit.plugins.tensors import result_shape
from metafit.runtime.backend import Backend
from metafit.runtime.gpu.backend import GpuBackend
from metafit.runtime.gpu.lane import Enqueue, Executor

# A MemPool serves one thread at a time. And destroying one while any is in use aborts the process
# (PyTorch 2.11), which the garbage collector might do at any moment; so closed pools wait here.
_pool_in_use = threading.Lock()
_closed_pools: list[object] = []


def open_backend(bundle: Bundle, device: int = 0) -> Backend:
    check_installation()
    return GpuBackend(bundle.network, open_device(device), lambda: _Stages(bundle, device))


def check_installation() -> None:
    """Raise unless this PyTorch is built for CUDA, in a version that the driver can run."""
    if not torch.version.cuda:
        raise BackendError(
            f"PyTorch {torch.__version__} is not built for CUDA; install a build that is"
        )
    check_driver("pytorch-cuda", int(torch.version.cuda.partition(".")[0]))


def load_fused(model: ir.Model, device: torch.device) -> Callable[[Inputs], dict[str, Tensor]]:
    """Load a stage, with our kernels for all that they can compute."""
    fuse_layers(model)
    return load_stage(model.graph, device, _run_node)


def _run_node(node: ir.Node, given: Sequence[Any]) -> Tensor | Sequence[Tensor]:
    if node.op_type == LAYER:
        return torch_cuda.convolve(node.meta[LAYER], *given, normalises=len(node.outputs) > 1)
    if (op := OPS.get(node.op_type)) is None:
        return apply(node, given)
    first, second, *offset = given
    option = op.option({name: attribute(node, name, usual) for name, usual in op.defaults.items()})
    batch, channels, *sides = result_shape(op.operation, first.shape, second.shape)
    shape = [batch, channels, *(side << attribute(node, "doubles", 0) for side in sides)]
    layout = torch_cuda.memory_format(first)
    if layout == torch.channels_last and first.dtype == torch.float16:
        result = torch_cuda.empty_in_chunks(shape, first)
    else:
        result = torch.empty(shape, dtype=first.dtype, device=first.device, memory_format=layout)
    flow = [second.new_empty(batch, 2, *shape[2:]) for _ in offset]
    first, second, *offset = map(torch_cuda.regular, given)
    torch_cuda.launch(op.operation, first, second, result, option, *offset, *flow)
    return result, *flow


class _Stages(Executor):
    """The stages' graphs and weights, which both lanes share.

    A CUDA graph keeps the addresses of intermediate tensors that PyTorch has long freed. They come
    from a private pool, so nothing else is given that memory, and PyTorch reuses a block only on
    the stream that first took it, so lanes and branches never share one.
    """

    def __init__(self, bundle: Bundle, device: int) -> None:
        self._device = torch.device("cuda", device)
        try:
            self._stages = {
                stage.name: load_fused(ir.load(bundle.folder / stage.file), self._device)
                for stage in bundle.network.stages
            }
        except RuntimeError as error:
            raise BackendError(f"PyTorch cannot load the weights: {error}") from error
        with torch.cuda.device(self._device):
            self._pool = torch.cuda.MemPool()

    def bind(self, stage: Stage, batch: int, addresses: Mapping[str, int], scratch: int) -> Enqueue:
        def view(spec: TensorSpec) -> Tensor:
            layout = {"shape": (batch, *spec.shape), "typestr": np.dtype(spec.dtype).str}
            interface = {"version": 2, "data": (addresses[spec.name], False), **layout}
            buffer = SimpleNamespace(__cuda_array_interface__=interface)
            return torch.as_tensor(buffer, device=self._device)

        with torch.inference_mode(False):  # Or only callers in that mode could write the outputs.
            inputs = {spec.name: view(spec) for spec in stage.inputs}
            outputs = {spec.name: view(spec) for spec in stage.outputs}

        def enqueue(stream: int) -> None:
            try:
                lane = torch.cuda.ExternalStream(stream, self._device)  # type: ignore[no-untyped-call]
                with (
                    _pool_in_use,
                    torch.cuda.device(self._device),
                    torch.cuda.stream(lane),
                    torch.cuda.use_mem_pool(self._pool),
                ):
                    for name, result in self._stages[stage.name](inputs).items():
                        outputs[name].copy_(result)
            except RuntimeError as error:
                raise BackendError(f"PyTorch cannot run {stage.file}: {error}") from error

        return enqueue

    def describe(self) -> dict[str, str]:
        return {"torch": str(torch.__version__)}

    def close(self) -> None:
        self._stages.clear()
        _closed_pools.append(vars(self).pop("_pool"))  # its only reference
        if _pool_in_use.acquire(blocking=False):
            _closed_pools.clear()
            _pool_in_use.release()
