"""The custom ONNX nodes, for the Python plugins and the C++ ones alike."""

from dataclasses import dataclass
from typing import Literal

from metafit.plugins.tensors import Operation

NAMESPACE = "metafit"
VERSION = "1"


@dataclass(frozen=True)
class Attribute:
    """A number that a node may carry, and that its engine stores."""

    name: str
    dtype: Literal["float32", "int32"]
    default: float


LAYOUT = Attribute("layout", "int32", 0)
"""The flags of `formats.Layout`, which the engine builder sets."""


@dataclass(frozen=True)
class Op:
    name: str
    operation: Operation
    option: Attribute | None
    """What the kernel gets as its option."""

    @property
    def attributes(self) -> tuple[Attribute, ...]:
        return (self.option, LAYOUT) if self.option else (LAYOUT,)


OPS = {
    op.name: op
    for op in [
        Op("Correlation", Operation.CORRELATION, Attribute("negative_slope", "float32", 1)),
        Op("Warp", Operation.WARP, Attribute("zero_padding", "int32", 0)),
        Op("ComposeFlow", Operation.COMPOSE_FLOW, None),
    ]
}
