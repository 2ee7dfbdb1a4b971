"""What each custom node computes, in standard ops, for runtimes without our kernels.

These are ONNX Script: each Python function is compiled to an ONNX function, never called. They
work for any size; a runtime folds their index arithmetic once it knows the shapes.
"""

from typing import TYPE_CHECKING, Any

from onnx import TensorProto
from onnxscript import opset18, script
from onnxscript.values import Opset

from metafit.plugins.tensorrt.ops import NAMESPACE

# The library's types do not describe what a script may write.
op: Any = opset18
if TYPE_CHECKING:
    Tensor = Any
else:
    from onnxscript.onnx_types import TensorType as Tensor

_METAFIT = Opset(NAMESPACE, 1)
_FLOAT, _INT32 = TensorProto.FLOAT, TensorProto.INT32


@script(_METAFIT, default_opset=op)
def Correlation(a: Tensor, b: Tensor, negative_slope: float, result_type: int) -> Tensor:
    """One matrix product for each 8×8 tile of `a` and the 14×14 window of `b` around it.

    That is four times the multiplications of 49 shifted products, at many times their speed.
    """
    channels = op.Shape(a, start=1, end=2)
    height = op.Squeeze(op.Shape(a, start=2, end=3))
    width = op.Squeeze(op.Shape(a, start=3, end=4))
    as_rows = op.Concat([0], [-1], channels, axis=0)
    a_rows = op.Reshape(op.Transpose(op.Cast(a, to=_FLOAT), perm=[0, 2, 3, 1]), as_rows)
    b_rows = op.Reshape(op.Transpose(op.Cast(b, to=_FLOAT), perm=[0, 2, 3, 1]), as_rows)

    # Pixel numbers, tile row × tile column × y × x. Those outside the map are clamped, which
    # saves padding a copy; their products are never picked, or are zeroed below.
    tops = op.Reshape(op.Range(0, height, 8), [-1, 1, 1, 1])
    lefts = op.Reshape(op.Range(0, width, 8), [1, -1, 1, 1])
    tile = op.Range(0, 8, 1)
    window = op.Range(-3, 11, 1)
    tile_y = op.Min(tops + op.Unsqueeze(tile, [1]), height - 1)
    tile_x = op.Min(lefts + tile, width - 1)
    window_y = op.Max(op.Min(tops + op.Unsqueeze(window, [1]), height - 1), 0)
    window_x = op.Max(op.Min(lefts + window, width - 1), 0)
    tiles = op.Gather(a_rows, op.Reshape(tile_y * width + tile_x, [-1, 64]), axis=1)
    windows = op.Gather(b_rows, op.Reshape(window_y * width + window_x, [-1, 196]), axis=1)
    products = op.MatMul(windows, op.Transpose(tiles, perm=[0, 1, 3, 2]))

    # Where each result stands among the products, y × x × dy × dx.
    y = op.Reshape(op.Range(0, height, 1), [-1, 1, 1, 1])
    x = op.Reshape(op.Range(0, width, 1), [1, -1, 1, 1])
    dx = op.Range(0, 7, 1)
    dy = op.Unsqueeze(dx, [1])
    y_in_tile = op.Mod(y, 8)
    x_in_tile = op.Mod(x, 8)
    tile_number = y / 8 * ((width + 7) / 8) + x / 8
    in_window = (y_in_tile + dy) * 14 + x_in_tile + dx
    place = (tile_number * 196 + in_window) * 64 + y_in_tile * 8 + x_in_tile
    inside = op.And(
        op.And(y + dy >= 3, y + dy < height + 3), op.And(x + dx >= 3, x + dx < width + 3)
    )
    share = op.Cast(inside, to=_FLOAT) / op.Cast(channels, to=_FLOAT)
    sums = op.Gather(op.Flatten(products), op.Reshape(place, [0, 0, 49]), axis=1)
    cost = op.LeakyRelu(sums * op.Reshape(share, [0, 0, 49]), alpha=negative_slope)
    return op.Cast(op.Transpose(cost, perm=[0, 3, 1, 2]), to=result_type)


