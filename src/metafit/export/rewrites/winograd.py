"""Winograd's F(4×4, 3×3) in standard ops, for CPU runtimes, which lack it in FP32."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from metafit.export.graph import CONVOLUTIONS, Editor, nodes_of, replace, shape, tidy
from metafit.export.rewrites.convolution import Convolution
from metafit.export.rewrites.upsampled_conv import before_fusing

TILE = 4

SMALLEST_MATRIX = 128 * 128
"""Of inputs × outputs. Below it, the transforms cost what the products save."""
FEWEST_TILES = 192
"""On smaller maps the gain is little, for weights that take four times the memory."""
BAND_TILES = 48
"""So many at a time keep what passes between the steps in the processor's cache."""


@dataclass(frozen=True)
class _Transforms:
    """tile = `back` · ((`patch` · pixels) ∘ (`kernel` · taps)), over flattened squares."""

    patch: NDArray[np.float32]
    kernel: NDArray[np.float32]
    back: NDArray[np.float32]


def _transforms(scale: int) -> _Transforms:
    """For a source that is upsampled by `scale` first. At 2, 11 of the 36 products are zero."""

    def evaluation(terms: int) -> NDArray[Any]:  # of a polynomial at five points and infinity
        finite = np.vander([0, 1, -1, 2, -2], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    upsampling = np.eye(TILE // scale + 2)[np.arange(-1, TILE + 1) // scale + 1]
    patch = np.linalg.inv(evaluation(TILE + 2)).T @ upsampling
    needed = ~np.isclose(patch, 0).all(axis=1)
    factors = patch[needed], evaluation(3)[needed], evaluation(TILE)[needed].T
    return _Transforms(*(np.kron(factor, factor).astype(np.float32) for factor in factors))


def use_winograd(
    model: ir.Model,
    smallest: int = SMALLEST_MATRIX,
    fewest: int = FEWEST_TILES,
    band_tiles: int = BAND_TILES,
) -> None:
    """A wide 3×3 convolution → 36 matrix products between transforms: a quarter of the work."""
    editor = Editor(model.graph)
    for node in nodes_of(model.graph, *CONVOLUTIONS):
        conv = Convolution.of(node) or before_fusing(node)
        if conv is None or not conv.keeps_size(3) or conv.weight[:, :, 0, 0].size < smallest:
            continue
        height, width = shape(conv.result)[2:]
        if height % TILE == width % TILE == 0 and height * width >= fewest * TILE**2:
            replace(conv.result, _convolve(editor, conv, max(1, band_tiles * TILE // width)))
    tidy(model)


def _convolve(editor: Editor, conv: Convolution, tile_rows: int) -> ir.Value:
    (_, inputs, height, width), outputs = shape(conv.source), len(conv.weight)
    scale = shape(conv.result)[2] // height
    transforms = _transforms(scale)
    products = len(transforms.kernel)
    taps = conv.weight.transpose(2, 3, 1, 0).reshape(9, -1)
    kernels = editor.initializer((transforms.kernel @ taps).reshape(1, products, inputs, outputs))

    def reshaped(value: ir.Value, *dims: int) -> ir.Value:
        return editor.add("Reshape", value, np.array([0, *dims]))  # 0 keeps the batch axis

    pixels = reshaped(editor.add("Transpose", conv.source, perm=[0, 2, 3, 1]), -1, inputs)
    with_zero_pixel = editor.add("Pad", pixels, np.array([0, 0, 0, 0, 1, 0]))
    patches, bands = _patches(height, width, TILE // scale), []
    for top in range(0, len(patches), tile_rows):
        band = patches[top : top + tile_rows]
        rows, columns, places = band.shape
        x = editor.add("Gather", with_zero_pixel, band.reshape(-1, places).T, axis=1)
        x = editor.add("MatMul", transforms.patch, reshaped(x, places, -1))
        x = editor.add("MatMul", reshaped(x, products, -1, inputs), kernels)
        x = editor.add("MatMul", transforms.back, reshaped(x, products, -1))
        bands.append(
            editor.add("Gather", reshaped(x, -1, outputs), _untiled(rows, columns), axis=1)
        )
    whole = editor.add("Concat", *bands, axis=1) if len(bands) > 1 else bands[0]
    return editor.add("Transpose", editor.add("Add", whole, conv.bias), perm=[0, 3, 1, 2])


def _patches(height: int, width: int, step: int) -> NDArray[np.int32]:
    """Tile row × tile column × place → that pixel's number, or the zero pixel's outside the map."""
    numbers = np.arange(height * width, dtype=np.int32).reshape(height, width)
    padded = np.pad(numbers, 1, constant_values=height * width)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (step + 2, step + 2))
    return windows[::step, ::step].reshape(height // step, width // step, -1)


def _untiled(rows: int, columns: int) -> NDArray[np.int32]:
    """y × x → where that pixel stands among results ordered by place in the tile, then tile."""
    places = np.arange(TILE**2 * rows * columns, dtype=np.int32).reshape(TILE, TILE, rows, columns)
    return places.transpose(2, 0, 3, 1).reshape(TILE * rows, TILE * columns)
