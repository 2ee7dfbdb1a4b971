"""The host's side of kernels/convolution.cu: packing a layer's weights, and choosing its tile."""

import ctypes
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from metafit.errors import InputError
from metafit.plugins.plan import Kernel, TensorArgument, tensor_argument
from metafit.plugins.tensors import DeviceTensor

CHUNK = 8
"""The channels in 16 bytes. A pixel takes a whole number of chunks."""
_GROUP, _STRIP, _STEP = 32, 8, 32  # Filters, pixels, and weights of a filter, taken at a time.


@dataclass(frozen=True)
class Layer:
    """A square convolution, plus any residual, then a leaky ReLU of `slope`; 1 is none.

    Its optional second result is the first, scaled and shifted by channel, then a leaky ReLU too.
    """

    filters: int
    size: int
    stride: int = 1
    padding: int = 0
    doubles: bool = False
    """Whether it is a transposed 4×4 convolution of stride 2, given as size 2 and padding 1."""
    slope: float = 1
    normalised_slope: float = 1

    def result_shape(self, source: tuple[int, ...]) -> tuple[int, ...]:
        batch, _, *sides = source
        if self.doubles:
            return (batch, self.filters, *(2 * side for side in sides))
        reach = 2 * self.padding - self.size
        return (batch, self.filters, *((side + reach) // self.stride + 1 for side in sides))


def pack(weight: NDArray[Any], terms: NDArray[Any], *, doubles: bool) -> NDArray[np.uint8]:
    """Lay out a weight as ONNX holds it, and rows of bias, scale and shift, for the kernel."""
    phases = weight[None]
    if doubles:
        flipped = weight.swapaxes(0, 1)[..., ::-1, ::-1]
        phases = np.stack([flipped[..., y::2, x::2] for y, x in np.ndindex(2, 2)])
    rows = _padded(_padded(phases.transpose(0, 1, 3, 4, 2), 4, CHUNK), 1, _GROUP)
    rows = _padded(rows.reshape(*rows.shape[:2], -1), 2, _STEP).astype(np.float16)
    # A filter is (group, lane / 4, mma, row / 8); a weight is (step, lane % 4, half, register, 2).
    split = rows.reshape(-1, 8, 2, 2, rows.shape[2] // _STEP, 4, 2, 2, 2)
    fragments = split.transpose(0, 4, 6, 2, 1, 5, 7, 3, 8)
    quads = _padded(terms, 1, _GROUP).astype(np.float32).reshape(3, -1, 4).swapaxes(0, 1)
    return np.concatenate([part.flatten().view(np.uint8) for part in (fragments, quads)])


def _padded(array: NDArray[Any], axis: int, multiple: int) -> NDArray[Any]:
    sides = [(0, -size % multiple * (at == axis)) for at, size in enumerate(array.shape)]
    return np.pad(array, sides)


class Tile(NamedTuple):
    """The parameters of `convolve` in the kernel's source."""

    groups: int
    strips: int
    teams: int
    shares: int
    stages: int

    @property
    def kernel(self) -> Kernel:
        name, warps = "_".join(["convolution", *map(str, self)]), self.teams * self.shares
        filters, pixels = self.groups * _GROUP, self.strips * _STRIP
        shared_bytes = 4 * warps * filters * pixels * (self.shares > 1)
        tile = (filters, 1, self.teams * pixels)
        return Kernel(name, "convolution.cu", 32 * warps, shared_bytes, tile)

    def blocks(self, layer: Layer, result: DeviceTensor) -> int:
        batch, _, height, width = result.shape
        (filters, _, pixels), phases = self.kernel.tile, 4 if layer.doubles else 1
        return (
            phases * -(-layer.filters // filters) * -(-batch * height * width // phases // pixels)
        )


TILES = [
    Tile(2, 4, 4, 1, 2),
    Tile(2, 4, 1, 4, 2),
    Tile(1, 4, 1, 8, 2),
    Tile(1, 2, 1, 16, 2),
    Tile(1, 1, 1, 16, 3),
]
"""From the largest to the smallest."""


def choose(layer: Layer, result: DeviceTensor, multiprocessors: int) -> Tile:
    """Pick the largest tile that gives two in three multiprocessors a block, or the smallest."""
    tiles = [tile for tile in TILES if -(-layer.filters // _GROUP) % tile.groups == 0]
    return next((t for t in tiles if 1.5 * t.blocks(layer, result) >= multiprocessors), tiles[-1])


class LayerArgument(ctypes.Structure):
    """`Layer` of kernels/convolution.cu."""

    _fields_ = (
        *((name, TensorArgument) for name in ("source", "residual", "result", "normalised")),
        ("parameters", ctypes.c_void_p),
        *((name, ctypes.c_int) for name in ("size", "stride", "padding", "doubles")),
        *((name, ctypes.c_float) for name in ("slope", "normalised_slope")),
    )


class Operands(NamedTuple):
    """A layer's FP16 tensors, channels-last in chunks. The source's padding must be finite."""

    source: DeviceTensor
    residual: DeviceTensor | None
    result: DeviceTensor
    normalised: DeviceTensor | None


def argument(layer: Layer, parameters: int, operands: Operands) -> LayerArgument:
    """Make the kernel's argument. `parameters` is the address of what `pack` made."""
    for tensor in filter(None, operands):
        batch, _, height, width = tensor.shape
        if batch * height * width * tensor.pitch > 2**30:  # The kernel's offsets have 32 bits.
            raise InputError(f"{tensor.shape} is too large for one convolution: split the batch.")
    return LayerArgument(
        *(tensor_argument(tensor) if tensor else TensorArgument() for tensor in operands),
        *(parameters, layer.size, layer.stride, layer.padding, layer.doubles),
        *(layer.slope, layer.normalised_slope),
    )
