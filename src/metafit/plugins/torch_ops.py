"""Correlation as a PyTorch op with autograd: our kernels on a GPU, standard ops elsewhere."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from metafit.errors import InputError
from metafit.plugins import torch_cuda
from metafit.plugins.tensors import DISPLACEMENTS, RADIUS, SPAN, Operation
from metafit.plugins.torch_cuda import memory_format

__all__ = ["RADIUS", "SPAN", "correlation", "plain_correlation", "plain_gradient"]


def plain_correlation(a: Tensor, b: Tensor) -> Tensor:
    """Compute `correlation` with standard PyTorch ops."""
    padded = functional.pad(b, [RADIUS] * 4)
    return torch.stack([(a * shifted).mean(1) for shifted in _shifts(padded)], 1)


def plain_gradient(upstream: Tensor, other: Tensor, of_b: bool) -> Tensor:
    """Compute the gradient of `a` (`other` is `b`), or of `b` (`other` is `a`), in plain ops."""
    weights = (upstream / other.shape[1]).chunk(DISPLACEMENTS, 1)
    padded = functional.pad(other, [RADIUS] * 4)
    if of_b:
        for weight, target in zip(weights, _shifts(padded.zero_()), strict=True):
            target.addcmul_(weight, other)
        return padded[:, :, RADIUS:-RADIUS, RADIUS:-RADIUS]
    gradient = torch.zeros_like(other)
    for weight, shifted in zip(weights, _shifts(padded), strict=True):
        gradient.addcmul_(weight, shifted)
    return gradient


def _shifts(padded: Tensor) -> Iterator[Tensor]:
    height, width = padded.shape[2] - 2 * RADIUS, padded.shape[3] - 2 * RADIUS
    for dy in range(SPAN):
        for dx in range(SPAN):
            yield padded[:, :, dy : dy + height, dx : dx + width]


def correlation(a: Tensor, b: Tensor) -> Tensor:
    """Correlate two feature maps over 7 × 7 displacements, giving an N × 49 × H × W cost volume.

    out[n, 7·(dy+3) + (dx+3), y, x] = mean over c of a[n, c, y, x] · b[n, c, y+dy, x+dx].

    Types promote as in `a * b`, also under autocast, and sums are at least FP32. The result is
    channels-last if `a` is. `torch.onnx.export` writes it as one node, which ONNX Runtime runs and
    TensorRT takes as our plugin.
    """
    costs: Tensor = torch.ops.metafit.correlation(a, b)
    return costs


def _run_or_export(a: Tensor, b: Tensor) -> Tensor:
    # The exporter's flag is the whole process's, and another thread may want real values.
    is_real = {type(a), type(b)} <= {Tensor, nn.Parameter} and not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    if not is_real and torch.onnx.is_in_onnx_export():
        from metafit.plugins.torch_onnx import exported_correlation

        return exported_correlation(a, b)
    costs: Tensor = _cost_volume(a, b)
    return costs


# A composite op stays whole in an exported program, and both ONNX exporters look inside it.
_library = torch.library.Library("metafit", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("correlation(Tensor a, Tensor b) -> Tensor", tags=torch.Tag.pt2_compliant_tag)  # type: ignore[no-untyped-call]
torch.library.impl("metafit::correlation", "CompositeImplicitAutograd", _run_or_export)
torch.library.impl("metafit::correlation", "Tracer", _run_or_export)


@torch.library.custom_op("metafit::cost_volume", mutates_args=())
def _cost_volume(a: Tensor, b: Tensor) -> Tensor:
    _check(a, b)
    operands = _operands(a, b)
    if _has_kernel(operands[0]):
        result = torch_cuda.run(Operation.CORRELATION, *operands, 1.0, memory_format(a))
    else:
        result = plain_correlation(*operands)
    return result.to(torch.result_type(a, b)).contiguous(memory_format=memory_format(a))


@torch.library.custom_op("metafit::correlation_gradient", mutates_args=())
def _gradient(upstream: Tensor, other: Tensor, of_b: bool) -> Tensor:
    operands, layout = _operands(upstream, other), memory_format(other)
    if _has_kernel(operands[0]):
        result = torch_cuda.run(Operation.GRADIENT, *operands, of_b, layout)
    else:
        result = plain_gradient(*operands, of_b).clone(memory_format=layout)
    return result.to(torch.result_type(upstream, other))


def _check(a: Tensor, b: Tensor) -> None:
    if a.dim() != 4 or a.shape != b.shape or 0 in a.shape[1:]:
        raise InputError(
            "correlation takes two tensors of one shape N × C × H × W, "
            f"but got {tuple(a.shape)} and {tuple(b.shape)}."
        )
    if not (a.is_floating_point() and b.is_floating_point()):
        raise InputError(f"correlation takes floating-point tensors, not {a.dtype} and {b.dtype}.")
    if a.device != b.device:
        raise InputError(f"correlation takes tensors on one device, not {a.device} and {b.device}.")


def _has_kernel(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.dtype in (torch.float16, torch.float32)


def _operands(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Cast both to one type. Only the kernels take 16-bit values and still sum in FP32."""
    dtype = torch.result_type(first, second)
    if not (_has_kernel(first) and dtype == torch.float16):
        dtype = torch.promote_types(dtype, torch.float32)
    return first.detach().to(dtype), second.detach().to(dtype)


def _empty(like: Tensor, channels: int, dtype: torch.dtype) -> Tensor:
    shape = (like.shape[0], channels, *like.shape[2:])
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=memory_format(like))


@_cost_volume.register_fake
def _(a: Tensor, b: Tensor) -> Tensor:
    _check(a, b)
    return _empty(a, DISPLACEMENTS, torch.result_type(a, b))


@_gradient.register_fake
def _(upstream: Tensor, other: Tensor, of_b: bool) -> Tensor:
    return _empty(other, other.shape[1], torch.result_type(upstream, other))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def _correlation_backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None]:
    a, b = ctx.saved_tensors
    return (
        _gradient(upstream, b, False) if ctx.needs_input_grad[0] else None,
        _gradient(upstream, a, True) if ctx.needs_input_grad[1] else None,
    )


def _gradient_backward(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor, None]:
    """Differentiate the gradient. The op is bilinear, so the same kernels serve again."""
    upstream, other = ctx.saved_tensors
    (of_b,) = ctx.options
    of_upstream = correlation(other, outer) if of_b else correlation(outer, other)
    return of_upstream, _gradient(upstream, outer, not of_b), None


_cost_volume.register_autograd(_correlation_backward, setup_context=_save)
_gradient.register_autograd(_gradient_backward, setup_context=_save)


def offset_to_flow(offset: Tensor) -> Tensor:
    """Turn offsets in pixels into a sampling grid in [-1, 1], for aligned corners.

    Weights trained with unaligned corners used this same formula, and have learnt its error.
    """
    height, width = offset.shape[2:]
    device, dtype = offset.device, torch.promote_types(offset.dtype, torch.float32)
    rows = torch.arange(height, device=device, dtype=dtype).view(height, 1).expand(height, width)
    columns = torch.arange(width, device=device, dtype=dtype).expand(height, width)
    # Made on the device, not copied to it, so that a CUDA graph can capture this.
    pixel = torch.stack([rows.new_full((1, 1), 2 / (size - 1)) for size in (width, height)])
    return offset.to(dtype) * pixel + (torch.stack([columns, rows]) * pixel - 1)
