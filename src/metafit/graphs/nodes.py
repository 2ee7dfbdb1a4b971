"""Reading and editing an ONNX graph in which every value has a type and a static shape."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common as passes

from metafit.bundle.signature import Signature
from metafit.files import from_json, to_json

OPSET = 18  # from 20 on, TensorRT silently reads a bilinear GridSample as nearest
DOMAIN = "metafit"
UPSAMPLED_CONV = "UpsampledConv"
"""Nearest 2× upsampling and a 3×3 convolution, as one node, which each back end lowers."""
CONVOLUTIONS = ("Conv", "ConvTranspose", UPSAMPLED_CONV)
TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]

SIGNATURE_KEY = "metafit.signature"

Operand = ir.Value | NDArray[Any] | None


def constant(value: ir.Value | None) -> NDArray[Any] | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def shape(value: ir.Value) -> tuple[int, ...]:
    assert value.shape is not None, value
    return value.shape.numpy()


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def attribute(node: ir.Node, name: str, default: Any) -> Any:
    value = node.attributes[name].value if name in node.attributes else default
    return list(value) if isinstance(value, tuple) else value


def nodes_of(graph: ir.Graph, *op_types: str) -> list[ir.Node]:
    return [node for node in graph if node.op_type in op_types]


def made_by(value: ir.Value, op_type: str) -> ir.Node | None:
    node = value.producer()
    return node if node is not None and node.op_type == op_type else None


def only_feeds(value: ir.Value, node: ir.Node) -> bool:
    return not value.is_graph_output() and all(use.node is node for use in value.uses())


def upstream(
    values: Iterable[ir.Value], stop: Callable[[ir.Node], bool] = lambda _: False
) -> set[ir.Node]:
    """Find the nodes that `values` depend on, stopping short of those for which `stop` holds."""
    found: set[ir.Node] = set()
    pending = list(values)
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in found and not stop(node):
            found.add(node)
            pending += operands(node)
    return found


def set_signature(graph: ir.Graph, signature: Signature) -> None:
    """Store the signature in the graph's metadata, where any pass can read it."""
    graph.metadata_props[SIGNATURE_KEY] = to_json(signature, indent=None).decode().strip()


def signature_of(graph: ir.Graph) -> Signature:
    return from_json(Signature, json.loads(graph.metadata_props[SIGNATURE_KEY]))


def photo_sources(graph: ir.Graph) -> defaultdict[ir.Value, frozenset[str]]:
    """Map each value to the photos that it depends on."""
    photo = {name: x.photo for x in signature_of(graph).inputs for name in (x.name, x.pixels)}
    sources: defaultdict[ir.Value, frozenset[str]] = defaultdict(frozenset)
    for value in graph.inputs:
        sources[value] = frozenset([photo[str(value.name)]])
    for node in graph:
        for output in node.outputs:
            sources[output] = frozenset().union(*(sources[value] for value in operands(node)))
    return sources


class Editor:
    """Adds nodes to a graph, inferring each result's type and shape. `tidy` puts them in order."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._replaced = 0

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Replace a value, and count that as one match of a rewrite."""
        replace(old, new)
        self._replaced += 1

    def finish(self, model: ir.Model) -> int:
        """Tidy the model, and return the number of matches."""
        tidy(model)
        return self._replaced

    def add(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        node = ir.node(op_type, [self._value(x) for x in inputs], attributes)
        self._graph.append(node)
        values = {str(value.name): value for value in operands(node)}
        [inferred] = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(op_type, OPSET),
            ir.serde.serialize_node(node),
            {name: _type_proto(value) for name, value in values.items()},
            {
                name: ir.serde.serialize_tensor(value.const_value)
                for name, value in values.items()
                if value.const_value is not None and value.const_value.size <= 8
            },
        ).values()
        result = node.outputs[0]
        result.type = ir.serde.deserialize_type_proto_for_type(inferred)
        result.shape = ir.serde.deserialize_type_proto_for_shape(inferred)
        return result

    def add_like(
        self, like: ir.Value, op_type: str, *inputs: Operand, domain: str = "", **attributes: Any
    ) -> ir.Value:
        """Add a node whose result ONNX cannot infer, giving it `like`'s type and shape."""
        [result] = self.add_like_each([like], op_type, *inputs, domain=domain, **attributes)
        return result

    def add_like_each(
        self,
        likes: Sequence[ir.Value],
        op_type: str,
        *inputs: Operand,
        domain: str = "",
        **attributes: Any,
    ) -> Sequence[ir.Value]:
        values = [self._value(operand) for operand in inputs]
        node = ir.node(op_type, values, attributes, domain=domain, num_outputs=len(likes))
        for result, like in zip(node.outputs, likes, strict=True):
            assert like.dtype is not None
            result.type, result.shape = ir.TensorType(like.dtype), ir.Shape(shape(like))
        self._graph.append(node)
        return node.outputs

    def initializer(self, array: NDArray[Any]) -> ir.Value:
        name, suffix = "constant", len(self._graph.initializers)
        while f"{name}_{suffix}" in self._graph.initializers:
            suffix += 1
        tensor = ir.Tensor(np.asarray(array, order="C"), name=f"{name}_{suffix}")
        value = ir.val(tensor.name, tensor.dtype, array.shape, const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def _value(self, operand: Operand) -> ir.Value | None:
        return self.initializer(operand) if isinstance(operand, np.ndarray) else operand


def replace(old: ir.Value, new: ir.Value) -> None:
    """Make everything that read `old` read `new`, which takes over its name.

    The new nodes inherit the old node's metadata, such as a mark to stay in FP32.
    """
    if (producer := old.producer()) and producer.metadata_props:
        for node in upstream([new]) - upstream([old]):
            node.metadata_props.update(producer.metadata_props)
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    old.name, new.name = new.name, old.name


def tidy(model: ir.Model) -> None:
    """Sort the nodes, drop what nothing reads, and make the names unique."""
    model.graph.sort()
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)


def keep_outputs(model: ir.Model, names: Iterable[str]) -> None:
    outputs = {value.name: value for value in model.graph.outputs}
    model.graph.outputs[:] = [outputs[name] for name in names]
    tidy(model)


def serialise(model: ir.Model) -> bytes:
    content: bytes = ir.to_proto(model).SerializeToString()
    return content


def _type_proto(value: ir.Value) -> onnx.TypeProto:
    assert value.dtype is not None, value
    return onnx.helper.make_tensor_type_proto(value.dtype, shape(value))


# Along one axis a small pixel reaches four outputs; row i sums the taps through which it meets i.
_TAPS = np.array([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]], np.float32)


def transposed_weight(weight: NDArray[Any]) -> NDArray[Any]:
    """Turn an `UpsampledConv`'s O × I × 3 × 3 weight into a ConvTranspose's I × O × 4 × 4."""
    return np.asarray(_TAPS @ weight.swapaxes(0, 1) @ _TAPS.T)
