"""Makes sure that TensorRT-RTX hands the plugins dense tensors.

To save a copy, it may make a plugin's tensor a view into a concatenation. A plugin is never told
the strides, so the picture would be wrong. We read them in the builder's list of layers, and put
a copy between the plugin and each tensor that has gaps.
"""

import re
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from metafit.errors import BuildError
from metafit.plugins.tensorrt import library

_TENSOR = re.compile(r"Dimensions: \[([-\d,]+)\], Strides: \[([-\d,]+)\]")
_COPY = "dense_copy"


def copy_strided_tensors(nodes: Sequence[ir.Node], layers: str) -> bool:
    """Insert copies where `layers` lists gaps, and return whether the engine must be rebuilt."""
    changed = False
    for node in nodes:
        listings = _listings(node, layers)
        if not listings and not library.is_rtx():
            continue  # TensorRT runs a plugin as a layer of its own, and lists it in other words.
        copied = node.meta.setdefault(_COPY, set())
        for at in range(len(_tensors(node))):
            if listings and all(_is_dense(*tensors[at]) for tensors in listings):
                continue
            if at not in copied:
                _insert_copy(node, at)
                copied.add(at)
                changed = True
            elif listings:
                raise BuildError(
                    f"{library.loaded_name()} gives the {node.op_type} plugin {node.name!r} a "
                    "tensor with gaps, which it would misread; try another version"
                )
    return changed


def _listings(node: ir.Node, layers: str) -> list[list[tuple[str, str]]]:
    """Find the extents and strides of the node's tensors in each optimisation profile."""
    lines = (
        line
        for line in layers.splitlines()
        if "LayerType: custom_layer" in line and f"[ONNX Layer: {node.name}]" in line
    )
    return [found for found in map(_TENSOR.findall, lines) if len(found) == len(_tensors(node))]


def _tensors(node: ir.Node) -> list[ir.Value | None]:
    return [*node.inputs, *node.outputs]


def _is_dense(extents: str, strides: str) -> bool:
    axes = zip(map(int, strides.split(",")), map(int, extents.split(",")), strict=True)
    expected = 1
    for stride, extent in sorted(axes):
        if extent != 1:
            if stride != expected:
                return False
            expected *= extent  # Only the outermost, the batch, may be -1.
    return True


def _insert_copy(node: ir.Node, at: int) -> None:
    """Copy a tensor through max(x, -infinity), since the builder would remove an Identity."""
    graph, value = node.graph, _tensors(node)[at]
    assert graph is not None
    assert value is not None
    is_result = at >= len(node.inputs)
    readers = list(value.uses()) if is_result else [(node, at)]
    lowest = ir.node("Constant", [], {"value": ir.tensor(np.array(-np.inf, np.float32))})
    typed = ir.node("CastLike", [lowest.outputs[0], value])
    copy = ir.node("Max", [value, typed.outputs[0]])
    for step in (lowest, typed, copy):
        step.name = step.outputs[0].name = f"{node.name}/{_COPY}_{at}/{step.op_type}"
    (graph.insert_after if is_result else graph.insert_before)(node, [lowest, typed, copy])
    for reader, index in readers:
        reader.replace_input_with(index, copy.outputs[0])
