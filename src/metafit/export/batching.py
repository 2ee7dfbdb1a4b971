"""From a graph that was traced on one item to one that takes any number."""

import numpy as np
import onnx_ir as ir

from metafit.export.graph import Editor, attribute, constant, nodes_of, operands, shape, tidy


def with_dynamic_batch(model: ir.Model) -> None:
    """Name the first axis `batch`, and mend the nodes into which tracing wrote its size of 1.

    The batch is taken to stay in each tensor's first axis, alone or merged with the next ones. A
    network that moves it elsewhere fails the build's comparison of a full batch.
    """
    graph, editor = model.graph, Editor(model.graph)
    for node in nodes_of(graph, "Reshape"):
        target = constant(node.inputs[1])
        if target is not None and target.size and target[0] > 0:
            node.replace_input_with(
                1, editor.initializer(np.array([-1, *shape(node.outputs[0])[1:]]))
            )
            node.attributes.pop("allowzero", None)  # ONNX forbids it beside a -1
    for node in nodes_of(graph, "Resize"):
        if len(node.inputs) == 4 and (sizes := constant(node.inputs[3])) is not None:
            node.replace_input_with(3, _with_batch_of(editor, operands(node)[0], sizes))
    for node in nodes_of(graph, "Concat"):
        varying = next(part for part in operands(node) if constant(part) is None)
        for index, part in enumerate(operands(node)):
            if constant(part) is not None and attribute(node, "axis", None) % len(shape(part)):
                target_shape = _with_batch_of(editor, varying, np.array(shape(part)))
                node.replace_input_with(index, editor.add_like(part, "Expand", part, target_shape))
    tidy(model)

    for value in (*graph.inputs, *graph.outputs):
        value.shape = ir.Shape(["batch", *shape(value)[1:]])
    for value in (value for node in graph for value in node.outputs):
        if not value.is_graph_output():
            value.shape = None


def _with_batch_of(editor: Editor, tensor: ir.Value, dims: np.ndarray) -> ir.Value:
    return editor.add("Concat", editor.add("Shape", tensor, end=1), dims[1:], axis=0)
