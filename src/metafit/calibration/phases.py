"""A 4×4 transposed convolution of stride 2 as one ordinary convolution.

In 8 bits, ONNX Runtime and TensorRT-RTX have no transposed convolution, and OpenVINO none with a
zero point. Each output pixel meets four of the taps, chosen by whether its row and column are even.
The four such phases become four times the channels of a 2×2 convolution, padded by one.
"""

import numpy as np
import onnx_ir as ir

from metafit.calibration.weights import Weights
from metafit.export.graph import Editor, shape

_TAPS = ([3, 1], [2, 0])  # of an even and of an odd row or column


def phase_weights(weights: Weights) -> Weights:
    phases = [weights.levels[:, :, rows][..., columns] for rows in _TAPS for columns in _TAPS]
    return Weights(np.concatenate(phases), np.tile(weights.scales, 4), np.tile(weights.bias, 4))


def interleave(editor: Editor, phases: ir.Value) -> ir.Value:
    """N × 4C × (H + 1) × (W + 1) → N × C × 2H × 2W, as one gather of whole pixels."""
    _, channels, height, width = shape(phases)
    y, x = np.indices((2 * height - 2, 2 * width - 2), np.int32)
    places = ((y + 1) // 2 * width + (x + 1) // 2) * 4 + y % 2 * 2 + x % 2
    pixels = editor.add(
        "Reshape",
        editor.add("Transpose", phases, perm=[0, 2, 3, 1]),
        np.array([-1, height * width * 4, channels // 4], np.int64),
    )
    return editor.add("Transpose", editor.add("Gather", pixels, places, axis=1), perm=[0, 3, 1, 2])
