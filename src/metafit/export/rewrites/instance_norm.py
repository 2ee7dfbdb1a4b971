"""Instance normalisation with shorter sums, for OpenVINO."""

import numpy as np
import onnx_ir as ir

from metafit.graphs.nodes import Editor, attribute, constant, nodes_of, operands, shape


def expand_instance_norms(model: ir.Model) -> int:
    """Write each one out, with its means taken along the rows and then down the columns.

    OpenVINO 2026.5 adds up a whole map in one FP32 sum, whose roundings do not cancel where the
    map is flat. It would merge two ReduceMean nodes, so these are matrix products.
    """
    editor = Editor(model.graph)
    for node in nodes_of(model.graph, "InstanceNormalization"):
        source, *parameters = operands(node)
        if len(shape(source)) != 4 or any(constant(value) is None for value in parameters):
            continue
        gain, offset = (np.asarray(constant(value)).reshape(1, -1, 1, 1) for value in parameters)
        epsilon = np.array(attribute(node, "epsilon", 1e-5), np.float32)
        centred = editor.add("Sub", source, _mean(editor, source))
        variance = _mean(editor, editor.add("Mul", centred, centred))
        scale = editor.add("Div", gain, editor.add("Sqrt", editor.add("Add", variance, epsilon)))
        editor.replace(
            node.outputs[0], editor.add("Add", editor.add("Mul", centred, scale), offset)
        )
    return editor.finish(model)


def _mean(editor: Editor, feature_map: ir.Value) -> ir.Value:
    height, width = shape(feature_map)[2:]
    rows = editor.add("MatMul", feature_map, np.full((width, 1), 1 / width, np.float32))
    return editor.add("MatMul", np.full((1, height), 1 / height, np.float32), rows)
