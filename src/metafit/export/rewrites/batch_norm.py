"""Folding batch normalisation."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from metafit.graphs.nodes import (
    Editor,
    attribute,
    constant,
    made_by,
    nodes_of,
    only_feeds,
    operands,
)


def fold_batch_norm(model: ir.Model) -> int:
    """Merge each normalisation into the convolution before it, or reduce it to scale and shift.

    The second form matters in FP16, which cannot hold a large or a tiny variance. Folding into
    the convolution after it would be wrong, since that pads with zeros after normalising.
    """
    editor = Editor(model.graph)
    weights: dict[object, ir.Value] = {}
    for node in nodes_of(model.graph, "BatchNormalization"):
        source, (scale, shift) = operands(node)[0], scale_and_shift(node)
        conv = made_by(source, "Conv") or made_by(source, "ConvTranspose")
        if (
            conv
            and only_feeds(source, node)
            and all(constant(x) is not None for x in conv.inputs[1:])
        ):
            # A layer that runs at several scales keeps its one copy of the weights. With the bias
            # shared too, OpenVINO would add it in a pass of its own.
            weight, bias = _scaled(conv, scale, shift)
            if (layer := (conv.inputs[1], scale.tobytes())) not in weights:
                weights[layer] = editor.initializer(weight)
            folded = editor.add(
                conv.op_type, conv.inputs[0], weights[layer], bias, **conv.attributes
            )
        else:
            # Variance and epsilon add up to exactly 1, in FP16 too.
            epsilon = 2.0**-10
            reduced = [scale, shift, np.zeros_like(scale), np.full_like(scale, 1 - epsilon)]
            folded = editor.add(
                "BatchNormalization", source, *np.array(reduced, np.float32), epsilon=epsilon
            )
        editor.replace(node.outputs[0], folded)
    return editor.finish(model)


def _scaled(conv: ir.Node, scale: NDArray[Any], shift: NDArray[Any]) -> list[NDArray[Any]]:
    """The weight and bias of a convolution of any kind, with its outputs scaled and shifted."""
    _, weights, *biases = operands(conv)
    weight, group = np.asarray(constant(weights)), attribute(conv, "group", 1)
    if conv.op_type == "Conv":
        by_output = weight.reshape(len(weight), -1) * scale[:, np.newaxis]
    else:  # Its weight is inputs × one group's outputs.
        by_output = weight.reshape(group, len(weight) // group, weight.shape[1], -1)
        by_output = by_output * scale.reshape(group, 1, -1, 1)
    bias = (np.asarray(constant(biases[0])) if biases else 0) * scale + shift
    return [by_output.reshape(weight.shape).astype(np.float32), bias.astype(np.float32)]


def scale_and_shift(norm: ir.Node) -> tuple[NDArray[Any], NDArray[Any]]:
    gain, offset, mean, variance = (np.asarray(constant(p), np.float64) for p in operands(norm)[1:])
    scale = gain / np.sqrt(variance + attribute(norm, "epsilon", 1e-5))
    return scale, offset - mean * scale
