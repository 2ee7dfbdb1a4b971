"""Working through a map a band of rows at a time, so that each step finds the last in the cache.

Maps are channels-last here, so a pixel is a row of memory, and a gather of pixels is a fast copy.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from metafit.graphs.nodes import TO_LAST, Editor, shape

BAND_NUMBERS = 2**20
"""How many values one band gathers: 4 MB. Half or twice as much measures about the same."""


def reshaped(editor: Editor, value: ir.Value, *dims: int) -> ir.Value:
    return editor.add("Reshape", value, np.array([0, *dims]))  # 0 keeps the batch axis


def pixels_of(editor: Editor, feature_map: ir.Value) -> ir.Value:
    """N × C × H × W → N × pixels × C."""
    channels_last = editor.add("Transpose", feature_map, perm=TO_LAST)
    return reshaped(editor, channels_last, -1, shape(feature_map)[1])


def joined(editor: Editor, bands: Sequence[ir.Value]) -> ir.Value:
    return editor.add("Concat", *bands, axis=1) if len(bands) > 1 else bands[0]


def pixel_numbers(height: int, width: int) -> NDArray[np.int32]:
    return np.arange(height * width, dtype=np.int32).reshape(height, width)


def windows(
    numbers: NDArray[np.int32], size: tuple[int, int], step: tuple[int, int]
) -> NDArray[np.int32]:
    """Window row × window column × place in the window."""
    views = np.lib.stride_tricks.sliding_window_view(numbers, size)[:: step[0], :: step[1]]
    return views.reshape(*views.shape[:2], -1)
