"""Winograd's F(4×4, 3×3) in standard ops, for CPU runtimes, which lack it in FP32."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from metafit.export.graph import Editor, nodes_of, replace, shape, tidy
from metafit.export.rewrites.convolution import Convolution

TILE, PATCH = 4, 6

# Narrower, the transforms cost what the products save. On fewer tiles, so does reading weights
# that are four times as large.
NARROWEST, FEWEST_TILES = 128, 48


def _evaluation(terms: int) -> NDArray[Any]:
    """Evaluates a polynomial at six points, the last being infinity. These round least."""
    finite = np.vander([0, 1, -1, 2, -0.5], terms, increasing=True)
    return np.vstack([finite, np.eye(terms)[-1]])


def _in_two_dimensions(matrix: NDArray[Any]) -> NDArray[np.float32]:
    return np.kron(matrix, matrix).astype(np.float32)


_PATCH_TRANSFORM = _in_two_dimensions(np.linalg.inv(_evaluation(PATCH)).T)
_TILE_TRANSFORM = _in_two_dimensions(_evaluation(TILE).T)
_KERNEL_TRANSFORM = np.kron(_evaluation(3), _evaluation(3))


def use_winograd(model: ir.Model, narrowest: int = NARROWEST, fewest: int = FEWEST_TILES) -> None:
    """A wide 3×3 convolution → 36 matrix products between transforms: a quarter of the work."""
    editor = Editor(model.graph)
    for conv in map(Convolution.of, nodes_of(model.graph, "Conv")):
        if conv is None or not conv.keeps_size(3) or min(conv.weight.shape[:2]) < narrowest:
            continue
        height, width = shape(conv.source)[2:]
        if height % TILE == width % TILE == 0 and height * width >= fewest * TILE**2:
            replace(conv.result, _convolve(editor, conv))
    tidy(model)


def _convolve(editor: Editor, conv: Convolution) -> ir.Value:
    _, inputs, height, width = shape(conv.source)
    outputs = len(conv.weight)

    def reshaped(value: ir.Value, *dims: int) -> ir.Value:
        return editor.add("Reshape", value, np.array([0, *dims]))  # 0 keeps the batch axis

    pixels = reshaped(editor.add("Transpose", conv.source, perm=[0, 2, 3, 1]), -1, inputs)
    with_zero_pixel = editor.add("Pad", pixels, np.array([0, 0, 0, 0, 1, 0]))
    x = editor.add("Gather", with_zero_pixel, _patch_pixels(height, width), axis=1)
    x = editor.add("MatMul", _PATCH_TRANSFORM, reshaped(x, PATCH**2, -1))

    kernels = (_KERNEL_TRANSFORM @ conv.weight.T.swapaxes(0, 1).reshape(9, -1)).astype(np.float32)
    x = editor.add(
        "MatMul", reshaped(x, PATCH**2, -1, inputs), kernels.reshape(-1, inputs, outputs)
    )

    x = editor.add("MatMul", _TILE_TRANSFORM, reshaped(x, PATCH**2, -1))
    x = editor.add("Gather", reshaped(x, -1, outputs), _tile_pixels(height, width), axis=1)
    return editor.add("Transpose", editor.add("Add", x, conv.bias), perm=[0, 3, 1, 2])


def _patch_pixels(height: int, width: int) -> NDArray[np.int32]:
    """Place in the patch × tile → the pixel's number, or the zero pixel's outside the map."""
    numbers = np.arange(height * width, dtype=np.int32).reshape(height, width)
    padded = np.pad(numbers, 1, constant_values=height * width)
    patches = np.lib.stride_tricks.sliding_window_view(padded, (PATCH, PATCH))[::TILE, ::TILE]
    return patches.reshape(-1, PATCH**2).T


def _tile_pixels(height: int, width: int) -> NDArray[np.int32]:
    """y × x → where that pixel stands among results ordered by place in the tile, then tile."""
    places = np.arange(height * width, dtype=np.int32).reshape(TILE, TILE, -1, width // TILE)
    return places.transpose(2, 0, 3, 1).reshape(height, width)
