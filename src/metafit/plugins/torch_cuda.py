"""The kernels on PyTorch's CUDA tensors and current stream. Autograd is in torch_ops."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from metafit.errors import InputError
from metafit.extras import needs_extra
from metafit.plugins.convolution import CHUNK, Layer, Operands
from metafit.plugins.tensors import DeviceTensor, Operation, Sampling, Step, result_shape

if TYPE_CHECKING:
    from metafit.plugins.launch import Launcher


def warp(
    features: Tensor, flow: Tensor, *, zero_padding: bool = False, align_corners: bool = True
) -> Tensor:
    """Sample `features` as bilinear `grid_sample` does, at an FP32 flow of shape N × 2 × H × W.

    It takes CUDA tensors, and has no gradient.
    """
    sampling = Sampling.of(zero_padding=zero_padding, align_corners=align_corners)
    return run(Operation.WARP, features, flow, sampling, memory_format(features))


def compose_flow(flow: Tensor, offset: Tensor, *, align_corners: bool = True) -> Tensor:
    """Sample the FP32 `flow` at `offset` pixels from each pixel, on a GPU and with no gradient.

    That is `warp(flow, grid)`, where `grid` is (pixel + offset) / ((size − 1) / 2) − 1.
    """
    sampling = Sampling.of(align_corners=align_corners)
    return run(Operation.COMPOSE_FLOW, flow, offset, sampling, memory_format(flow))


def memory_format(tensor: Tensor) -> torch.memory_format:
    """Return the format that a result inherits from `tensor`."""
    channels_last = tensor.dim() == 4 and tensor.stride(1) == 1 and not tensor.is_contiguous()
    return torch.channels_last if channels_last else torch.contiguous_format


def run(
    operation: Operation, first: Tensor, second: Tensor, option: float, layout: torch.memory_format
) -> Tensor:
    """Launch one kernel into a new tensor. Inputs with unusual strides are copied first."""
    if torch.is_grad_enabled() and (first.requires_grad or second.requires_grad):
        raise InputError(f"The {operation} kernel has no gradient: call it under torch.no_grad().")
    shape = result_shape(operation, first.shape, second.shape)
    result = torch.empty(shape, dtype=first.dtype, device=first.device, memory_format=layout)
    if result.numel():
        launch(operation, regular(first), regular(second), result, option)
    return result


def regular(tensor: Tensor) -> Tensor:
    """Return the tensor if it is planar or channels-last, and else a planar copy."""
    return tensor.contiguous() if _pitch(tensor) is None else tensor


def launch(
    operation: Operation,
    first: Tensor,
    second: Tensor,
    result: Tensor,
    option: float,
    *step: Tensor,
) -> None:
    """Launch one kernel into `result`, zeroing any gap between its channels-last pixels.

    `step` holds the two tensors of a `Step`, for the operation that takes one.
    """
    devices = {tensor.device for tensor in (first, second, result, *step)}
    if len(devices) > 1 or not result.is_cuda:
        names = " and ".join(sorted(map(str, devices)))
        raise InputError(f"The {operation} kernel takes tensors on one GPU, but got {names}.")
    stream = torch.cuda.current_stream(result.device).cuda_stream
    described = Step(*map(describe, step)) if step else None
    _launcher(result.device).launch(
        operation, describe(first), describe(second), describe(result), stream, option, described
    )


def _launcher(device: torch.device) -> "Launcher":
    with needs_extra("kernels"):
        from metafit.plugins.driver import open_device
        from metafit.plugins.launch import launcher
    return launcher(open_device(device.index))


def convolve(
    layer: Layer,
    source: Tensor,
    parameters: Tensor,
    residual: Tensor | None = None,
    *,
    normalises: bool = False,
) -> list[Tensor]:
    """Compute a layer's one or two results, in FP16. `parameters` is from `convolution.pack`."""
    shape = layer.result_shape(tuple(source.shape))
    results = [empty_in_chunks(shape, source) for _ in range(1 + normalises)]
    given = _in_chunks(source), None if residual is None else _in_chunks(residual.expand(shape))
    launch_layer(layer, parameters, *given, results[0], results[1] if normalises else None)
    return results


def launch_layer(layer: Layer, parameters: Tensor, *tensors: Tensor | None) -> None:
    """Launch the convolution on the tensors of `Operands`."""
    stream = torch.cuda.current_stream(parameters.device).cuda_stream
    _launcher(parameters.device).convolve(
        layer, parameters.data_ptr(), operands_of(tensors), stream
    )


def operands_of(tensors: Sequence[Tensor | None]) -> Operands:
    return Operands._make(None if x is None else describe_in_chunks(x) for x in tensors)


def empty_in_chunks(shape: Sequence[int], like: Tensor) -> Tensor:
    """Make a channels-last tensor whose pixels are padded to whole chunks."""
    batch, channels, height, width = shape
    stored = like.new_empty(batch, height, width, channels + -channels % CHUNK)
    return stored.permute(0, 3, 1, 2)[:, :channels]


def _in_chunks(tensor: Tensor) -> Tensor:
    if describe_in_chunks(tensor).is_vectorised:
        return tensor
    channels = tensor.shape[1]
    stored = tensor.new_zeros(len(tensor), *tensor.shape[2:], channels + -channels % CHUNK)
    return stored.permute(0, 3, 1, 2)[:, :channels].copy_(tensor)


def describe_in_chunks(tensor: Tensor) -> DeviceTensor:
    """Describe a tensor as channels-last if it can be read so, even if it is planar as well."""
    pitch = _channels_last_pitch(tensor) or 0
    return DeviceTensor(tensor.data_ptr(), tuple(tensor.shape), "float16", pitch)


def describe(tensor: Tensor) -> DeviceTensor:
    pitch = _pitch(tensor)
    if pitch is None:
        raise InputError(f"Strides {tensor.stride()} are neither planar nor channels-last.")
    dtype = str(tensor.dtype).removeprefix("torch.")
    return DeviceTensor(tensor.data_ptr(), tuple(tensor.shape), dtype, pitch)


def _pitch(tensor: Tensor) -> int | None:
    """Return 0 if planar, the step between pixels if channels-last, and None if neither."""
    if tensor.is_contiguous():
        return 0
    return _channels_last_pitch(tensor)


def _channels_last_pitch(tensor: Tensor) -> int | None:
    _, channels, height, width = tensor.shape
    pitch = tensor.stride(3)
    if width == 1 and pitch != channels + -channels % CHUNK:  # Its stride then means nothing.
        pitch = channels
    strides = (height * width * pitch, 1, width * pitch, pitch)
    axes = zip(tensor.shape, tensor.stride(), strides, strict=True)
    regular = all(size == 1 or stride == wanted for size, stride, wanted in axes)
    return pitch if regular and pitch >= channels else None
