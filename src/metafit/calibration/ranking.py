"""From a float graph and photos to its layers, the worst to quantise first."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from metafit.calibration.damage import measure_damage
from metafit.calibration.dialects import Dialect
from metafit.calibration.executor import Inputs
from metafit.calibration.layers import work
from metafit.calibration.plan import Plan
from metafit.calibration.qdq import quantised
from metafit.export.graph import CONVOLUTIONS, nodes_of


@dataclass(frozen=True)
class Ranking:
    model: ir.Model
    dialect: Dialect
    plans: Sequence[Plan]
    """By damage for work saved, the highest first."""
    damages: Sequence[float]
    shares: Sequence[float]
    """Of all the convolutions' multiplications."""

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
