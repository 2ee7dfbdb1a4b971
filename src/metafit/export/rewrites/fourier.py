"""Wide 7×7 convolutions through a Fourier transform down the columns, for OpenVINO.

Winograd's real points would round too much at this size; the twelfth roots of unity do not. The
weights grow by 17/7, and would by as much again with a transform along the rows too.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from metafit.export.rewrites import bands
from metafit.export.rewrites.convolution import Convolution
from metafit.graphs.nodes import TO_FIRST, Editor, nodes_of, shape

_TAPS, _TILE = 7, 6
_PATCH = _TILE + _TAPS - 1
_SWAP = [0, 2, 1, 3]
_FEWEST_INPUTS = 33
_MOST_ROWS = 48  # The transforms are dense matrices over all rows, and nothing is done in bands.


def use_fourier(model: ir.Model, fewest_inputs: int = _FEWEST_INPUTS) -> int:
    """A wide 7×7 convolution → 17 products with a row of taps for six rows, in place of 42."""
    editor = Editor(model.graph)
    for conv in map(Convolution.of, nodes_of(model.graph, "Conv")):
        if conv is None or not conv.keeps_size(_TAPS):
            continue
        _, inputs, height, _ = shape(conv.source)
        if inputs >= fewest_inputs and height <= _MOST_ROWS:
            editor.replace(conv.result, _convolve(editor, conv))
    return editor.finish(model)


def _transforms() -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """`patch`, `kernel` and `back`, where tile = back · ((patch · pixels) ∘ (kernel · taps))."""
    # A product of complex numbers follows from three real ones, at phases 60° apart.
    waves = [(k, phase) for k in range(1, _PATCH // 2) for phase in np.radians([0, 60, 120])]
    frequencies, phases = np.transpose([(0, 0), *waves, (_PATCH // 2, 0)])[..., np.newaxis]
    kernel, tile = (
        np.cos(2 * np.pi * frequencies * np.arange(length) / _PATCH + phases)
        for length in (_TAPS, _TILE)
    )
    # Row i of a tile wants tap j times pixel i + j, and no other.
    made = np.einsum("pi,pj->ijp", tile, kernel).reshape(_TILE * _TAPS, -1)
    wanted = np.eye(_PATCH)[np.add.outer(range(_TILE), range(_TAPS)).ravel()]
    return np.linalg.lstsq(made, wanted)[0], kernel, tile.T


def _convolve(editor: Editor, conv: Convolution) -> ir.Value:
    (_, inputs, height, width), outputs = shape(conv.source), len(conv.weight)
    patch, kernel, back = _transforms()
    products, tiles, margin = len(kernel), -(-height // _TILE), _TAPS // 2

    # Both transforms cover whole columns, with their lines ordered by product and then by tile.
    padded_rows = np.eye(tiles * _TILE + 2 * margin, height, -margin)
    patch_rows = padded_rows[np.add.outer(_TILE * np.arange(tiles), range(_PATCH))]
    forward = np.einsum("pk,tkh->pth", patch, patch_rows).reshape(-1, height)
    backward = np.einsum("ip,tu->tipu", back, np.eye(tiles)).reshape(tiles * _TILE, -1)[:height]
    kernels = np.einsum("py,ocyx->pocx", kernel, conv.weight, optimize=True)

    x = bands.reshaped(editor, bands.pixels_of(editor, conv.source), height, -1)
    x = editor.add("MatMul", forward.astype(np.float32), x)
    # Each product is one group of a convolution along the rows.
    x = editor.add("Transpose", bands.reshaped(editor, x, products, -1, inputs), perm=_SWAP)
    x = editor.add(
        "Conv",
        editor.add("Transpose", bands.reshaped(editor, x, tiles, width, -1), perm=TO_FIRST),
        kernels.reshape(-1, inputs, 1, _TAPS).astype(np.float32),
        group=products,
        pads=[0, margin] * 2,
    )
    x = bands.reshaped(editor, bands.pixels_of(editor, x), -1, products, outputs)
    x = bands.reshaped(editor, editor.add("Transpose", x, perm=_SWAP), len(forward), -1)
    x = editor.add("MatMul", backward.astype(np.float32), x)
    whole = editor.add("Add", bands.reshaped(editor, x, height, width, outputs), conv.bias)
    return editor.add("Transpose", whole, perm=TO_FIRST)
