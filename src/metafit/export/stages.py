"""Cutting a graph into stages by what each node depends on, and letting it take a batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from metafit.bundle.manifest import CHECKSUM, TensorSpec
from metafit.bundle.signature import Cut
from metafit.graphs.nodes import (
    TO_FIRST,
    TO_LAST,
    Editor,
    attribute,
    constant,
    nodes_of,
    operands,
    photo_sources,
    shape,
    signature_of,
    tidy,
    upstream,
)

_NARROWEST_FEATURE_MAP = 8


@dataclass(frozen=True)
class StageGraph:
    name: str
    model: ir.Model
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


def cut_into_stages(model: ir.Model, *, channels_last: bool) -> list[StageGraph]:
    """Cut a model into the stages that its signature lists.

    With `channels_last`, feature maps cross between stages in the layout that convolutions on
    most devices use, so that neither side reorders them.
    """
    graph, signature = model.graph, signature_of(model.graph)
    stage_of, results = assign_stages(graph), {*signature.results, CHECKSUM}
    named = set(graph.outputs)
    crossing = dict.fromkeys(
        value
        for node in graph
        for value in operands(node)
        if stage_of.get(value.producer(), stage_of.get(node)) != stage_of.get(node)
    )
    for index, value in enumerate(value for value in crossing if value not in named):
        value.name = f"{stage_of[value.producer()]}_extra_{index}"
    flipped = {
        value.name
        for value in crossing
        if channels_last and value.name not in results and _is_feature_map(value)
    }
    exposed = [*crossing, *(v for v in graph.outputs if v.name in results and v not in crossing)]

    stages = []
    for name in (cut.stage for cut in signature.cuts):
        outputs = [value for value in exposed if stage_of[value.producer()] == name]
        inputs = [
            value
            for value in (*graph.inputs, *crossing)
            if value not in outputs and any(stage_of.get(use.node) == name for use in value.uses())
        ]
        stage = ir.Model(
            ir.convenience.extract(graph, inputs, outputs),
            ir_version=model.ir_version,
            producer_name="metafit",
        )
        stage.graph.name = name
        _flip_to_channels_last(stage, flipped)
        stages.append(
            StageGraph(
                name,
                stage,
                tuple(_spec(value, value.name in flipped) for value in stage.graph.inputs),
                tuple(_spec(value, value.name in flipped) for value in stage.graph.outputs),
            )
        )
    return stages


def stage_checksum(cut: Cut) -> str:
    return f"{cut.stage}_{CHECKSUM}"


def assign_stages(graph: ir.Graph) -> dict[ir.Node | None, str]:
    """Each node's stage. Nodes of constants alone have none: they go wherever they are read."""
    cuts, sources = signature_of(graph).cuts, photo_sources(graph)
    needed = {
        cut: upstream(x for x in graph.outputs if x.name in (*cut.makes, stage_checksum(cut)))
        for cut in cuts
    }
    order = [cut.stage for cut in cuts]
    stage_of: dict[ir.Node | None, str] = {}
    for node in reversed(graph):
        photos = sources[node.outputs[0]]
        if photos and _follows_its_reader(node):
            stage_of[node] = min((stage_of[user] for user in node.successors()), key=order.index)
        elif photos:
            taking = (cut for cut in cuts if photos == {cut.photo} or node in needed[cut])
            stage_of[node] = next(taking, cuts[-1]).stage
    return stage_of


def _is_feature_map(value: ir.Value) -> bool:
    return len(shape(value)) == 4 and shape(value)[1] >= _NARROWEST_FEATURE_MAP


def _follows_its_reader(node: ir.Node) -> bool:
    """Tell whether a Q/DQ node must join its reader's stage, in order to fuse with it.

    A CPU's unsigned bytes cross as they are: there the Q is part of the convolution before it.
    """
    [result, *_] = node.outputs
    if node.op_type == "QuantizeLinear":
        return result.dtype != ir.DataType.UINT8
    return node.op_type == "DequantizeLinear" and not result.is_graph_output()


def _flip_to_channels_last(model: ir.Model, names: set[str | None]) -> None:
    graph, editor = model.graph, Editor(model.graph)
    for index, old in enumerate(list(graph.inputs)):
        if old.name in names:
            batch, channels, height, width = shape(old)
            graph.inputs[index] = new = ir.val(
                old.name, old.dtype, [batch, height, width, channels]
            )
            old.replace_all_uses_with(editor.add("Transpose", new, perm=TO_FIRST))
    for index, old in enumerate(list(graph.outputs)):
        if old.name in names:
            graph.outputs[index] = new = editor.add("Transpose", old, perm=TO_LAST)
            old.name, new.name = new.name, old.name
    tidy(model)


def _spec(value: ir.Value, channels_last: bool) -> TensorSpec:
    assert value.dtype is not None
    dtype: Any = value.dtype.numpy().name
    return TensorSpec(str(value.name), dtype, shape(value)[1:], channels_last)


def with_dynamic_batch(model: ir.Model) -> None:
    """Name the first axis `batch`, and mend the nodes into which tracing wrote its size of 1.

    The batch is taken to stay in each tensor's first axis, alone or merged with the next ones. A
    network that moves it elsewhere fails when a GPU's build or `onnx --dynamic-batch` runs a batch.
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
    for node in graph:
        for value in (value for value in node.outputs if not value.is_graph_output()):
            is_map = node.op_type in ("Conv", "ConvTranspose")  # `fuse_layers` reads their sizes.
            value.shape = ir.Shape([None, *shape(value)[1:]]) if is_map else None


def _with_batch_of(editor: Editor, tensor: ir.Value, dims: np.ndarray) -> ir.Value:
    return editor.add("Concat", editor.add("Shape", tensor, end=1), dims[1:], axis=0)
