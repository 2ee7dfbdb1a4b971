"""PyTorch's CUDA calls, as `pytorch-cuda` makes them, over the fake driver or on meta tensors."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from metafit.graphs import fusion
from metafit.plugins import tensors, torch_cuda
from metafit.plugins.tensors import Operation, Sampling
from metafit.plugins.torch_ops import offset_to_flow, plain_correlation
from metafit.runtime.gpu import pytorch_cuda


class FakeTorch:
    """Stands in for the `torch` of that module. `state` is the stream and the pool in use."""

    version = SimpleNamespace(cuda="13.0")

    def __init__(self, monkeypatch, device, view):
        self.state, self.launches = {}, []
        self.device = lambda kind, index: torch.device(device)
        self.as_tensor = lambda buffer, device: view(**buffer.__cuda_array_interface__)
        self.cuda = SimpleNamespace(
            device=nullcontext,
            MemPool=Pool,
            ExternalStream=lambda handle, device: handle,
            stream=lambda handle: self._using("stream", handle),
            use_mem_pool=lambda pool: self._using("pool", pool),
        )
        monkeypatch.setattr(pytorch_cuda, "torch", self)
        monkeypatch.setattr(torch_cuda, "launch", self._launch)
        monkeypatch.setattr(torch_cuda, "launch_layer", self._launch_layer)
        monkeypatch.setattr(fusion, "pack", self._pack)
        self._packed = []

    def __getattr__(self, name):
        return getattr(torch, name)

    @contextmanager
    def _using(self, kind, value):
        self.state[kind] = value
        try:
            yield
        finally:
            del self.state[kind]

    def _note(self, operation):
        assert "pool" in self.state
        self.launches.append((operation, self.state["stream"]))

    def _launch(self, operation, first, second, result, option, *step):
        described = tensors.Step(*map(torch_cuda.describe, step)) if step else None
        tensors.check(operation, *map(torch_cuda.describe, (first, second, result)), described)
        self._note(operation)
        if result.is_meta:
            return
        if step:
            offset, flow = step
            corners = option & Sampling.UNALIGNED
            composed = _definition(Operation.COMPOSE_FLOW, second, offset.float(), corners)
            second = flow.copy_(functional.interpolate(composed, flow.shape[2:], mode="bilinear"))
        result.copy_(_definition(operation, first.float(), second.float(), option))

    def _pack(self, weight, terms, doubles):
        """Keep a layer's parameters as they are, and give their number in place of them."""
        self._packed.append((torch.tensor(weight).float(), torch.tensor(terms)[..., None, None]))
        return np.array([len(self._packed) - 1])

    def _launch_layer(self, layer, parameters, source, residual, result, normalised):
        operands = torch_cuda.operands_of((source, residual, result, normalised))
        assert all(tensor.is_vectorised for tensor in operands if tensor)
        self._note("layer")
        if result.is_meta:
            return
        weight, (bias, scale, shift) = self._packed[int(parameters)]
        convolve = functional.conv_transpose2d if layer.doubles else functional.conv2d
        total = convolve(source.float(), weight, None, layer.stride + layer.doubles, layer.padding)
        total += bias if residual is None else bias + residual
        result.copy_(functional.leaky_relu(total, layer.slope))
        if normalised is not None:
            normalised.copy_(functional.leaky_relu(result * scale + shift, layer.normalised_slope))


class Pool:
    pass


def _definition(operation, first, second, option):
    if operation is Operation.CORRELATION:
        return functional.leaky_relu(plain_correlation(first, second), option)
    flow = offset_to_flow(second) if operation is Operation.COMPOSE_FLOW else second
    padding = "zeros" if Sampling.ZERO_PADDING in option else "border"
    aligned = Sampling.UNALIGNED not in option
    return functional.grid_sample(first, flow.movedim(1, -1), "bilinear", padding, aligned)


def over_the_driver(fake, monkeypatch):
    """Compute each stage on the CPU, in the fake driver's memory, when its stream gets to it."""
    bind = pytorch_cuda._Stages.bind

    def view(data, shape, typestr, version):
        return torch.from_numpy(fake.view(data[0], shape, typestr))

    def deferred(*arguments):
        enqueue = bind(*arguments)
        return lambda stream: fake.enqueue(stream, lambda: enqueue(stream))

    monkeypatch.setattr(pytorch_cuda._Stages, "bind", deferred)
    return FakeTorch(monkeypatch, "cpu", view)


class NoTransfers(TorchDispatchMode):
    """Refuses what a capture could not hold, with the meta device as the GPU.

    Reading a meta tensor fails by itself. This adds copies from the host, and mixed operands.
    """

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        result = op(*arguments, **options or {})
        seen = {x.device.type for x in tree_leaves((arguments, result)) if torch.is_tensor(x)}
        assert len(seen) <= 1, f"{op} crosses between the host and the device"
        return result


class NoUploads(TorchFunctionMode):
    """Refuses tensors made of Python's numbers, which reach the meta device past the dispatcher."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if function is torch.Tensor.__getitem__:
            index = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:]
            uploads = any(isinstance(part, list | np.ndarray) for part in index)
        else:
            makers = torch.tensor, torch.as_tensor, torch.Tensor.new_tensor
            uploads = function in makers and not torch.is_tensor(arguments[-1])
        assert not (uploads and result.is_meta), f"{function.__name__} needs an upload"
        return result


def capture_on_meta(bundle, batch, monkeypatch):
    """Enqueue each stage on stream 7 under `NoTransfers`, and return the kernels' launches."""

    def view(data, shape, typestr, version):
        return torch.empty(shape, dtype=getattr(torch, np.dtype(typestr).name), device="meta")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # It knows no meta.
        stand_in = FakeTorch(patch, "meta", view)
        stages = pytorch_cuda._Stages(bundle, 0)
        for stage in bundle.network.stages:
            enqueue = stages.bind(stage, batch, dict.fromkeys(bundle.network.tensors, 0), 0)
            with NoTransfers(), NoUploads():
                enqueue(7)
        stages.close()
    return stand_in.launches
