"""Instance normalisation with shorter sums, for OpenVINO."""

import numpy as np
import onnx_ir as ir

from metafit.export.rewrites import bands
from metafit.graphs.nodes import (
    TO_FIRST,
    TO_LAST,
    Editor,
    attribute,
    constant,
    nodes_of,
    operands,
    shape,
)


def expand_instance_norms(model: ir.Model) -> int:
    """Write each one out, with its means taken along the rows and then down the columns.

    OpenVINO 2026.5 adds up a map in one FP32 sum for each thread. Its roundings do not cancel where
    the map is flat, and change with the number of threads. It would merge two ReduceMean nodes, so
    these are matrix products.
    """
    editor = Editor(model.graph)
    for node in nodes_of(model.graph, "InstanceNormalization"):
        source, *parameters = operands(node)
        if len(shape(source)) != 4 or any(constant(value) is None for value in parameters):
            continue
        gain, offset = (np.asarray(constant(value)) for value in parameters)
        epsilon = np.array(attribute(node, "epsilon", 1e-5), np.float32)
        pixels = editor.add("Transpose", source, perm=TO_LAST)
        centred = editor.add("Sub", pixels, _mean(editor, pixels))
        variance = _mean(editor, editor.add("Mul", centred, centred))
        scale = editor.add("Div", gain, editor.add("Sqrt", editor.add("Add", variance, epsilon)))
        result = editor.add("Add", editor.add("Mul", centred, scale), offset)
        editor.replace(node.outputs[0], editor.add("Transpose", result, perm=TO_FIRST))
    return editor.finish(model)


def _mean(editor: Editor, pixels: ir.Value) -> ir.Value:
    _, height, width, channels = shape(pixels)
    rows = editor.add("MatMul", np.full((1, width), 1 / width, np.float32), pixels)
    rows = bands.reshaped(editor, rows, 1, height, channels)
    return editor.add("MatMul", np.full((1, height), 1 / height, np.float32), rows)
