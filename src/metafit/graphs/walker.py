"""Running a float ONNX graph node by node in PyTorch, for calibration and the pytorch back ends."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from metafit.graphs.nodes import constant, operands
from metafit.graphs.ops import apply, split, stays_on_host

Inputs = Mapping[str, Tensor]
NodeRunner = Callable[[ir.Node, Sequence[Any]], Tensor | Sequence[Tensor]]


def execute(
    graph: ir.Graph,
    inputs: Inputs,
    step: NodeRunner = apply,
    weights: Mapping[tuple[ir.Node, int], Tensor] | None = None,
) -> dict[str, Tensor]:
    """Compute the graph's outputs, calling `step` for each node, and free each tensor once read.

    `weights` holds constants by node and operand index; all others are read from the graph.
    """
    known = {value: inputs[str(value.name)] for value in graph.inputs}
    last_reader = {value: node for node in graph for value in operands(node)}

    def operand(node: ir.Node, index: int) -> Tensor | None:
        if (value := node.inputs[index]) in known:
            return known[value]
        return weights[node, index] if weights and (node, index) in weights else _constant(value)

    for node in graph:
        given: list[Any] = [operand(node, index) for index in range(len(node.inputs))]
        made = split(node, *given) if node.op_type == "Split" else step(node, given)
        known.update(zip(node.outputs, [made] if isinstance(made, Tensor) else made, strict=True))
        for value in operands(node):
            if last_reader[value] is node and not value.is_graph_output():
                known.pop(value, None)
    return {str(value.name): known[value] for value in graph.outputs}


def load_stage(
    graph: ir.Graph, device: torch.device, step: NodeRunner = apply
) -> Callable[[Inputs], dict[str, Tensor]]:
    """Put a stage's weights on `device`, and return a function that runs it there."""

    @cache
    def place(value: ir.Value) -> Tensor:
        weight = torch.as_tensor(_constant(value), device="cpu")
        if weight.ndim == 4:  # Convolutions then run channels-last, as do the nodes between them.
            weight = weight.contiguous(memory_format=torch.channels_last)
        return weight.to(device)

    weights = {
        (node, index): place(value)
        for value in graph.initializers.values()
        for node, index in value.uses()
        if not stays_on_host(node, index)
    }

    def run(inputs: Inputs) -> dict[str, Tensor]:
        # The caller's autocast would change the graph's precision.
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            return execute(graph, inputs, step, weights)

    return run


def _constant(value: ir.Value | None) -> Tensor | None:
    array = constant(value)
    if array is None:
        return None
    return torch.from_numpy(array if array.flags.writeable else array.copy())