@script(_METAFIT, default_opset=op)
def Warp(
    features: Tensor, flow: Tensor, zero_padding: int, align_corners: int, result_type: int
) -> Tensor:
    """Bilinear sampling as four gathers of whole pixels, which suits wide channels-last maps."""
    channels = op.Shape(features, start=1, end=2)
    height = op.Shape(features, start=2, end=3)
    width = op.Shape(features, start=3, end=4)
    pixels = op.Transpose(op.Cast(features, to=_FLOAT), perm=[0, 2, 3, 1])
    rows = op.Reshape(pixels, op.Concat([-1], channels, axis=0))

    last = op.Reshape(op.Cast(op.Concat(width, height, axis=0) - 1, to=_FLOAT), [2, 1, 1])
    # Unaligned, -1 and 1 lie half a pixel beyond the centres of the outer pixels.
    beyond = 0.5 - 0.5 * op.Cast(op.Constant(value_int=align_corners), to=_FLOAT)
    position = (flow + 1.0) * (last * 0.5 + beyond) - beyond
    before = op.Floor(position)
    after = before + 1.0
    clamped_before = op.Min(op.Max(before, 0.0), last)
    clamped_after = op.Min(op.Max(after, 0.0), last)
    # A neighbour outside the map reads the border, and with zero padding counts for nothing.
    zeros = op.Cast(op.Constant(value_int=zero_padding), to=_FLOAT)
    fraction = position - before
    weight_before = (1.0 - fraction) * (1.0 - zeros * op.Min(op.Abs(before - clamped_before), 1.0))
    weight_after = fraction * (1.0 - zeros * op.Min(op.Abs(after - clamped_after), 1.0))

    left, top = op.Split(op.Cast(clamped_before, to=_INT32), axis=1, num_outputs=2)
    right, bottom = op.Split(op.Cast(clamped_after, to=_INT32), axis=1, num_outputs=2)
    w_left, w_top = op.Split(weight_before, axis=1, num_outputs=2)
    w_right, w_bottom = op.Split(weight_after, axis=1, num_outputs=2)
    batch = op.Range(0, op.Squeeze(op.Shape(features, end=1)), 1)
    first_row = op.Cast(op.Reshape(batch * height * width, [-1, 1, 1, 1]), to=_INT32)
    upper = first_row + top * op.Cast(width, to=_INT32)
    lower = first_row + bottom * op.Cast(width, to=_INT32)
    sampled = (
        op.Gather(rows, upper + left) * op.Unsqueeze(w_top * w_left, [4])
        + op.Gather(rows, upper + right) * op.Unsqueeze(w_top * w_right, [4])
        + op.Gather(rows, lower + left) * op.Unsqueeze(w_bottom * w_left, [4])
        + op.Gather(rows, lower + right) * op.Unsqueeze(w_bottom * w_right, [4])
    )
    return op.Cast(op.Transpose(op.Squeeze(sampled, [1]), perm=[0, 3, 1, 2]), to=result_type)


@script(_METAFIT, default_opset=op)
def ComposeFlow(flow: Tensor, offset: Tensor, align_corners: int) -> Tensor:
    height = op.Shape(flow, start=2, end=3)
    width = op.Shape(flow, start=3, end=4)
    size = op.Concat(height, width, [1], axis=0)
    x = op.Expand(op.Reshape(op.Range(0, op.Squeeze(width), 1), [1, -1, 1]), size)
    y = op.Expand(op.Reshape(op.Range(0, op.Squeeze(height), 1), [-1, 1, 1]), size)
    pixel = 2.0 / op.Cast(op.Concat(width, height, axis=0) - 1, to=_FLOAT)
    identity = op.Cast(op.Concat(x, y, axis=2), to=_FLOAT) * pixel - 1.0
    grid = op.Transpose(op.Cast(offset, to=_FLOAT), perm=[0, 2, 3, 1]) * pixel + identity
    return op.GridSample(
        flow, grid, mode="bilinear", padding_mode="border", align_corners=align_corners
    )


@script(_METAFIT, default_opset=op)
def ComposeFlowWarp(
    features: Tensor,
    flow: Tensor,
    offset: Tensor,
    zero_padding: int,
    align_corners: int,
    doubles: int,
    result_type: int,
) -> tuple[Tensor, Tensor]:
    composed = ComposeFlow(flow, offset, align_corners=align_corners)
    scale = op.Cast(op.Unsqueeze(op.Constant(value_int=doubles), [0]), to=_FLOAT) + 1.0
    stepped = op.Resize(composed, None, op.Concat([1.0, 1.0], scale, scale, axis=0), mode="linear")
    warped = Warp(
        features,
        stepped,
        zero_padding=zero_padding,
        align_corners=align_corners,
        result_type=result_type,
    )
    return warped, stepped
