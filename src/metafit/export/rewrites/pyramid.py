"""Composing a feature pyramid's convolutions."""

from itertools import permutations

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from metafit.export.rewrites.convolution import Convolution, doubled_from
from metafit.graphs.nodes import (
    Editor,
    made_by,
    nodes_of,
    only_feeds,
    operands,
    shape,
)


def compose_pyramid(model: ir.Model) -> int:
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
            editor.replace(smooth.result, total)
    return editor.finish(model)


def compose_coarsest_level(model: ir.Model) -> int:
    """smooth(lateral(x)) → (smooth ∘ lateral)(x) + a constant map, which an engine fuses.

    The map is what `smooth` makes of the lateral's bias, which zero padding hides at the border.
    It is no larger than the map between the two, which had to be written as well as read.
    """
    editor = Editor(model.graph)
    for node in nodes_of(model.graph, "Conv"):
        smooth = Convolution.of(node)
        lateral = Convolution.of(smooth.source.producer()) if smooth else None
        if smooth is None or lateral is None or not only_feeds(smooth.source, node):
            continue
        middle, inputs = lateral.weight.shape[:2]
        if not (smooth.keeps_size(3) and lateral.keeps_size(1)):
            continue
        if max(inputs, len(smooth.weight)) > middle:
            continue
        wide = smooth.weight.astype(np.float32)
        weight = np.einsum("omyx,mi->oiyx", wide, lateral.weight[:, :, 0, 0], optimize=True)
        inside = sliding_window_view(np.pad(np.ones(shape(smooth.source)[2:]), 1), (3, 3))
        offsets = np.einsum("omij,m,yxij->oyx", wide, lateral.bias, inside, optimize=True)
        offsets += smooth.bias.reshape(-1, 1, 1)
        dtype = smooth.weight.dtype
        if max(np.abs(weight).max(), np.abs(offsets).max()) <= np.finfo(dtype).max:
            composed = editor.add("Conv", lateral.source, weight.astype(dtype), **node.attributes)
            editor.replace(smooth.result, editor.add("Add", composed, offsets[None].astype(dtype)))
    return editor.finish(model)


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
