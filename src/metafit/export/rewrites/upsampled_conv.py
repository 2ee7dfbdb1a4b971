"""Convolving on the small map instead of its upsampling."""

import numpy as np
import onnx_ir as ir

from metafit.export.graph import Editor, nodes_of, replace, tidy
from metafit.export.rewrites.convolution import Convolution, doubled_from

# Along one axis a small pixel reaches four outputs; row i sums the taps through which it meets i.
_TAPS = np.array([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]], np.float32)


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
        fused = editor.add(
            "ConvTranspose",
            small,
            weight,
            conv.bias,
            kernel_shape=[4, 4],
            strides=[2, 2],
            pads=[1, 1, 1, 1],
        )
        replace(conv.result, fused)
    tidy(model)
