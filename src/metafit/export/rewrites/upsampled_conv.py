"""Convolving on the small map instead of its upsampling."""

import onnx_ir as ir

from metafit.export.rewrites.convolution import Convolution, doubled_from
from metafit.graphs.nodes import DOMAIN, UPSAMPLED_CONV, Editor, nodes_of, transposed_weight

TRANSPOSED = {"kernel_shape": [4, 4], "strides": [2, 2], "pads": [1, 1, 1, 1]}
"""The transposed convolution that does an `UpsampledConv`'s arithmetic, in 4/9 of the work."""


def fuse_upsampling(model: ir.Model) -> int:
    """Nearest 2× upsampling, then a 3×3 convolution → UpsampledConv, with the same weights."""
    editor = Editor(model.graph)
    for conv in map(Convolution.of, nodes_of(model.graph, "Conv")):
        if conv is not None and conv.keeps_size(3) and (small := doubled_from(conv.source)):
            parameters = small, conv.weight, conv.bias
            fused = editor.add_like(conv.result, UPSAMPLED_CONV, *parameters, domain=DOMAIN)
            editor.replace(conv.result, fused)
    return editor.finish(model)


def transpose_upsampling(model: ir.Model) -> int:
    """UpsampledConv → ConvTranspose, for those that no other lowering has taken."""
    editor = Editor(model.graph)
    for node in nodes_of(model.graph, UPSAMPLED_CONV):
        conv = Convolution.of(node, upsampled=True)
        assert conv is not None
        parameters = conv.source, transposed_weight(conv.weight), conv.bias
        editor.replace(conv.result, editor.add("ConvTranspose", *parameters, **TRANSPOSED))
    return editor.finish(model)
