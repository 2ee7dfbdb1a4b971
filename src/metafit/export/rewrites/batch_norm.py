"""Folding batch normalisation."""

import numpy as np
import onnx_ir as ir

from metafit.export.graph import (
    Editor,
    attribute,
    constant,
    nodes_of,
    only_feeds,
    operands,
    replace,
    tidy,
)
from metafit.export.rewrites.convolution import Convolution


def fold_batch_norm(model: ir.Model) -> None:
    """Merge each normalisation into the convolution before it, or reduce it to scale and shift.

    The second form matters in FP16, which cannot hold a large or a tiny variance. Folding into
    the convolution after it would be wrong, since that pads with zeros after normalising.
    """
    editor = Editor(model.graph)
    for node in nodes_of(model.graph, "BatchNormalization"):
        source, *parameters = operands(node)
        gain, offset, mean, variance = (np.asarray(constant(p), np.float64) for p in parameters)
        scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        shift = offset - mean * scale

        conv = Convolution.of(source.producer())
        if conv is not None and only_feeds(source, node):
            weight = conv.weight * scale.reshape(-1, 1, 1, 1)
            folded = conv.again(editor, conv.source, weight, conv.bias * scale + shift)
        else:
            # Variance and epsilon add up to exactly 1, in FP16 too.
            epsilon = 2.0**-10
            reduced = [scale, shift, np.zeros_like(scale), np.full_like(scale, 1 - epsilon)]
            folded = editor.add(
                "BatchNormalization", source, *np.array(reduced, np.float32), epsilon=epsilon
            )
        replace(node.outputs[0], folded)
    tidy(model)
