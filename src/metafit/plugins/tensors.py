"""Descriptions of device tensors, and the types and shapes that each operation takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntFlag, StrEnum
from typing import NamedTuple

from metafit.errors import InputError

RADIUS = 3
SPAN = 2 * RADIUS + 1
DISPLACEMENTS = SPAN * SPAN

ITEM_BYTES = {"float16": 2, "float32": 4}


class Operation(StrEnum):
    """A kernel's operation: it reads two tensors and one number, and writes a third tensor."""

    CORRELATION = "correlation"  # a, b, negative slope
    GRADIENT = "gradient"  # the correlation's gradient, then b and 0 for a's, or a and 1 for b's
    WARP = "warp"  # features, flow, `Sampling`
    COMPOSE_FLOW = "compose_flow"  # flow, offset, `Sampling`; its padding is always the border
    COMPOSE_WARP = "compose_warp"  # as WARP, with a `Step` that the flow takes first


class Sampling(IntFlag):
    """The option of the operations that sample. With no flag: aligned corners, border padding."""

    ZERO_PADDING = 1
    UNALIGNED = 2

    @classmethod
    def of(cls, *, zero_padding: bool = False, align_corners: bool = True) -> "Sampling":
        return cls(cls.ZERO_PADDING * zero_padding | cls.UNALIGNED * (not align_corners))


@dataclass(frozen=True)
class DeviceTensor:
    """Dense device memory of logical shape N × C × H × W.

    With `pitch` 0 it is planar. Otherwise it is channels-last and a pixel takes `pitch` elements.
    The padding after a pixel's C channels may hold anything in an input, and is zeroed in a result.
    """

    pointer: int
    shape: tuple[int, ...]
    dtype: str
    pitch: int = 0

    @property
    def stored_channels(self) -> int:
        return self.pitch or self.shape[1]

    @property
    def is_vectorised(self) -> bool:
        """Whether it is channels-last with every pixel on a 16-byte boundary."""
        pixel_bytes = self.pitch * ITEM_BYTES[self.dtype]
        return self.pitch > 0 and self.pointer % 16 == 0 and pixel_bytes % 16 == 0


class Step(NamedTuple):
    """COMPOSE_WARP's extra tensors: the offset to compose the flow with, and the resulting flow.

    If `flow` is twice the size, it is upsampled bilinearly, always with corners not aligned.
    """

    offset: DeviceTensor
    flow: DeviceTensor


def supported_types(operation: Operation) -> list[tuple[str, ...]]:
    """List the allowed types of the inputs and then the results. Any layout is allowed."""
    if operation is Operation.COMPOSE_WARP:
        return [(t, "float32", offset, t, "float32") for t in ITEM_BYTES for offset in ITEM_BYTES]
    if operation is Operation.WARP:
        return [(dtype, "float32", dtype) for dtype in ITEM_BYTES]
    if operation is Operation.COMPOSE_FLOW:
        return [("float32", dtype, "float32") for dtype in ITEM_BYTES]
    return [(dtype, dtype, dtype) for dtype in ITEM_BYTES]


def result_shape(
    operation: Operation, first: Sequence[int], second: Sequence[int]
) -> tuple[int, ...]:
    """Return the result's shape for inputs of these shapes, or raise InputError.

    A step may double the height and width.
    """
    first, second = tuple(first), tuple(second)
    if len(first) == len(second) == 4 and min(*first[1:], *second[1:]) > 0:
        batch, channels, *size = first
        match operation:
            case Operation.CORRELATION if first == second:
                return (batch, DISPLACEMENTS, *size)
            case Operation.GRADIENT if first == (second[0], DISPLACEMENTS, *second[2:]):
                return second
            case Operation.WARP | Operation.COMPOSE_WARP if second[:2] == (batch, 2):
                return (batch, channels, *second[2:])
            case Operation.COMPOSE_FLOW if first == second and channels == 2:
                return first
    raise InputError(f"{operation} takes {_SHAPES[operation]}, but got {first} and {second}.")


_SHAPES = {
    Operation.CORRELATION: "two tensors of one shape N × C × H × W",
    Operation.GRADIENT: "tensors of shapes N × 49 × H × W and N × C × H × W",
    Operation.WARP: "features of shape N × C × H × W and a flow of shape N × 2 × H' × W'",
    Operation.COMPOSE_FLOW: "two tensors of one shape N × 2 × H × W",
}
_SHAPES[Operation.COMPOSE_WARP] = _SHAPES[Operation.WARP]

# Coordinates are computed in FP32, which counts exactly up to here.
_MAX_EXTENT = 2**24


def check(
    operation: Operation,
    first: DeviceTensor,
    second: DeviceTensor,
    result: DeviceTensor,
    step: Step | None = None,
) -> None:
    """Raise InputError unless the kernels can take these tensors."""
    if (step is None) == (operation is Operation.COMPOSE_WARP):
        raise InputError(f"{operation} takes {'no' if step else 'a'} step.")
    if step:
        check(Operation.COMPOSE_FLOW, second, step.offset, second)
        check(Operation.WARP, first, step.flow, result)
        batch, _, height, width = second.shape
        if step.flow.shape not in (second.shape, (batch, 2, 2 * height, 2 * width)):
            raise InputError(
                f"A step keeps or doubles a flow of shape {second.shape}, "
                f"but its result has {step.flow.shape}."
            )
        return
    types = (first.dtype, second.dtype, result.dtype)
    if types not in supported_types(operation):
        raise InputError(f"{operation} takes types {supported_types(operation)}, but got {types}.")
    shape = result_shape(operation, first.shape, second.shape)
    if tuple(result.shape) != shape:
        raise InputError(f"{operation} gives shape {shape}, but the result has {result.shape}.")
    for tensor in (first, second, result):
        if tensor.stored_channels < tensor.shape[1]:
            raise InputError(f"A pitch of {tensor.pitch} cannot hold {tensor.shape[1]} channels.")
        if max(tensor.pitch, *tensor.shape) > _MAX_EXTENT:
            raise InputError(f"{operation} takes no axis over {_MAX_EXTENT}: got {tensor.shape}.")
        if tensor.pointer % ITEM_BYTES[tensor.dtype]:
            raise InputError(f"The address {tensor.pointer:#x} is not aligned for {tensor.dtype}.")
