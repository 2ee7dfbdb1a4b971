"""How each layer would be quantised, with its weights rounded so that their errors cancel."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from metafit.calibration.dialects import FP8, Dialect, Grid, nearest_level
from metafit.calibration.layers import Layer
from metafit.calibration.ranges import Range
from metafit.graphs.nodes import operands

NEIGHBOUR_CORRELATION = 0.9
"""The correlation that is assumed between adjacent pixels of every feature map."""

LARGEST_PAIR = 128
"""The limit on the sum of two neighbouring weights: 255 × 128 just fits in 16 bits."""


@dataclass(frozen=True)
class Weights:
    levels: NDArray[Any]
    """8 bits each, outputs × inputs × height × width."""
    scales: NDArray[np.float32]
    bias: NDArray[np.float32]

    @property
    def values(self) -> NDArray[np.float32]:
        return self.levels.astype(np.float32) * self.scales.reshape(-1, 1, 1, 1)


def quantise_weights(
    layer: Layer, dialect: Dialect, source: Grid, input_means: NDArray[Any]
) -> Weights:
    """Round to 8 bits, with a scale for each output channel and a corrected bias."""
    outputs, inputs, height, width = layer.weight.shape
    taps = np.array(layer.weight.transpose(2, 3, 0, 1), np.float32, order="C")
    taps = taps.reshape(-1, outputs, inputs)
    sums = taps.sum(0)
    # Integer kernels count the bias in steps of both scales, and training leaves dead channels.
    least = np.abs(layer.bias) / source.scale * 2.0**-16 + 1e-12
    scales = dialect.scale(np.maximum(_largest(taps, dialect), least), dialect.weights)
    taps /= scales[:, np.newaxis]

    # Neighbouring pixels are alike, so a tap's error is made up for by the taps yet to be rounded.
    for tap, shares in enumerate(_error_shares(height, width, layer.transposed)):
        rounded = nearest_level(taps[tap], dialect.weights)
        if dialect.saturates:
            _keep_pairs_small(rounded)
        error, taps[tap] = taps[tap] - rounded, rounded
        for later in np.flatnonzero(shares):
            taps[later] += shares[later] * error

    drift = (taps.sum(0) * scales[:, np.newaxis] - sums) @ input_means
    bias = layer.bias - drift / (4 if layer.transposed else 1)
    levels = taps.astype(dialect.weights.numpy()).reshape(height, width, outputs, inputs)
    return Weights(levels.transpose(2, 3, 0, 1), scales, bias.astype(np.float32))


def _largest(taps: NDArray[Any], dialect: Dialect) -> NDArray[Any]:
    """For each output channel, what the highest level has to stand for."""
    largest: NDArray[Any] = np.abs(taps).max(0).max(1)
    if dialect.saturates and taps.shape[2] % 2:
        largest *= 2
    elif dialect.saturates:
        largest = np.maximum(largest, np.abs(taps[..., 0::2] + taps[..., 1::2]).max(0).max(1))
    return largest


def _keep_pairs_small(levels: NDArray[Any]) -> None:
    """Without VNNI, input channels 2k and 2k + 1 meet in a 16-bit sum that saturates.

    Bounding just that sum costs half a bit or less, where the usual 7-bit weights cost a whole
    one. An odd width gets those, since its pairs depend on how a kernel lays out the taps.
    """
    if levels.shape[1] % 2:
        levels.clip(-LARGEST_PAIR // 2, LARGEST_PAIR // 2, out=levels)
    else:
        even, odd = levels[:, 0::2], levels[:, 1::2]
        odd.clip(-LARGEST_PAIR - even, LARGEST_PAIR - even, out=odd)


def _error_shares(height: int, width: int, transposed: bool) -> NDArray[np.float32]:
    """Row i: how much of tap i's error each later tap takes, for the least error in the result.

    This is the update of Frantar et al.'s GPTQ, within one kernel and for an assumed covariance.
    """

    stride = 2 if transposed else 1  # then only every second tap meets the same output pixel

    def covariance(size: int) -> NDArray[Any]:
        pixels, rest = divmod(np.abs(np.arange(size) - np.arange(size)[:, np.newaxis]), stride)
        return np.where(rest, 0, NEIGHBOUR_CORRELATION**pixels)

    upper = np.linalg.cholesky(np.linalg.inv(np.kron(covariance(height), covariance(width)))).T
    shares = -np.triu(upper / upper.diagonal()[:, np.newaxis], 1)
    return np.asarray(shares.round(6), np.float32)


@dataclass(frozen=True, eq=False)
class Plan:
    """One layer's 8-bit weights, and the grids of the tensors around it."""

    layer: Layer
    weights: Weights
    source: Grid
    residual: Grid | None
    result: Grid | None


def plan_layers(
    layers: Iterable[Layer], ranges: Mapping[ir.Value, Range], method: str, dialect: Dialect
) -> list[Plan]:
    def grid(value: ir.Value) -> Grid:
        # FP8 is as precise at any magnitude, so clipping would gain it nothing.
        return dialect.grid(getattr(ranges[value], "max" if dialect.activations == FP8 else method))

    plans = []
    for layer in filter(dialect.takes, layers):
        means = np.array(ranges[layer.source].channel_means, np.float32)
        source = grid(layer.source)
        skip = layer.residual if dialect.residuals else None
        plans.append(
            Plan(
                layer,
                quantise_weights(layer, dialect, source, means),
                source=source,
                residual=grid(operands(skip[0])[skip[1]]) if skip else None,
                result=grid(layer.result) if dialect.results else None,
            )
        )
    return plans
