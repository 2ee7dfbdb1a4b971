"""Activation ranges, from statistics whose size does not depend on the number of photos."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import Tensor

from metafit.errors import CheckpointError
from metafit.graphs.ops import apply
from metafit.graphs.walker import Inputs, execute

PERCENTILE = 99.999

_SAMPLED = 2**18  # values of one tensor from one pair
_STEPS = 255

Span = tuple[float, float]


@dataclass(frozen=True)
class Range:
    """One tensor's lowest and highest value by each method. All of them include zero."""

    max: Span
    percentile: Span
    mse: Span
    channel_means: tuple[float, ...]


class Statistics:
    """A histogram whose bins are a float's first 16 bits.

    They are under 1% wide at every magnitude, so one pass is enough and no bin is ever redrawn.
    """

    def __init__(self) -> None:
        self._counts = np.zeros(2**16, np.uint32)
        self._low = self._high = 0.0
        self._sums: Tensor | float = 0.0
        self._seen = 0

    def add(self, tensor: Tensor) -> None:
        low, high = map(float, torch.aminmax(tensor))
        if not np.isfinite([low, high]).all():
            raise CheckpointError("these weights give NaN or infinity on a calibration photo")
        self._low, self._high = min(low, self._low), max(high, self._high)
        self._sums += tensor.mean((0, 2, 3))
        self._seen += 1
        values = tensor.contiguous().numpy().ravel()
        # A stride that divided the width would always meet the same columns.
        stride = 1 + values.size // _SAMPLED
        while np.gcd(stride, tensor.shape[3]) > 1:
            stride += 1
        bins = values[::stride].view(np.uint32) >> 16
        self._counts += np.bincount(bins, minlength=2**16).astype(np.uint32)

    def range(self) -> Range:
        [bins] = np.nonzero(self._counts)
        centres = (bins.astype(np.uint32) << 16 | 2**15).view(np.float32).astype(np.float64)
        values, counts = centres.clip(self._low, self._high), self._counts[bins].astype(np.float64)
        order = np.argsort(values)
        values, counts = values[order], counts[order]
        tail = 1 - PERCENTILE / 100
        low, high = values[np.searchsorted(counts.cumsum() / counts.sum(), [tail, 1 - tail])]
        nonzero = bins[order] % 2**15 > 0  # zero is always exact
        least = _least_error(values[nonzero], counts[nonzero], self._low, self._high)
        means = torch.as_tensor(self._sums / self._seen).tolist()
        return Range(
            _span(self._low, self._high), _span(low, high), _span(*least), tuple(map(_short, means))
        )


def collect_ranges(
    graph: ir.Graph, tensors: Mapping[str, ir.Value], samples: Iterable[Inputs]
) -> dict[str, Range]:
    statistics = {value: Statistics() for value in tensors.values()}

    pending: set[ir.Value] = set()

    def observing(node: ir.Node, given: Sequence[Any]) -> Tensor:
        result = apply(node, given)
        for value, tensor in zip((node.outputs[0], *node.inputs), (result, *given), strict=True):
            if value in pending:
                pending.remove(value)
                statistics[value].add(tensor)
        return result

    with torch.no_grad():
        for inputs in samples:
            pending.update(statistics)
            execute(graph, inputs, observing)
    return {name: statistics[value].range() for name, value in tensors.items()}


def _least_error(values: NDArray[Any], counts: NDArray[Any], low: float, high: float) -> Span:
    """The range at which clipping and rounding to 8 bits add up to the least squared error."""
    shrink = np.geomspace(1, 1 / 16, 64)[:, np.newaxis]
    lows, highs = low * shrink, high * shrink
    below = np.minimum(values - lows, 0) ** 2 @ counts
    above = np.maximum(values - highs, 0) ** 2 @ counts
    rounding = ((highs.T - lows) / _STEPS) ** 2 / 12 * counts.sum()
    row, column = divmod(int((below[:, np.newaxis] + above + rounding).argmin()), len(shrink))
    return lows[row, 0], highs[column, 0]


def _span(low: float, high: float) -> Span:
    return _short(min(low, 0)), _short(max(high, 0))


def _short(number: float) -> float:
    return float(f"{number:.6g}")
