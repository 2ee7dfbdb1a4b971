"""How each layer would be quantised: what both the ranking and the graph are made from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from metafit.calibration.dialects import FP8, Dialect, Grid
from metafit.calibration.layers import Layer
from metafit.calibration.ranges import Range
from metafit.calibration.weights import Weights, quantise_weights
from metafit.export.graph import operands


@dataclass(frozen=True, eq=False)
class Plan:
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
