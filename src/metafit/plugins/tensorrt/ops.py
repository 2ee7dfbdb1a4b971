"""The custom ONNX nodes, for the Python plugins and the C++ ones alike."""

from dataclasses import dataclass
from typing import Literal

from metafit.plugins.tensors import Operation

NAMESPACE = "metafit"
VERSION = "1"


@dataclass(frozen=True)
class Attribute:
    """A node's one number, which the engine stores and the kernel gets as its option."""

    name: str
    dtype: Literal["float32", "int32"]
    default: float


@dataclass(frozen=True)
class Op:
    name: str
    operation: Operation
    attribute: Attribute | None
    typed_by: int
    """The input that may be FP16 or FP32."""


OPS = {
    op.name: op
    for op in [
        Op("Correlation", Operation.CORRELATION, Attribute("negative_slope", "float32", 1), 0),
        Op("Warp", Operation.WARP, Attribute("zero_padding", "int32", 0), 0),
        Op("ComposeFlow", Operation.COMPOSE_FLOW, None, 1),
    ]
}
