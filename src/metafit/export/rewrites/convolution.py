"""A view of a convolution node, for the rewrites that change its weights."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from metafit.graphs.nodes import (
    UPSAMPLED_CONV,
    Editor,
    attribute,
    constant,
    made_by,
    operands,
    shape,
)


@dataclass(frozen=True)
class Convolution:
    """An ungrouped 2-D convolution with constant weights."""

    node: ir.Node
    source: ir.Value
    weight: NDArray[Any]
    bias: NDArray[Any]
    strides: list[int]
    pads: list[int]
    dilations: list[int]

    @classmethod
    def of(cls, node: ir.Node | None, *, upsampled: bool = False) -> Self | None:
        """View a node that is such a Conv or, with `upsampled`, an UpsampledConv; else None."""
        if node is None or node.op_type not in ("Conv", upsampled and UPSAMPLED_CONV):
            return None
        source, *parameters = operands(node)
        weight, *bias = map(constant, parameters)
        plain = (
            attribute(node, "group", 1) == 1 and attribute(node, "auto_pad", "NOTSET") == "NOTSET"
        )
        if not plain or weight is None or weight.ndim != 4 or any(b is None for b in bias):
            return None
        return cls(
            node,
            source,
            weight,
            np.asarray(bias[0]) if bias else np.zeros(len(weight), weight.dtype),
            attribute(node, "strides", [1, 1]),
            attribute(node, "pads", [int(node.op_type == UPSAMPLED_CONV)] * 4),
            attribute(node, "dilations", [1, 1]),
        )

    @property
    def result(self) -> ir.Value:
        return self.node.outputs[0]

    def keeps_size(self, kernel: int) -> bool:
        """Whether this is a `kernel` × `kernel` convolution, stride 1, padded with zeros."""
        return (
            self.weight.shape[2:] == (kernel, kernel)
            and self.strides == self.dilations == [1, 1]
            and self.pads == [kernel // 2] * 4
        )

    def again(
        self, editor: Editor, source: ir.Value, weight: NDArray[Any], bias: NDArray[Any] | None
    ) -> ir.Value:
        """Add a convolution of this geometry on other operands."""
        parameters = [weight] if bias is None else [weight, bias]
        return editor.add(
            "Conv",
            source,
            *(array.astype(np.float32, copy=False) for array in parameters),
            kernel_shape=list(weight.shape[2:]),
            strides=self.strides,
            pads=self.pads,
            dilations=self.dilations,
        )


def doubled_from(value: ir.Value) -> ir.Value | None:
    """The map of which `value` is the nearest-neighbour 2× upsampling, if it is one."""
    resize = made_by(value, "Resize")
    if resize is None or attribute(resize, "mode", "nearest") != "nearest":
        return None
    source = operands(resize)[0]
    batch, channels, height, width = shape(source)
    convention = (
        attribute(resize, "coordinate_transformation_mode", "half_pixel"),
        attribute(resize, "nearest_mode", "round_prefer_floor"),
    )
    doubles = shape(value) == (batch, channels, 2 * height, 2 * width)
    return source if doubles and convention == ("asymmetric", "floor") else None
