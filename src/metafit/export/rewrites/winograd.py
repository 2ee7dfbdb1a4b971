"""Winograd's F(4×4, 3×3) and F(2×2, 3×3) in standard ops, for CPU runtimes, which lack them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from metafit.export.rewrites import bands
from metafit.export.rewrites.convolution import Convolution
from metafit.graphs.nodes import CONVOLUTIONS, TO_FIRST, Editor, nodes_of, shape

SMALLEST_MATRIX = 64 * 64
"""The least inputs × outputs. Below it, the transforms cost what the products save."""
FEWEST_TILES = {4: 192, 2: 48}
"""The fewest tiles in a map, by their side. A side of 4 takes four times the weights."""
_FEWEST_IN_BAND = 48  # or the products wait for their weights to arrive from memory


@dataclass(frozen=True)
class _Transforms:
    """tile = `back` · ((`patch` · pixels) ∘ (`kernel` · taps)), over flattened squares."""

    patch: NDArray[np.float32]
    kernel: NDArray[np.float32]
    back: NDArray[np.float32]


def _transforms(tile: int, scale: int) -> _Transforms:
    """Make the transforms for a source upsampled by `scale`. At 2, some products vanish."""

    # The first lose 7 dB less to rounding, but with them upsampling would leave no product zero.
    points = [0, 0.625, -0.625, 1.5, -1.5] if (tile, scale) == (4, 1) else [0, 1, -1, 2, -2]

    def evaluation(terms: int) -> NDArray[Any]:  # of a polynomial at small points and infinity
        finite = np.vander(points[: tile + 1], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    upsampling = np.eye(tile // scale + 2)[np.arange(-1, tile + 1) // scale + 1]
    patch = np.linalg.inv(evaluation(tile + 2)).T @ upsampling
    needed = ~np.isclose(patch, 0).all(axis=1)
    factors = patch[needed], evaluation(3)[needed], evaluation(tile)[needed].T
    return _Transforms(*(np.kron(factor, factor).astype(np.float32) for factor in factors))


def use_winograd(
    model: ir.Model,
    smallest: int = SMALLEST_MATRIX,
    fewest: Mapping[int, int] = FEWEST_TILES,
    band_numbers: int = bands.BAND_NUMBERS,
) -> int:
    """A wide 3×3 convolution → matrix products between transforms: a quarter of the work.

    On a small map the tiles are 2×2, which leaves 4/9 of the work and needs fewer weights.
    """
    editor = Editor(model.graph)
    for node in nodes_of(model.graph, *CONVOLUTIONS):
        conv = Convolution.of(node, upsampled=True)
        if conv is None or not conv.keeps_size(3) or conv.weight[:, :, 0, 0].size < smallest:
            continue
        height, width = shape(conv.result)[2:]
        for tile, tiles in fewest.items():
            if height % tile == width % tile == 0 and height * width >= tiles * tile**2:
                per_tile = (tile + 2) ** 2 * max(conv.weight.shape[:2])
                tile_rows = -(-max(_FEWEST_IN_BAND, band_numbers // per_tile) * tile // width)
                editor.replace(conv.result, _convolve(editor, conv, tile, tile_rows))
                break
    return editor.finish(model)


def _convolve(editor: Editor, conv: Convolution, tile: int, tile_rows: int) -> ir.Value:
    (_, inputs, height, width), outputs = shape(conv.source), len(conv.weight)
    scale = shape(conv.result)[2] // height
    transforms = _transforms(tile, scale)
    products = len(transforms.kernel)
    taps = conv.weight.transpose(2, 3, 1, 0).reshape(9, -1)
    kernels = editor.initializer((transforms.kernel @ taps).reshape(1, products, inputs, outputs))

    # Outside the map, patches read a pixel of zeros that follows the last.
    pixels = editor.add("Pad", bands.pixels_of(editor, conv.source), np.array([0, 0, 0, 0, 1, 0]))
    numbers = np.pad(bands.pixel_numbers(height, width), 1, constant_values=height * width)
    step = tile // scale
    patches, results = bands.windows(numbers, (step + 2, step + 2), (step, step)), []
    for top in range(0, len(patches), tile_rows):
        band = patches[top : top + tile_rows]
        rows, columns, places = band.shape
        x = editor.add("Gather", pixels, band.reshape(-1, places).T, axis=1)
        x = editor.add("MatMul", transforms.patch, bands.reshaped(editor, x, places, -1))
        x = editor.add("MatMul", bands.reshaped(editor, x, products, -1, inputs), kernels)
        x = editor.add("MatMul", transforms.back, bands.reshaped(editor, x, products, -1))
        x = bands.reshaped(editor, x, -1, outputs)
        results.append(editor.add("Gather", x, _untiled(tile, rows, columns), axis=1))
    whole = editor.add("Add", bands.joined(editor, results), conv.bias)
    return editor.add("Transpose", whole, perm=TO_FIRST)


def _untiled(tile: int, rows: int, columns: int) -> NDArray[np.int32]:
    """y × x → where that pixel stands among results ordered by place in the tile, then tile."""
    places = np.arange(tile**2 * rows * columns, dtype=np.int32).reshape(tile, tile, rows, columns)
    return places.transpose(2, 0, 3, 1).reshape(tile * rows, tile * columns)
