"""FP16 in the graph's own types, with coordinates and the composite left in FP32."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from metafit.errors import BuildError
from metafit.graphs.nodes import (
    CONVOLUTIONS,
    Editor,
    attribute,
    constant,
    nodes_of,
    operands,
    replace,
    signature_of,
    tidy,
    upstream,
)

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16

_INDICES = (ir.DataType.INT32, ir.DataType.INT64)
_MARK = "metafit.precision"
TOUCHY = "metafit.touchy"

# Operands whose type is not the node's: None where either will do.
_OWN_TYPE = {("Warp", 1): FLOAT, ("Resize", 2): FLOAT, ("ComposeFlow", 1): None}
_OWN_TYPE["Cast", 0] = None
_WEIGHTED = (*CONVOLUTIONS, "MatMul", "Gemm", "QuantizeLinear", "DequantizeLinear")


def exact_nodes(graph: ir.Graph) -> set[ir.Node]:
    """The nodes between the last convolutions and a result, a sampling grid or an index.

    They are flows, grids and the composite: little work, and where rounding costs the most.
    """
    names = signature_of(graph).results
    results = [value for value in graph.outputs if value.name in names]
    grids = [operands(node)[1] for node in nodes_of(graph, "GridSample", "Warp")]
    casts = nodes_of(graph, "Cast")
    indices = [node.outputs[0] for node in casts if attribute(node, "to", None) in _INDICES]
    return upstream(results + grids + indices, stop=lambda node: node.op_type in CONVOLUTIONS)


def own_type(node: ir.Node, index: int) -> bool:
    """Whether this operand is left as it is when the node becomes FP16."""
    return (node.op_type, index) in _OWN_TYPE


def keep_in_fp32(node: ir.Node) -> None:
    """Mark a node to stay in FP32. Copies of the graph keep the mark."""
    node.metadata_props[_MARK] = "fp32"


def float_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Find the nodes that `convert_to_half` leaves in FP32."""
    marked = {node for node in graph if _MARK in node.metadata_props}
    return exact_nodes(graph) | set(nodes_of(graph, "GridSample")) | marked | _guards(graph)


def _guards(graph: ir.Graph) -> set[ir.Node]:
    """Find the nodes around an epsilon too small for FP16, as in x / sqrt(mean(x²) + 1e-8).

    That is the chain of nodes with one variable operand each, and the first after it with more.
    """

    def variables(node: ir.Node) -> set[ir.Value]:
        return {value for value in operands(node) if constant(value) is None}

    def is_tiny(array: NDArray[Any] | None) -> bool:
        if array is None or array.dtype != np.float32:
            return False
        return bool(0 < np.abs(array).max(initial=0) < np.finfo(np.float16).smallest_normal)

    found: set[ir.Node] = set()
    plain = [node for node in graph if node.op_type not in _WEIGHTED]
    for node in plain:
        tiny = any(is_tiny(constant(value)) for value in operands(node))
        if tiny:
            found |= upstream(
                node.outputs, lambda n: n.op_type in _WEIGHTED or len(variables(n)) > 1
            )
        if tiny or any(n in found and len(variables(n)) == 1 for n in node.predecessors()):
            found.add(node)
    return found


def convert_to_half(model: ir.Model) -> None:
    """Make every other node FP16; inputs and results stay FP32. Run `fuse_warps` first."""
    graph, editor = model.graph, Editor(model.graph)
    exact = float_nodes(graph)
    converted: dict[ir.Value, ir.Value] = {}

    def in_other_type(value: ir.Value) -> ir.Value:
        if (array := constant(value)) is None:
            return editor.add("Cast", value, to=HALF if value.dtype == FLOAT else FLOAT)
        if value.dtype == HALF:
            return editor.initializer(array.astype(np.float32))
        if (largest := np.abs(array).max()) > np.finfo(np.float16).max:
            raise BuildError(f"a weight of {largest:.3g} overflows FP16; use --precision fp32")
        return editor.initializer(array.astype(np.float16))

    for node in list(graph):
        dtype = FLOAT if node in exact else HALF
        for index, value in enumerate(node.inputs):
            wanted = _OWN_TYPE.get((node.op_type, index), dtype)
            if (
                value is not None
                and value.dtype in (FLOAT, HALF)
                and wanted not in (None, value.dtype)
            ):
                if value not in converted:
                    converted[value] = in_other_type(value)
                node.replace_input_with(index, converted[value])
        if node.op_type == "Cast" and node.outputs[0].dtype == FLOAT:
            node.attributes["to"] = ir.AttrInt64("to", dtype)
        for output in node.outputs:
            if output.dtype == FLOAT or (output.dtype == HALF and node.op_type != "Cast"):
                output.type = ir.TensorType(dtype)
    for index, old in enumerate(graph.outputs):
        if old.dtype == HALF and old.name in signature_of(graph).results:  # a convolution's
            graph.outputs[index] = new = editor.add("Cast", old, to=FLOAT)
            old.name, new.name = new.name, old.name
    tidy(model)


def emulate_half(model: ir.Model) -> None:
    """Rewrite an FP16 model for a CPU: FP32 arithmetic, rounded to FP16 after every FP16 node.

    Left to themselves, CPU runtimes widen such a model and drop the rounding in between.
    """
    graph, editor = model.graph, Editor(model.graph)
    for value in [*graph.inputs, *graph.initializers.values()]:
        if value.dtype == HALF:
            if (array := constant(value)) is not None:
                value.const_value = ir.Tensor(array.astype(np.float32), name=value.name)
            value.type = ir.TensorType(FLOAT)
    for node in list(graph):
        if node.op_type == "Cast" and node.outputs[0].dtype == HALF:
            node.attributes["to"] = ir.AttrInt64("to", FLOAT)
        for output in (value for value in node.outputs if value.dtype == HALF):
            output.type = ir.TensorType(FLOAT)
            if node.op_type == "DequantizeLinear":  # its reader works on the 8 bits themselves
                continue
            narrowed = editor.add("Cast", output, to=HALF)
            replace(output, editor.add("Cast", narrowed, to=FLOAT))
            narrowed.producer().replace_input_with(0, output)  # type: ignore[union-attr]
    tidy(model)
