"""Gives each plugin the `Layout` with which TensorRT-RTX copies none of its tensors."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from metafit.plugins.tensorrt.formats import PADDED_COST_CHANNELS, Layout
from metafit.plugins.tensors import DISPLACEMENTS


def avoid_copies(nodes: Sequence[ir.Node]) -> dict[ir.Node, Layout]:
    """The layout of each custom node. Convolutions that will read padded costs are widened."""
    layouts = dict.fromkeys(nodes, Layout.HWC)
    for node in nodes:
        result = node.outputs[0]
        if result.is_graph_output():
            continue
        uses = list(result.uses())
        if node.op_type in ("Warp", "ComposeFlowWarp") and all(
            reader in layouts for reader, _ in uses
        ):
            layouts[node] |= Layout.private(len(node.inputs))
            for reader, at in uses:
                layouts[reader] |= Layout.private(at)
        elif node.op_type == "Correlation" and all(_can_widen(*use) for use in uses):
            layouts[node] |= Layout.PADDED_COSTS
            result.shape = None
            for reader, _ in uses:
                _widen(reader)
    return layouts


def _can_widen(reader: ir.Node, at: int) -> bool:
    return (
        reader.op_type == "Conv"
        and at == 0
        and reader.attributes.get_int("group", 1) == 1
        and _weights(reader) is not None
    )


def _widen(convolution: ir.Node) -> None:
    """With weights of its own, since another convolution may share the old ones."""
    old, graph = _weights(convolution), convolution.graph
    assert old is not None
    assert graph is not None
    zeros = (0, PADDED_COST_CHANNELS - DISPLACEMENTS)
    widened = ir.tensor(np.pad(old.numpy(), [(0, 0), zeros, (0, 0), (0, 0)]))
    constant = ir.node("Constant", [], {"value": widened})
    constant.outputs[0].name = f"{convolution.outputs[0].name}/widened_weights"
    graph.insert_before(convolution, constant)
    convolution.replace_input_with(1, constant.outputs[0])


def _weights(convolution: ir.Node) -> ir.TensorProtocol | None:
    """None where they are computed, as quantised ones are."""
    value = convolution.inputs[1]
    return ir.convenience.get_const_tensor(value) if value else None
