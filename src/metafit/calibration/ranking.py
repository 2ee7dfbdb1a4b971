"""Ranking layers by what quantising each does to the result, from one backward pass.

A small error e in some tensor moves the picture by J·e. With random signs r, the mean of (r·J·e)²
is ‖J·e‖², and backpropagating r gives r·J at every tensor at once. The channels' errors are about
independent, so squaring each channel's share apart averages over many draws in one pass.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from metafit.calibration.dialects import Dialect, Grid
from metafit.calibration.layers import work
from metafit.calibration.plan import Plan
from metafit.calibration.qdq import quantised
from metafit.graphs.nodes import CONVOLUTIONS, nodes_of, signature_of
from metafit.graphs.ops import apply
from metafit.graphs.walker import Inputs, execute


@dataclass(frozen=True)
class Ranking:
    """A model's quantisable layers, with the error and the work of each."""

    model: ir.Model
    dialect: Dialect
    plans: Sequence[Plan]
    """Ordered by the error that each causes for the work that it saves, the highest first."""
    damages: Sequence[float]
    shares: Sequence[float]
    """Each layer's share of all the convolutions' multiplications."""
    in_float: int = 0
    """How many of the first layers were chosen to stay in floating point."""

    def graph(self, in_float: int) -> ir.Model:
        """The model with all but the first `in_float` layers quantised."""
        return quantised(self.model, self.plans[in_float:], self.dialect)


def rank(
    model: ir.Model, plans: Sequence[Plan], dialect: Dialect, samples: Iterable[Inputs]
) -> Ranking:
    damage = measure_damage(model.graph, plans, samples)
    total = sum(map(work, nodes_of(model.graph, *CONVOLUTIONS)))
    share = {plan: work(plan.layer.node) / total for plan in plans}
    order = sorted(plans, key=lambda plan: damage[plan] / share[plan], reverse=True)
    return Ranking(model, dialect, order, [damage[p] for p in order], [share[p] for p in order])


def measure_damage(
    graph: ir.Graph, plans: Sequence[Plan], samples: Iterable[Inputs]
) -> dict[Plan, float]:
    """The mean squared error of the result that each layer alone would cause, to first order."""
    meter, random = _Meter(plans), torch.Generator().manual_seed(0)
    pairs = []
    for inputs in samples:
        watched = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
        with torch.enable_grad():
            result = execute(graph, watched, meter.step)[signature_of(graph).result.name]
            signs = torch.randint(2, result.shape, generator=random) * 2.0 - 1
            torch.autograd.backward(result, signs / result.numel() ** 0.5)
        pairs.append([meter.damage.pop(plan, 0.0) for plan in plans])
    # The floor is a mean of decibels, in which a touchy pair counts no more than any other.
    totals = np.sum(pairs, axis=1, keepdims=True) + np.finfo(float).tiny
    typical = np.mean(pairs / totals, axis=0) * np.exp(np.log(totals).mean())
    return dict(zip(plans, typical.tolist(), strict=True))


class _Meter:
    def __init__(self, plans: Sequence[Plan]) -> None:
        self.damage: defaultdict[Plan, float] = defaultdict(float)
        self._convolutions = {plan.layer.node: plan for plan in plans}
        self._operands = {plan.layer.node: (plan, 0, plan.source) for plan in plans}
        self._results = {plan.layer.result: (plan, plan.result) for plan in plans if plan.result}
        for plan in plans:
            if plan.residual and (skip := plan.layer.residual):
                self._operands[skip[0]] = plan, skip[1], plan.residual

    def step(self, node: ir.Node, given: Sequence[Any]) -> Tensor:
        given = list(given)
        if node in self._operands:
            plan, index, grid = self._operands[node]
            given[index] = self._watch_rounding(plan, given[index], grid)
        result = apply(node, given)
        if node in self._convolutions:
            plan = self._convolutions[node]
            self._watch(plan, result, partial(_weight_error, plan, given[0].detach()))
        if node.outputs[0] in self._results:
            plan, grid = self._results[node.outputs[0]]
            result = self._watch_rounding(plan, result, grid)
        return result

    def _watch_rounding(self, plan: Plan, tensor: Tensor, grid: Grid) -> Tensor:
        """An alias of `tensor`, whose gradient is that of its own readers alone."""
        values, alias = tensor.detach().numpy(), tensor.view_as(tensor)
        self._watch(plan, alias, lambda: torch.from_numpy(grid.rounded(values) - values))
        return alias

    def _watch(self, plan: Plan, tensor: Tensor, error: Callable[[], Tensor]) -> None:
        """Add to the layer's damage when the gradient arrives, so that no error is stored."""

        def record(gradient: Tensor) -> None:
            self.damage[plan] += float((gradient * error()).sum((0, 2, 3)).square().sum())

        tensor.register_hook(record)  # type: ignore[no-untyped-call]


def _weight_error(plan: Plan, source: Tensor) -> Tensor:
    layer = plan.layer
    weight = torch.from_numpy(plan.weights.values - layer.weight)
    bias = torch.from_numpy(plan.weights.bias - layer.bias)
    if layer.transposed:
        return functional.conv_transpose2d(source, weight.swapaxes(0, 1), bias, 2, 1)
    return apply(layer.node, [source, weight, bias])
