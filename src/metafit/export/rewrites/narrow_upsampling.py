"""The upsampled convolution that makes a picture, for OpenVINO."""

from itertools import product

import numpy as np
import onnx_ir as ir

from metafit.export.rewrites import bands
from metafit.export.rewrites.convolution import Convolution
from metafit.graphs.nodes import UPSAMPLED_CONV, Editor, nodes_of, shape, transposed_weight

_WIDEST = 4
_TAPS = ([3, 1], [2, 0])  # those of a transposed convolution that even and odd pixels meet


def widen_narrow_upsampling(model: ir.Model) -> int:
    """An UpsampledConv with few outputs → a 2×2 convolution that makes four pixels at a time.

    Four outputs would leave most of a vector empty. The result is put in planes for the same
    reason: channels-last, the activations that follow would take one value at a time.
    """
    editor = Editor(model.graph)
    for node in nodes_of(model.graph, UPSAMPLED_CONV):
        conv = Convolution.of(node, upsampled=True)
        if conv is None or len(conv.weight) > _WIDEST:
            continue
        _, outputs, height, width = shape(conv.result)
        taps = transposed_weight(conv.weight).swapaxes(0, 1)
        weight = np.concatenate([taps[:, :, y][..., x] for y, x in product(_TAPS, _TAPS)])
        bias = np.tile(conv.bias, 4)
        phases = editor.add("Conv", conv.source, weight, bias, kernel_shape=[2, 2], pads=[1] * 4)
        y, x = np.indices((height, width), np.int32)
        places = ((y + 1) // 2 * (width // 2 + 1) + (x + 1) // 2) * 4 + y % 2 * 2 + x % 2
        places = places * outputs + np.arange(outputs, dtype=np.int32).reshape(-1, 1, 1)
        values = bands.reshaped(editor, bands.pixels_of(editor, phases), -1)
        editor.replace(conv.result, editor.add("Gather", values, places, axis=1))
    return editor.finish(model)
