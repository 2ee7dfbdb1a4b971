"""Taking out of a convolution the part that reads only one photo."""

import numpy as np
import onnx_ir as ir

from metafit.export.graph import (
    Editor,
    attribute,
    made_by,
    nodes_of,
    operands,
    photo_sources,
    shape,
)
from metafit.export.rewrites.convolution import Convolution


def split_by_photo(model: ir.Model) -> int:
    """conv(concat(x, p)) → conv(x) + conv(p), where `p` depends on one photo and `x` on both.

    The cut into stages then puts conv(p) into that photo's encoder, where it is reused. A part
    narrower than the result stays, since storing it would cost more than computing it.
    """
    editor, sources = Editor(model.graph), photo_sources(model.graph)
    for conv in map(Convolution.of, nodes_of(model.graph, "Conv")):
        concat = made_by(conv.source, "Concat") if conv else None
        if conv is None or concat is None or attribute(concat, "axis", None) not in (1, -3):
            continue
        parts = operands(concat)
        widths = [shape(part)[1] for part in parts]
        movable = [
            index
            for index, part in enumerate(parts)
            if len(sources[part]) == 1 and widths[index] >= len(conv.weight)
        ]
        if len(sources[conv.source]) < 2 or not movable:
            continue
        weights = np.split(conv.weight, np.cumsum(widths)[:-1], axis=1)
        reused = conv.again(editor, parts.pop(movable[0]), weights.pop(movable[0]), None)
        rest = parts[0] if len(parts) == 1 else editor.add("Concat", *parts, axis=1)
        fresh = conv.again(editor, rest, np.concatenate(weights, axis=1), conv.bias)
        editor.replace(conv.result, editor.add("Add", fresh, reused))
    return editor.finish(model)
