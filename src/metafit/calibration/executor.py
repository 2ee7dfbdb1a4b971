"""Running a float graph in PyTorch, which shows every tensor and can differentiate."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from metafit.errors import BuildError
from metafit.export.graph import attribute, constant, operands, shape
from metafit.models.sampling import offset_to_flow
from metafit.plugins.torch_ops import correlation

Inputs = Mapping[str, Tensor]
Step = Callable[[ir.Node, Sequence[Any]], Tensor]


def apply(node: ir.Node, given: Sequence[Any]) -> Tensor:
    """The node's result for these operands."""
    call: list[Any] = [node.op_type, *given]
    match call:
        case "Conv" | "ConvTranspose" as kind, x, weight, *bias:
            convolve = functional.conv2d if kind == "Conv" else functional.conv_transpose2d
            return convolve(
                x,
                weight,
                bias[0] if bias else None,
                stride=attribute(node, "strides", 1),
                padding=attribute(node, "pads", [0, 0])[:2],
                dilation=attribute(node, "dilations", 1),
                groups=attribute(node, "group", 1),
            )
        case "Add" | "Sub" | "Mul" | "Div" | "Relu" | "Tanh" | "Sigmoid" as kind, *inputs:
            result: Tensor = getattr(torch, kind.lower())(*inputs)
            return result
        case "LeakyRelu", x:
            return functional.leaky_relu(x, attribute(node, "alpha", 0.01))
        case "BatchNormalization", x, gain, offset, mean, variance:
            epsilon = attribute(node, "epsilon", 1e-5)
            return functional.batch_norm(x, mean, variance, gain, offset, eps=epsilon)
        case "InstanceNormalization", x, gain, offset:
            epsilon = attribute(node, "epsilon", 1e-5)
            return functional.instance_norm(x, weight=gain, bias=offset, eps=epsilon)
        case "Concat", *parts:
            return torch.cat(parts, attribute(node, "axis", None))
        case "Transpose", x:
            return torch.permute(x, attribute(node, "perm", None))
        case "Slice", x, starts, ends, axes, *steps:
            index = [slice(None)] * x.ndim
            for axis, *span in zip(axes, starts, ends, *steps, strict=True):
                index[axis] = slice(*map(int, span))
            return torch.as_tensor(x[tuple(index)])
        case "Pad", x, pads, *_:
            _, _, top, left, _, _, bottom, right = pads.tolist()
            return functional.pad(
                x, (left, right, top, bottom), attribute(node, "mode", "constant")
            )
        case "Resize", x, *_:
            return _resize(node, x)
        case "GridSample", x, grid:
            return functional.grid_sample(
                x,
                grid,
                attribute(node, "mode", "bilinear"),
                attribute(node, "padding_mode", "zeros"),
                bool(attribute(node, "align_corners", 0)),
            )
        case "Warp", x, flow:
            return _warp(node, x, flow)
        case "ComposeFlow", flow, offset:
            return _warp(node, flow, offset_to_flow(offset))
        case "Correlation", a, b:
            return functional.leaky_relu(correlation(a, b), attribute(node, "negative_slope", 1.0))
    raise BuildError(f"calibration cannot run a {node.op_type} node; use fp32 or fp16")


def execute(graph: ir.Graph, inputs: Inputs, step: Step = apply) -> dict[str, Tensor]:
    """The graph's outputs, with `step` computing each node. Other tensors go once they are read."""
    known = {value: inputs[str(value.name)] for value in graph.inputs}
    last_reader = {value: node for node in graph for value in operands(node)}
    for node in graph:
        given = [known[value] if value in known else _constant(value) for value in node.inputs]
        known[node.outputs[0]] = step(node, given)
        for value in operands(node):
            if last_reader[value] is node and not value.is_graph_output():
                known.pop(value, None)
    return {str(value.name): known[value] for value in graph.outputs}


def _resize(node: ir.Node, source: Tensor) -> Tensor:
    size = shape(node.outputs[0])[2:]
    mode = attribute(node, "mode", "nearest")
    corners = attribute(node, "coordinate_transformation_mode", "half_pixel")
    resized: Tensor
    match mode, corners, attribute(node, "nearest_mode", None):
        case "nearest", "asymmetric", "floor":
            resized = functional.interpolate(source, size)
        case "linear", "half_pixel" | "pytorch_half_pixel" | "align_corners", _:
            aligned = corners == "align_corners"
            resized = functional.interpolate(source, size, mode="bilinear", align_corners=aligned)
        case _:
            raise BuildError(f"calibration cannot run a {mode}, {corners} Resize; use fp32 or fp16")
    return resized


def _warp(node: ir.Node, source: Tensor, flow: Tensor) -> Tensor:
    return functional.grid_sample(
        source,
        flow.permute(0, 2, 3, 1),
        padding_mode="zeros" if attribute(node, "zero_padding", 0) else "border",
        align_corners=bool(attribute(node, "align_corners", 1)),
    )


def _constant(value: ir.Value | None) -> Tensor | None:
    array = constant(value)
    if array is None:
        return None
    return torch.from_numpy(array if array.flags.writeable else array.copy())
