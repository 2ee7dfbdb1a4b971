"""Convolving the parts of a concatenation apart."""

import math

import numpy as np
import onnx_ir as ir

from metafit.export.rewrites.convolution import Convolution
from metafit.graphs.nodes import (
    Editor,
    attribute,
    constant,
    made_by,
    nodes_of,
    only_feeds,
    operands,
    photo_sources,
    shape,
)

_CHANNEL_STEP = 8


def split_by_photo(model: ir.Model) -> int:
    """conv(concat(x, p)) → conv(x) + conv(p), where `p` depends on one photo and `x` on both.

    The cut into stages then puts conv(p) into that photo's encoder, where it is reused. A part
    narrower than the result stays, since storing it would cost more than computing it.
    """
    editor, sources = Editor(model.graph), photo_sources(model.graph)
    for conv in map(Convolution.of, nodes_of(model.graph, "Conv")):
        concat = made_by(conv.source, "Concat") if conv else None
        if conv is None or concat is None or attribute(concat, "axis", None) not in (1, -3):
            continue
        parts = operands(concat)
        widths = [shape(part)[1] for part in parts]
        movable = [
            index
            for index, part in enumerate(parts)
            if len(sources[part]) == 1 and widths[index] >= len(conv.weight)
        ]
        if len(sources[conv.source]) < 2 or not movable:
            continue
        weights = np.split(conv.weight, np.cumsum(widths)[:-1], axis=1)
        reused = conv.again(editor, parts.pop(movable[0]), weights.pop(movable[0]), None)
        rest = parts[0] if len(parts) == 1 else editor.add("Concat", *parts, axis=1)
        fresh = conv.again(editor, rest, np.concatenate(weights, axis=1), conv.bias)
        editor.replace(conv.result, editor.add("Add", fresh, reused))
    return editor.finish(model)


def split_concatenations(model: ir.Model) -> int:
    """conv(concat(a, b)) → conv(a) + conv(b), where both parts end residual blocks.

    TensorRT-RTX writes most results straight into a concatenation, but copies that of a
    convolution with a residual. The sum fuses into the second convolution, so two launches replace
    three. The partial sum is written and read once, as the copies were, and must be no larger.
    """
    editor = Editor(model.graph)
    for node in nodes_of(model.graph, "Conv", "ConvTranspose"):
        (source, weights, *bias), [result] = operands(node), node.outputs
        concat, weight = made_by(source, "Concat"), constant(weights)
        if concat is None or weight is None or attribute(node, "group", 1) != 1:
            continue
        parts = operands(concat)
        if (
            attribute(concat, "axis", None) in (1, 1 - weight.ndim)
            and only_feeds(source, node)
            and len(parts) == 2
            and all(map(_ends_residual_block, parts))
            and _stored_size(result) <= _stored_size(source)
        ):
            input_axis = 1 if node.op_type == "Conv" else 0
            first, second = np.split(weight, [shape(parts[0])[1]], input_axis)
            terms = (
                editor.add(node.op_type, parts[0], first, *bias, **node.attributes),
                editor.add(node.op_type, parts[1], second, **node.attributes),
            )
            editor.replace(result, editor.add("Add", *terms))
    return editor.finish(model)


def _stored_size(feature_map: ir.Value) -> int:
    """Count a map's values as an engine stores them, with its channels padded."""
    _, channels, *size = shape(feature_map)
    return -(-channels // _CHANNEL_STEP) * _CHANNEL_STEP * math.prod(size)


def _ends_residual_block(value: ir.Value) -> bool:
    relu = made_by(value, "Relu")
    add = made_by(operands(relu)[0] if relu else value, "Add")
    return add is not None and any(made_by(term, "Conv") for term in operands(add))
