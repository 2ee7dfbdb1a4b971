"""ONNX's ops, and ours, in PyTorch.

Each op is a function of its operands, with its attributes as keywords and ONNX's defaults. An
attribute that is not written here is an error, so none is ignored. Shapes come from the operands,
so the ops take any batch. They never copy between host and device, so a CUDA graph can hold them.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from metafit.errors import BuildError
from metafit.graphs.nodes import UPSAMPLED_CONV, attribute, transposed_weight
from metafit.plugins.torch_ops import correlation, offset_to_flow

Ints = tuple[int, ...]

# Attributes that are supported only at the value at which they have no effect.
_NEUTRAL = {"auto_pad": "NOTSET", "keep_aspect_ratio_policy": "stretch", "antialias": 0}
_NEUTRAL |= {
    "exclude_outside": 0,
    "noop_with_empty_axes": 0,
    "select_last_index": 0,
    "stash_type": 1,
    "storage_order": 0,
    "training_mode": 0,
}
# Attributes that the operands repeat, that serve only refused modes, or that are for TensorRT.
_IGNORED = {"kernel_shape", "momentum", "cubic_coeff_a", "extrapolation_value"}
_IGNORED |= {"plugin_namespace", "plugin_version", "layout", "result_type"}
_ONLY_2D = {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool"}
_READ_BY_PYTHON = {"Clip", "Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze"}
_READ_BY_PYTHON |= {"Unsqueeze", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum"}


def stays_on_host(node: ir.Node, index: int) -> bool:
    """Tell whether Python reads this operand of the node, as it does a shape, axis or bound."""
    result = node.outputs[0]
    if node.op_type == "Concat" and not result.is_graph_output():  # It may join a shape's parts.
        return all(stays_on_host(*use) for use in result.uses())
    return index > 0 and node.op_type in _READ_BY_PYTHON


def apply(node: ir.Node, given: Sequence[Any]) -> Tensor:
    """Compute the node's result from these operands."""
    if node.op_type not in _OPS:
        raise _unknown(f"a {node.op_type} node")
    if node.op_type in _ONLY_2D and given[0].ndim != 4:
        raise _unknown(f"a {given[0].ndim - 2}-D {node.op_type} node")
    compute, keywords = _OPS[node.op_type], _keywords(node.op_type)
    settings: dict[str, Any] = {}
    for name in node.attributes:
        value = attribute(node, name, None)
        if name in keywords:
            settings[name] = tuple(value) if isinstance(value, list) else value
        elif name not in _IGNORED and _NEUTRAL.get(name) != value:
            raise _unknown(f"a {node.op_type} node with {name}={value}")
    return compute(*given, **settings)


def split(node: ir.Node, x: Tensor, sizes: Tensor | None = None) -> Sequence[Tensor]:
    """Compute a `Split` node, the only one with several results."""
    axis = attribute(node, "axis", 0)
    if sizes is None:
        return x.chunk(len(node.outputs), axis)
    return torch.split(x, sizes.tolist(), axis)


def _conv(
    transposed: bool,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Ints = (1, 1),
    pads: Ints = (0,) * 4,
    dilations: Ints = (1, 1),
    group: int = 1,
    output_padding: Ints = (0, 0),
) -> Tensor:
    if pads[:2] != pads[2:]:
        if transposed:
            raise _unknown(f"a ConvTranspose node with pads={pads}")
        x, pads = _padded(x, pads), (0, 0)
    return _convolve(
        x, weight, bias, strides, pads[:2], dilations, transposed, output_padding, group
    )


# `conv2d` calls this with the program's global settings, under which FP32 is TF32 on a GPU.
_convolve = partial(
    torch._convolution, benchmark=False, deterministic=False, cudnn_enabled=True, allow_tf32=False
)


def _upsampled_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.conv_transpose2d(
        x, torch.from_numpy(transposed_weight(weight.numpy())), bias, 2, 1
    )


