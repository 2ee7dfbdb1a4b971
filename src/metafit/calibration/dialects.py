"""The 8-bit types and Q/DQ placement that each back end needs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnxruntime.quantization.quant_utils import compute_scale_zp

from metafit.backends import BACKENDS, BackendName, Precision
from metafit.calibration.layers import Layer
from metafit.calibration.ranges import Span

INT8, UINT8, FP8 = ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.FLOAT8E4M3FN
_LIMITS = {INT8: (-127, 127), UINT8: (0, 255), FP8: (-448, 448)}
_SMALLEST_HALF = 2.0**-14  # TensorRT multiplies by a scale's reciprocal, which must fit FP16 too


@dataclass(frozen=True)
class Grid:
    """The values that 8 bits stand for: (level − zero) × scale."""

    dtype: ir.DataType
    scale: float
    zero: int = 0

    def rounded(self, values: NDArray[Any]) -> NDArray[Any]:
        scale = np.float32(self.scale)
        return np.asarray(nearest_level(values / scale, self.dtype, self.zero) * scale)


@dataclass(frozen=True)
class Dialect:
    """One back end's rules for a quantised graph."""

    activations: ir.DataType
    weights: ir.DataType
    half: bool = False
    """Whatever is not quantised is FP16, the scales too."""
    saturates: bool = False
    """The processor may add two neighbouring products in 16 bits, as x86 without VNNI does."""
    residuals: bool = False
    """An addition fuses into the convolution before it only if its other operand is quantised."""
    results: bool = False
    """The 8-bit kernel needs a quantised result and an integer bias."""
    channel_multiple: int = 1

    def takes(self, layer: Layer) -> bool:
        return all(width % self.channel_multiple == 0 for width in layer.weight.shape[:2])

    def grid(self, span: Span) -> Grid:
        low, high = np.float32(span[0]), np.float32(span[1])
        if self.activations != UINT8:
            scale = float(self.scale(max(-low, high), self.activations))
            return Grid(self.activations, max(scale, _SMALLEST_HALF))
        levels = np.array(_LIMITS[UINT8], np.uint8)
        zero, step = compute_scale_zp(np.array(low), np.array(high), *levels)
        return Grid(UINT8, float(step), int(zero))

    def scale(self, largest: Any, dtype: ir.DataType) -> NDArray[np.float32]:
        """Compute a symmetric grid's scale, already rounded to FP16 if it is stored so."""
        scale = np.asarray(largest / _LIMITS[dtype][1])
        if self.half:
            scale = np.nextafter(scale.astype(np.float16), np.float16(np.inf))
        return scale.astype(np.float32)


def nearest_level(values: NDArray[Any], dtype: ir.DataType, zero: int = 0) -> NDArray[Any]:
    """Round to the nearest level of `dtype`, as floats counted from `zero`."""
    lowest, highest = _LIMITS[dtype]
    values = values.clip(lowest - zero, highest - zero)
    return values.astype(FP8.numpy()).astype(np.float32) if dtype == FP8 else np.rint(values)


def choose_dialect(backend: BackendName, precision: Precision) -> Dialect:
    if precision == "fp8":
        return Dialect(FP8, FP8, half=True, residuals=True, channel_multiple=16)
    if BACKENDS[backend].builds_engines:
        return Dialect(INT8, INT8, half=True, residuals=True)
    return Dialect(UINT8, INT8, saturates=True, results=BACKENDS[backend].quantises_results)
