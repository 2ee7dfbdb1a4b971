"""Keeping feature maps channels-last from one node that needs them so to the next."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from metafit.export.rewrites.batch_norm import scale_and_shift
from metafit.graphs.nodes import (
    TO_FIRST,
    TO_LAST,
    Editor,
    attribute,
    constant,
    made_by,
    operands,
    shape,
)


def cancel_transposes(model: ir.Model) -> int:
    """Let each transposition sink through pointwise nodes, until it meets its inverse.

    OpenVINO copies the map at every one, even where its own layout leaves nothing to reorder.
    """
    editor = Editor(model.graph)
    transposed: dict[ir.Value, ir.Value] = {}

    def channels_last(value: ir.Value) -> ir.Value:
        if value not in transposed:
            source = _before(TO_FIRST, value)
            transposed[value] = source or _to_last(editor, value)
        return transposed[value]

    for node in list(model.graph):
        result = node.outputs[0]
        if source := _before(TO_LAST, result):
            # A copy, for a graph's inputs and outputs must keep their names.
            editor.replace(result, editor.add("Identity", channels_last(source)))
        elif any(_before(TO_FIRST, value) for value in _maps_read_pointwise(node)):
            moved = _repeat(editor, node, list(map(channels_last, _maps_read_pointwise(node))))
            editor.replace(result, editor.add("Transpose", moved, perm=TO_FIRST))
    return editor.finish(model)


def _to_last(editor: Editor, value: ir.Value) -> ir.Value:
    """Transpose in 3-D, which OpenVINO does for free after a convolution; in 4-D it copies."""
    _, channels, height, width = shape(value)
    planes = editor.add("Reshape", value, np.array([0, channels, -1]))
    pixels = editor.add("Transpose", planes, perm=[0, 2, 1])
    return editor.add("Reshape", pixels, np.array([0, height, width, channels]))


def _before(order: list[int], value: ir.Value) -> ir.Value | None:
    """What `value` is the transposition of, if it is one in that order."""
    node = made_by(value, "Transpose")
    return operands(node)[0] if node and attribute(node, "perm", None) == order else None


def _maps_read_pointwise(node: ir.Node) -> list[ir.Value]:
    """All of the node's maps if each pixel of its result depends on one pixel alone."""
    if node.op_type == "BatchNormalization" or _pads(node) is not None:
        return operands(node)[:1]
    pointwise = node.op_type in ("Relu", "LeakyRelu", "Add") or (
        node.op_type == "Concat" and attribute(node, "axis", None) == 1
    )
    maps = operands(node)
    return maps if pointwise and all(x.shape and x.shape.rank() == 4 for x in maps) else []


def _pads(node: ir.Node) -> NDArray[Any] | None:
    """A Pad's margins before and after each of a map's four axes, if it has no other operand."""
    pads = constant(node.inputs[1]) if node.op_type == "Pad" and len(operands(node)) == 2 else None
    return pads.reshape(2, 4) if pads is not None and pads.size == 8 else None


def _repeat(editor: Editor, node: ir.Node, maps: list[ir.Value]) -> ir.Value:
    """Add the same node again, on channels-last maps."""
    if node.op_type == "BatchNormalization":
        scale, shift = np.array(scale_and_shift(node), np.float32)
        return editor.add("Add", editor.add("Mul", *maps, scale), shift)
    if (pads := _pads(node)) is not None:
        return editor.add("Pad", *maps, pads[:, TO_LAST].ravel(), **node.attributes)
    if node.op_type == "Concat":
        return editor.add("Concat", *maps, axis=3)
    return editor.add(node.op_type, *maps, **node.attributes)
