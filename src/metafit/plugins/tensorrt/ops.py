"""The custom ONNX nodes, for the Python plugins and the C++ ones alike."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from metafit.plugins.tensors import Operation, Sampling

NAMESPACE = "metafit"
VERSION = "1"


@dataclass(frozen=True)
class Attribute:
    """A number that a node may carry, and that its engine stores."""

    name: str
    dtype: Literal["float32", "int32"]
    default: float


# A default is what bundles from before the attribute existed mean, so it never changes.
NEGATIVE_SLOPE = Attribute("negative_slope", "float32", 1.0)
ZERO_PADDING = Attribute("zero_padding", "int32", 0)
ALIGN_CORNERS = Attribute("align_corners", "int32", 1)
DOUBLES = Attribute("doubles", "int32", 0)
LAYOUT = Attribute("layout", "int32", 0)
"""The flags of `formats.MemoryFormat`, which the engine builder sets."""


@dataclass(frozen=True)
class Op:
    name: str
    operation: Operation
    settings: tuple[Attribute, ...]
    """The attributes that decide what it computes."""
    inputs: int = 2
    outputs: int = 1

    @property
    def attributes(self) -> tuple[Attribute, ...]:
        return (*self.settings, LAYOUT)

    @property
    def defaults(self) -> dict[str, float]:
        return {attribute.name: attribute.default for attribute in self.attributes}

    def option(self, values: Mapping[str, float]) -> float:
        """Turn the attributes' values into the kernel's one numeric argument."""
        if self.operation is Operation.CORRELATION:
            return values[NEGATIVE_SLOPE.name]
        return Sampling.of(
            zero_padding=bool(values.get(ZERO_PADDING.name)),
            align_corners=bool(values[ALIGN_CORNERS.name]),
        )


OPS = {
    op.name: op
    for op in [
        Op("Correlation", Operation.CORRELATION, (NEGATIVE_SLOPE,)),
        Op("Warp", Operation.WARP, (ZERO_PADDING, ALIGN_CORNERS)),
        Op("ComposeFlow", Operation.COMPOSE_FLOW, (ALIGN_CORNERS,)),
        # From features, a flow and an offset to the warped features and the new flow.
        Op("ComposeFlowWarp", Operation.COMPOSE_WARP, (ZERO_PADDING, ALIGN_CORNERS, DOUBLES), 3, 2),
    ]
}
