"""Gathering each FP16 convolution and the steps after it into one launch of our kernel."""

from dataclasses import replace as changed
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from metafit.graphs.nodes import DOMAIN, Editor, attribute, constant, nodes_of, operands, tidy
from metafit.plugins.convolution import Layer, pack

LAYER = "Layer"
"""The fused node's op type, and the key of its `Layer` in the node's `meta`."""

_LARGEST_SIZE = 7


def fuse_layers(model: ir.Model) -> None:
    """Conv → residual Add → ReLU, and a norm and ReLU of that, each optional → one Layer node."""
    editor, taken = Editor(model.graph), set()
    # Backwards, so that the sum of two convolutions goes to the later one.
    for node in reversed(nodes_of(model.graph, "Conv", "ConvTranspose")):
        if (layer := _layer_of(node)) is None:
            continue
        source, weight, *bias = operands(node)
        terms = np.zeros((3, layer.filters), np.float32)
        terms[0] = constant(bias[0]) if bias else 0

        result, residual = node.outputs[0], []
        add = _only_reader(result, "Add")
        if add and add not in taken and _takes_residual(add, result):
            taken.add(add)
            result, residual = add.outputs[0], [x for x in operands(add) if x is not result]
        result, slope = _activated(result)
        results, layer = [result], changed(layer, slope=slope)
        for reader in result.consumers():
            if (affine := _scale_and_shift(reader, result, layer.filters)) is not None:
                terms[1:], (normalised, slope) = affine, _activated(reader.outputs[0])
                results, layer = [result, normalised], changed(layer, normalised_slope=slope)

        parameters = pack(np.asarray(constant(weight)), terms, doubles=layer.doubles)
        inputs = [source, editor.initializer(parameters), *residual]
        fused = ir.node(LAYER, inputs, domain=DOMAIN, num_outputs=len(results))
        fused.meta[LAYER] = layer
        model.graph.append(fused)
        for old, new in zip(results, fused.outputs, strict=True):
            new.type, new.shape = old.type, old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            old.name, new.name = new.name, old.name
    tidy(model)


def _layer_of(node: ir.Node) -> Layer | None:
    """Describe the convolution, if the kernel can compute it."""
    weight, *bias = map(constant, operands(node)[1:])
    if weight is None or any(term is None for term in bias):
        return None
    size, strides = weight.shape[2], attribute(node, "strides", [1, 1])
    pads = attribute(node, "pads", [0] * 4)
    usual = {"group": 1, "dilations": [1, 1], "auto_pad": "NOTSET", "output_padding": [0, 0]}
    if (
        weight.dtype != np.float16
        or weight.shape[2:] != (size, size)
        or any(attribute(node, name, value) != value for name, value in usual.items())
        or len(set(strides)) + len(set(pads)) > 2
        or not pads[0] < size <= _LARGEST_SIZE
    ):
        return None
    if node.op_type == "Conv":
        return Layer(len(weight), size, strides[0], pads[0])
    doubles = (size, strides[0], pads[0]) == (4, 2, 1) and "output_shape" not in node.attributes
    return Layer(weight.shape[1], 2, 1, 1, doubles=True) if doubles else None


def _only_reader(value: ir.Value, *op_types: str) -> ir.Node | None:
    readers = [use.node for use in value.uses()]
    alone = len(readers) == 1 and not value.is_graph_output()
    return readers[0] if alone and readers[0].op_type in op_types else None


def _takes_residual(add: ir.Node, result: ir.Value) -> bool:
    """Tell whether the Add's other operand is a variable that cannot broadcast `result`."""
    sides = result.shape[1:] if result.shape else [1]
    return 1 not in sides and all(constant(value) is None for value in operands(add))


def _activated(value: ir.Value) -> tuple[ir.Value, float]:
    """Return the result of the ReLU that alone reads `value` and its slope, or `value` and 1."""
    if (relu := _only_reader(value, "Relu", "LeakyRelu")) is None:
        return value, 1
    return relu.outputs[0], 0 if relu.op_type == "Relu" else attribute(relu, "alpha", 0.01)


def _scale_and_shift(node: ir.Node, source: ir.Value, channels: int) -> NDArray[Any] | None:
    """Return the node's scale and shift for each channel of `source`, if that is all it does."""
    first, *others = operands(node)
    arrays = [array.astype(np.float32) for array in map(constant, others) if array is not None]
    if first is not source or len(arrays) < len(others):
        return None
    if node.op_type == "BatchNormalization":
        gain, offset, mean, variance = arrays
        scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return np.stack([scale, offset - mean * scale])
    if node.op_type == "Add" and arrays[0].shape in ((1, channels, 1, 1), (channels, 1, 1)):
        return np.stack([np.ones(channels), arrays[0].ravel()])
    return None
