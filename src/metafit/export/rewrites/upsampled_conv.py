"""Convolving on the small map instead of its upsampling."""

import numpy as np
import onnx_ir as ir

from metafit.export.graph import Editor, attribute, constant, nodes_of, operands, replace, tidy
from metafit.export.rewrites.convolution import Convolution, doubled_from

# Along one axis a small pixel reaches four outputs; row i sums the taps through which it meets i.
_TAPS = np.array([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]], np.float32)
# The taps through which an even and an odd output meet the three small pixels around them.
_PHASES = np.array(
    [[[1, 0, 0], [0, 1, 1], [0, 0, 0]], [[0, 0, 0], [1, 1, 0], [0, 0, 1]]], np.float32
)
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


def before_fusing(node: ir.Node) -> Convolution | None:
    """The 3×3 convolution that `fuse_upsampling` made `node` from, with the small map as source."""
    geometry = {name: attribute(node, name, None) for name in node.attributes}
    if node.op_type != "ConvTranspose" or geometry != _GEOMETRY or len(operands(node)) != 3:
        return None
    small, *parameters = operands(node)
    weight, bias = map(constant, parameters)
    if weight is None or bias is None:
        return None
    unsum = np.linalg.pinv(_TAPS)
    kernel = unsum @ weight @ unsum.T
    if np.abs(_TAPS @ kernel @ _TAPS.T - weight).max() > 1e-5 * np.abs(weight).max():
        return None
    return Convolution(node, small, kernel.swapaxes(0, 1), bias, [1, 1], [1] * 4, [1, 1])


def widen_narrow_upsampling(model: ir.Model) -> None:
    """Such a transposed convolution with few outputs → a convolution, then DepthToSpace.

    A CPU computes a vector of channels at once, so the four phases cost no more than one.
    """
    editor = Editor(model.graph)
    for conv in map(before_fusing, nodes_of(model.graph, "ConvTranspose")):
        if conv is not None and 4 * len(conv.weight) <= _VECTOR_WIDTH:
            phases = [rows @ conv.weight @ columns.T for rows in _PHASES for columns in _PHASES]
            wide = conv.again(editor, conv.source, np.concatenate(phases), np.tile(conv.bias, 4))
            replace(conv.result, editor.add("DepthToSpace", wide, blocksize=2, mode="DCR"))
    tidy(model)
