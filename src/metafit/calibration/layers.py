"""The convolutions that may be quantised, and the tensors around them."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from metafit.export.precision import exact_nodes, float_nodes
from metafit.export.rewrites.upsampled_conv import TRANSPOSED
from metafit.graphs.nodes import (
    CONVOLUTIONS,
    UPSAMPLED_CONV,
    attribute,
    constant,
    made_by,
    nodes_of,
    only_feeds,
    operands,
    shape,
    signature_of,
    transposed_weight,
)

_FEWEST_CHANNELS = 8  # below it, 8-bit kernels mostly multiply padding
_ACTIVATIONS = ("Relu", "LeakyRelu")


@dataclass(frozen=True)
class Layer:
    """A named convolution node, with its weights and the tensors around it."""

    name: str
    node: ir.Node

    @property
    def transposed(self) -> bool:
        """An UpsampledConv is quantised as the transposed convolution that it equals."""
        return self.node.op_type != "Conv"

    @property
    def weight(self) -> NDArray[Any]:
        """Outputs × inputs × height × width, for a transposed convolution too."""
        weight = np.asarray(constant(self.node.inputs[1]))
        if self.node.op_type == UPSAMPLED_CONV:
            weight = transposed_weight(weight)
        return weight.swapaxes(0, 1) if self.transposed else weight

    @property
    def bias(self) -> NDArray[Any]:
        given = [np.asarray(constant(value)) for value in operands(self.node)[2:]]
        return given[0] if given else np.zeros(len(self.weight), np.float32)

    @property
    def source(self) -> ir.Value:
        return operands(self.node)[0]

    @property
    def result(self) -> ir.Value:
        """The output, taken after a ReLU that alone reads it: an unsigned range clips too."""
        output = self.node.outputs[0]
        relu = _sole_reader(output, "Relu")
        return relu.outputs[0] if relu else output

    @property
    def residual(self) -> tuple[ir.Node, int] | None:
        """The addition and its other operand, where convolution, addition and activation can fuse.

        Without an activation the sum is a float stream, which has to stay one.
        """
        output = self.node.outputs[0]
        add = _sole_reader(output, "Add")
        if add is None or _sole_reader(add.outputs[0], *_ACTIVATIONS) is None:
            return None
        index = 1 - operands(add).index(output)
        other = operands(add)[index]
        first_of_two = index == 1 or not made_by(other, "Conv")
        return (add, index) if first_of_two and constant(other) is None else None


def convolution_names(model: ir.Model, traced: ir.Model) -> dict[ir.Node, str]:
    """Name the convolutions of `model` after their weights in `traced`, before the rewrites."""
    original = {node.outputs[0].name: node for node in traced.graph}
    names = {node: _origin(node, original) for node in nodes_of(model.graph, *CONVOLUTIONS)}
    parts, seen = Counter(names.values()), Counter[str]()
    for node, name in names.items():
        seen[name] += 1
        names[node] = f"{name}#{seen[name]}" if parts[name] > 1 else name
    return names


def find_layers(model: ir.Model, traced: ir.Model) -> list[Layer]:
    """List the convolutions that 8-bit kernels can take without harm to a flow."""
    exact, in_fp32 = exact_nodes(model.graph), float_nodes(model.graph)
    layers = []
    for node, name in convolution_names(model, traced).items():
        layer = Layer(name, node)
        joined = made_by(layer.source, "Concat")  # it may hand a head the flow so far
        neighbours = [*node.successors(), *(joined or node).predecessors()]
        kept = node in in_fp32 or node.outputs[0].name in signature_of(model.graph).results
        if exact.isdisjoint(neighbours) and not kept and _is_plain(layer):
            layers.append(layer)
    return layers


def work(node: ir.Node) -> int:
    """A convolution's multiplications for one pair."""
    _, weight, *_ = operands(node)
    extents = shape(node.outputs[0] if node.op_type == "Conv" else operands(node)[0])[2:]
    taps = 16 if node.op_type == UPSAMPLED_CONV else int(np.prod(shape(weight)[2:]))
    return shape(weight)[0] * shape(weight)[1] * taps * int(np.prod(extents))


def tensors_around(layers: list[Layer]) -> dict[str, ir.Value]:
    """By name, every tensor that some target quantises."""
    names: dict[ir.Value, str] = {}
    for layer in layers:
        names.setdefault(layer.source, f"{layer.name}:input")
    for layer in layers:
        names.setdefault(layer.result, f"{layer.name}:output")
    for layer in layers:
        if layer.residual:
            add, index = layer.residual
            names.setdefault(operands(add)[index], f"{layer.name}:residual")
    return {name: value for value, name in names.items()}


def _is_plain(layer: Layer) -> bool:
    """Tell whether it is wide and ungrouped and, if transposed, doubles the map."""
    node = layer.node
    if any(constant(value) is None for value in operands(node)[1:]):
        return False
    doubled = shape(node.outputs[0])[2:] == tuple(2 * side for side in shape(layer.source)[2:])
    alike = all(attribute(node, name, TRANSPOSED[name]) == TRANSPOSED[name] for name in TRANSPOSED)
    return (
        attribute(node, "group", 1) == 1
        and layer.weight.ndim == 4
        and min(layer.weight.shape[:2]) >= _FEWEST_CHANNELS
        and (not layer.transposed or (doubled and alike and layer.weight.shape[2:] == (4, 4)))
    )


def _sole_reader(value: ir.Value, *op_types: str) -> ir.Node | None:
    readers = (node for node in value.consumers() if node.op_type in op_types)
    return next((node for node in readers if only_feeds(value, node)), None)


def _origin(node: ir.Node, original: dict[str | None, ir.Node]) -> str:
    """Find a rewritten convolution's original name, through an output that kept its own."""
    while node.outputs[0].name not in original:
        node = node.successors()[0]
    node = original[node.outputs[0].name]
    while node.op_type not in CONVOLUTIONS:
        node = node.predecessors()[0]
    return str(operands(node)[1].name).removesuffix(".weight")
