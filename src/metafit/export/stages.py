"""Cutting the graph into stages by what each node depends on."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from metafit.export.graph import Editor, operands, shape, tidy, upstream
from metafit.export.sources import photo_sources
from metafit.manifest import TensorSpec

STAGES = ("person", "garment", "warp", "generate")
WARP_RESULTS = ("flow", "warped_garment", "warped_mask", "flow_checksum")
RESULTS = (*WARP_RESULTS, "tryon", "blend_mask", "picture", "checksum")

_NARROWEST_FEATURE_MAP = 8


@dataclass(frozen=True)
class StageGraph:
    name: str
    model: ir.Model
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


def cut_into_stages(model: ir.Model, *, channels_last: bool) -> list[StageGraph]:
    """Whatever depends on one photo is its encoder; the rest is `warp`, then `generate`.

    With `channels_last`, feature maps cross between stages in the layout that convolutions on
    most devices use, so that neither side reorders them.
    """
    graph = model.graph
    stage_of = _assign(graph)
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
        if channels_last and shape(value)[1] >= _NARROWEST_FEATURE_MAP
    }
    exposed = [*crossing, *(v for v in graph.outputs if v.name in RESULTS and v not in crossing)]

    stages = []
    for name in STAGES:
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


def with_dynamic_batch(model: ir.Model) -> None:
    """Name the first axis `batch`. No node's operands mention its size, so labels are enough."""
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.shape = ir.Shape(["batch", *shape(value)[1:]])
    for node in model.graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None


def _assign(graph: ir.Graph) -> dict[ir.Node | None, str]:
    """Each node's stage. Nodes of constants alone have none: they go wherever they are read."""
    sources = photo_sources(graph)
    warp = upstream(value for value in graph.outputs if value.name in WARP_RESULTS)
    stage_of: dict[ir.Node | None, str] = {}
    for node in reversed(graph):
        photos = sources[node.outputs[0]]
        if photos and _follows_its_reader(node):
            stage_of[node] = min((stage_of[user] for user in node.successors()), key=STAGES.index)
        elif len(photos) == 1:
            [stage_of[node]] = photos
        elif photos:
            stage_of[node] = "warp" if node in warp else "generate"
    return stage_of


def _follows_its_reader(node: ir.Node) -> bool:
    """Q/DQ nodes fuse only with a reader in their own stage.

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
            old.replace_all_uses_with(editor.add("Transpose", new, perm=[0, 3, 1, 2]))
    for index, old in enumerate(list(graph.outputs)):
        if old.name in names:
            graph.outputs[index] = new = editor.add("Transpose", old, perm=[0, 2, 3, 1])
            old.name, new.name = new.name, old.name
    tidy(model)


def _spec(value: ir.Value, channels_last: bool) -> TensorSpec:
    assert value.dtype is not None
    dtype: Any = value.dtype.numpy().name
    return TensorSpec(str(value.name), dtype, shape(value)[1:], channels_last)