def _max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    strides: Ints = (1, 1),
    pads: Ints = (0,) * 4,
    dilations: Ints = (1, 1),
    ceil_mode: int = 0,
) -> Tensor:
    padded = _padded(x, pads, value=-torch.inf)
    pooled = functional.max_pool2d(padded, kernel_shape, strides, 0, dilations, bool(ceil_mode))
    if ceil_mode:  # It adds no window that starts in the padding.
        rows, columns = (math.ceil((x.shape[2 + at] + pads[at]) / strides[at]) for at in (0, 1))
        return pooled[..., :rows, :columns]
    return pooled


def _average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    strides: Ints = (1, 1),
    pads: Ints = (0,) * 4,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    if pads[:2] != pads[2:]:
        raise _unknown(f"an AveragePool node with pads={pads}")
    return functional.avg_pool2d(
        x, kernel_shape, strides, pads[:2], bool(ceil_mode), bool(count_include_pad)
    )


def _resize(
    x: Tensor,
    _: object = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel",
) -> Tensor:
    positions = coordinate_transformation_mode.removeprefix("pytorch_")
    nearest = (mode, positions, nearest_mode) == ("nearest", "asymmetric", "floor")
    linear = mode == "linear" and positions in ("half_pixel", "align_corners")
    # A scale of 1.5 on 5 pixels gives 7, but not the positions of 7 / 5.
    key, same = ("scale_factor", [1, 1]) if sizes is None else ("size", [*x.shape[:2]])
    extent = _numbers(scales if sizes is None else sizes)
    if not (nearest or linear) or extent[:2] != same:
        raise _unknown(f"a {mode}, {coordinate_transformation_mode} Resize")
    how = {"mode": "bilinear", "align_corners": positions == "align_corners"} if linear else {}
    return torch.as_tensor(functional.interpolate(x, **{key: extent[2:]}, **how))  # type: ignore[arg-type]


