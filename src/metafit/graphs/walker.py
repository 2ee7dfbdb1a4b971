"""Running a float graph in PyTorch, which shows every tensor and can differentiate."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from metafit.graphs.nodes import attribute, constant, operands, shape
from metafit.graphs.ops import apply

Inputs = Mapping[str, Tensor]
Step = Callable[[ir.Node, Sequence[Any]], Tensor]


def execute(graph: ir.Graph, inputs: Inputs, step: Step = apply) -> dict[str, Tensor]:
    """The graph's outputs, with `step` computing each node. Other tensors go once they are read."""
    known = {value: inputs[str(value.name)] for value in graph.inputs}
    last_reader = {value: node for node in graph for value in operands(node)}
    for node in graph:
        given = [known[value] if value in known else _constant(value) for value in node.inputs]
        if node.op_type == "Split":
            axis = attribute(node, "axis", 0)
            sizes = [shape(part)[axis] for part in node.outputs]
            known.update(
                zip(node.outputs, torch.split(known[operands(node)[0]], sizes, axis), strict=True)
            )
        else:
            known[node.outputs[0]] = step(node, given)
        for value in operands(node):
            if last_reader[value] is node and not value.is_graph_output():
                known.pop(value, None)
    return {str(value.name): known[value] for value in graph.outputs}


def _constant(value: ir.Value | None) -> Tensor | None:
    array = constant(value)
    if array is None:
        return None
    return torch.from_numpy(array if array.flags.writeable else array.copy())
