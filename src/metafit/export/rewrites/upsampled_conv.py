"""Convolving on the small map instead of its upsampling."""

import numpy as np
import onnx_ir as ir

from metafit.export.graph import Editor, attribute, constant, nodes_of, operands, replace, tidy
from metafit.export.rewrites.convolution import Convolution, doubled_from

# Along one axis a small pixel reaches four outputs; row i sums the taps through which it meets i.
_TAPS = np.array([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]], np.float32)
_GEOMETRY = {"kernel_shape": [4, 4], "strides": [2, 2], "pads": [1, 1, 1, 1]}
_VECTOR_WIDTH = 16


def fuse_upsampling(model: ir.Model) -> None:
    """Nearest 2× upsampling, then a 3×3 convolution → four 2×2 convolutions, 4/9 of the work.

    The four are written as one 4×4 transposed convolution of stride 2, which is the same
    arithmetic and interleaves its results without a copy.
    """
    editor = Editor(model.graph)
    for conv in map(Convolution.of, nodes_of(model.graph, "Conv")):
        if conv is None or not conv.keeps_size(3) or (small := doubled_from(conv.source)) is None:
            continue
        weight = _TAPS @ conv.weight.swapaxes(0, 1) @ _TAPS.T
        replace(conv.result, editor.add("ConvTranspose", small, weight, conv.bias, **_GEOMETRY))
    tidy(model)


def widen_narrow_upsampling(model: ir.Model) -> None:
    """Such a transposed convolution with few outputs → a convolution, then DepthToSpace.

    A CPU computes a vector of channels at once, so the four phases cost no more than one.
    """
    editor = Editor(model.graph)
    for node in nodes_of(model.graph, "ConvTranspose"):
        small, *parameters = operands(node)
        geometry = {name: attribute(node, name, None) for name in node.attributes}
        if geometry != _GEOMETRY or len(parameters) != 2:
            continue
        weight, bias = map(constant, parameters)
        if weight is None or bias is None or 4 * len(bias) > _VECTOR_WIDTH:
            continue
        padded = np.pad(weight.swapaxes(0, 1), [(0, 0), (0, 0), (1, 1), (1, 1)])
        phases = [padded[..., 4 + y :: -2, 4 + x :: -2] for y in (0, 1) for x in (0, 1)]
        wide = editor.add("Conv", small, np.concatenate(phases), np.tile(bias, 4), pads=[1] * 4)
        replace(node.outputs[0], editor.add("DepthToSpace", wide, blocksize=2, mode="DCR"))
    tidy(model)