def _pad(x: Tensor, pads: Tensor, value: Tensor | None = None, *, mode: str = "constant") -> Tensor:
    sides = pads.view(2, -1).flip(1).T.flatten().tolist()
    if mode == "constant":
        return functional.pad(x, sides, value=0 if value is None else float(value))
    return functional.pad(x, sides[:4], {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def _padded(x: Tensor, pads: Ints, value: float = 0) -> Tensor:
    top, left, bottom, right = pads
    return functional.pad(x, (left, right, top, bottom), value=value)


def _slice(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    for at, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
        span = slice(int(starts[at]), int(ends[at]), 1 if steps is None else int(steps[at]))
        if span.step < 0:  # PyTorch slices forwards only.
            last = x.shape[axis] - 1
            first, end, step = span.indices(x.shape[axis])
            x, span = x.flip(axis), slice(last - first, last - end, -step)
        x = x[(*[slice(None)] * (axis % x.ndim), span)]
    return x


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    picked = x.index_select(axis, indices.flatten() % x.shape[axis])
    return picked.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    items = [
        torch.arange(count, device=x.device).view(count, *[1] * (indices.ndim - 2 - axis))
        for axis, count in enumerate(x.shape[:batch_dims])
    ]
    # An index made of a NaN would be out of bounds, which on a GPU ends the process's context.
    places = (at % x.shape[axis] for axis, at in enumerate(indices.unbind(-1), batch_dims))
    return x[(*items, *places)]


def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = torch.unflatten(x, 1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, blocksize)


def _reshape(x: Tensor, target: Tensor, *, allowzero: int = 0) -> Tensor:
    return x.reshape([n if n or allowzero else x.shape[at] for at, n in enumerate(target.tolist())])


def _unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    return reduce(torch.unsqueeze, sorted((axes % (x.ndim + len(axes))).tolist()), x)


def _reduce(
    how: Callable[..., Tensor], x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1
) -> Tensor:
    return how(x, dim=[*range(x.ndim)] if axes is None else axes.tolist(), keepdim=bool(keepdims))


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | float = 0,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    return alpha * (a.T if transA else a) @ (b.T if transB else b) + beta * c


def _warp(x: Tensor, flow: Tensor, *, zero_padding: int = 0, align_corners: int = 1) -> Tensor:
    padding = "zeros" if zero_padding else "border"
    source, grid = x.to(flow.dtype), flow.permute(0, 2, 3, 1)  # A flow is FP32 even beside FP16.
    return functional.grid_sample(source, grid, "bilinear", padding, bool(align_corners)).type_as(x)


def _numbers(operand: Tensor | None) -> Any:
    return None if operand is None else operand.tolist()


_AS_NAMED = "Abs Add Erf Exp Floor Greater Less Log MatMul Mul Neg Pow Reciprocal Relu Sigmoid Sqrt"
_AS_NAMED += " Cos Round Sign Sin Sub Tanh Where"
_OPS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in _AS_NAMED.split()},
    "Div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Equal": torch.eq,
    "Or": torch.logical_or,
    "ArgMax": lambda x, *, axis=0, keepdims=1: x.argmax(axis, bool(keepdims)),
    "Max": lambda *all_: reduce(torch.maximum, all_),
    "Min": lambda *all_: reduce(torch.minimum, all_),
    "Clip": lambda x, low=None, high=None: torch.clamp(x, _numbers(low), _numbers(high)),
    "LeakyRelu": lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: torch.where(x < 0, slope * x, x),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Elu": lambda x, *, alpha=1.0: functional.elu(x, alpha),
    "Mish": functional.mish,
    "Softplus": functional.softplus,
    "Softmax": lambda x, *, axis=-1: x.softmax(axis),
    "Cast": lambda x, *, to: x.to(getattr(torch, ir.DataType(to).numpy().name)),
    "Conv": partial(_conv, False),
    "ConvTranspose": partial(_conv, True),
    UPSAMPLED_CONV: _upsampled_conv,
    "Gemm": _gemm,
    "BatchNormalization": lambda x, gain, offset, mean, variance, *, epsilon=1e-5: (
        functional.batch_norm(x, mean, variance, gain, offset, eps=epsilon)
    ),
    "InstanceNormalization": lambda x, gain, offset, *, epsilon=1e-5: functional.instance_norm(
        x, weight=gain, bias=offset, eps=epsilon
    ),
    "LayerNormalization": lambda x, gain, offset=None, *, axis=-1, epsilon=1e-5: (
        functional.layer_norm(x, x.shape[axis:], gain, offset, epsilon)
    ),
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "ReduceMean": partial(_reduce, torch.mean),
    "ReduceSum": partial(_reduce, torch.sum),
    "ReduceMax": partial(_reduce, torch.amax),
    "ReduceL2": partial(_reduce, torch.linalg.vector_norm),
    "Identity": lambda x: x,
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end], device="cpu"),
    "Reshape": _reshape,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes.tolist()),
    "Unsqueeze": _unsqueeze,
    "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Expand": lambda x, size: x.expand(np.broadcast_shapes(x.shape, size.tolist())),
    "DepthToSpace": _depth_to_space,
    "Transpose": lambda x, *, perm: x.permute(perm),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Gather": _gather,
    "GatherND": _gather_nd,
    "Slice": _slice,
    "Pad": _pad,
    "Resize": _resize,
    "GridSample": lambda x, grid, *, mode="bilinear", padding_mode="zeros", align_corners=0: (
        functional.grid_sample(x, grid, mode, padding_mode, bool(align_corners))
    ),
    "Warp": _warp,
    "ComposeFlow": lambda flow, offset, *, align_corners=1: _warp(
        flow, offset_to_flow(offset), align_corners=align_corners
    ),
    "Correlation": lambda a, b, *, negative_slope=1.0: functional.leaky_relu(
        correlation(a, b), negative_slope
    ),
}


@cache
def _keywords(op_type: str) -> list[str]:
    if inspect.isbuiltin(_OPS[op_type]):  # PyTorch's own functions have no signature.
        return []
    return inspect.getfullargspec(_OPS[op_type]).kwonlyargs


def _unknown(what: str) -> BuildError:
    return BuildError(
        f"metafit cannot run {what} in PyTorch; use --precision fp32, and not a pytorch back end"
    )
