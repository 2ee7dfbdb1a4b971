"""Choosing the layouts of an engine's inputs, outputs and plugins, so that it copies no map."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from metafit.plugins.tensorrt.formats import PADDED_COST_CHANNELS, MemoryFormat, fits_hwc8
from metafit.plugins.tensors import DISPLACEMENTS


def drop_boundary_transposes(graph: ir.Graph) -> set[str]:
    """Remove the Transposes at inputs and outputs, and name those that now need the format HWC8.

    TensorRT runs the Transpose of an N × H × W × C tensor as a copy. An N × C × H × W one in HWC8
    has the same bytes if 8 divides C, and convolutions and plugins use it in place.
    """
    names = set()
    for index, old in enumerate(list(graph.inputs)):
        readers = old.consumers()
        if _fits(old) and len(readers) == 1 and _transposes(readers[0], (0, 3, 1, 2)):
            [result] = readers[0].outputs
            if not result.is_graph_output():
                graph.inputs[index] = new = ir.Value()
                result.replace_all_uses_with(new)
                graph.remove(readers[0], safe=True)
                names.add(_take_over(new, old))
    for index, old in enumerate(list(graph.outputs)):
        writer = old.producer()
        if writer and _fits(old) and not old.uses() and _transposes(writer, (0, 2, 3, 1)):
            source = writer.inputs[0]
            if source and source.producer() and not source.is_graph_output():
                graph.outputs[index] = source
                graph.remove(writer, safe=True)
                names.add(_take_over(source, old))
    return names


def _fits(value: ir.Value) -> bool:
    if value.dtype is None or value.shape is None or len(value.shape) != 4:
        return False
    channels = value.shape[3]
    return isinstance(channels, int) and fits_hwc8(value.dtype.numpy().name, channels)


def _transposes(node: ir.Node, order: tuple[int, ...]) -> bool:
    return node.op_type == "Transpose" and tuple(node.attributes.get_ints("perm", ())) == order


def _take_over(new: ir.Value, old: ir.Value) -> str:
    assert old.shape is not None
    batch, height, width, channels = old.shape
    new.name, new.type, new.shape = old.name, old.type, ir.Shape([batch, channels, height, width])
    return str(new.name)


def avoid_copies(nodes: Sequence[ir.Node]) -> dict[ir.Node, MemoryFormat]:
    """Choose each custom node's layout, and widen the convolutions that read padded costs."""
    layouts = dict.fromkeys(nodes, MemoryFormat.HWC)
    for node in nodes:
        result = node.outputs[0]
        if result.is_graph_output():
            continue
        uses = list(result.uses())
        if node.op_type in ("Warp", "ComposeFlowWarp") and all(
            reader in layouts for reader, _ in uses
        ):
            layouts[node] |= MemoryFormat.private(len(node.inputs))
            for reader, at in uses:
                layouts[reader] |= MemoryFormat.private(at)
        elif node.op_type == "Correlation" and all(_can_widen(*use) for use in uses):
            layouts[node] |= MemoryFormat.PADDED_COSTS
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
    """Pad a copy of the weights with zeros; another convolution may share the original."""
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
    """Return the constant weights, or None if they are computed, as quantised ones are."""
    value = convolution.inputs[1]
    return ir.convenience.get_const_tensor(value) if value else None
