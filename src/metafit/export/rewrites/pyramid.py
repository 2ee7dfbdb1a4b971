"""Composing a feature pyramid's convolutions."""

from itertools import permutations

import numpy as np
import onnx_ir as ir

from metafit.export.graph import Editor, made_by, nodes_of, operands, replace, tidy
from metafit.export.rewrites.convolution import Convolution, doubled_from


def compose_pyramid(model: ir.Model) -> None:
    """smooth(lateral(x) + up(y)) → (smooth ∘ lateral)(x) + smooth(up(y + lateral's bias)).

    It pays where `x` is narrow, once `fuse_upsampling` has had the second term. The bias moves
    to `y` because zero padding hides it at the border, which no bias of a composed convolution
    could do.
    """
    editor = Editor(model.graph)
    for smooth in map(Convolution.of, nodes_of(model.graph, "Conv")):
        if smooth is None or not smooth.keeps_size(3):
            continue
        merge = made_by(smooth.source, "Add")
        for narrow, upsampled in permutations(operands(merge)) if merge else ():
            lateral, coarser = Convolution.of(narrow.producer()), doubled_from(upsampled)
            if lateral is None or coarser is None or not _pays(lateral, smooth):
                continue
            weight = np.einsum(
                "omyx,mi->oiyx", smooth.weight, lateral.weight[:, :, 0, 0], optimize=True
            )
            biased = editor.add("Add", coarser, lateral.bias.reshape(1, -1, 1, 1))
            total = editor.add(
                "Add",
                smooth.again(editor, _doubled(editor, biased), smooth.weight, None),
                smooth.again(editor, lateral.source, weight, smooth.bias),
            )
            replace(smooth.result, total)
    tidy(model)


def _pays(lateral: Convolution, smooth: Convolution) -> bool:
    outputs, (middle, inputs) = len(smooth.weight), lateral.weight.shape[:2]
    before = inputs * middle + 9 * middle * outputs
    after = 9 * inputs * outputs + 4 * middle * outputs
    return lateral.keeps_size(1) and bool(after < before)


def _doubled(editor: Editor, small: ir.Value) -> ir.Value:
    return editor.add(
        "Resize",
        small,
        None,
        np.array([1, 1, 2, 2], np.float32),
        mode="nearest",
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )
