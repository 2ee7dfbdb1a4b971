"""The one comparison with PyTorch, for builds, loads, `verify` and benchmarks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from metafit.bundle.consistency import require_consistent
from metafit.bundle.manifest import BundledNetwork
from metafit.bundle.measures import PSNR, Arrays, measure_of, psnr
from metafit.errors import AccuracyError

EDGE_ALLOWANCE_DB = 15
"""Masks and warped pictures have hard edges, where a small error of the flow costs the most."""


@dataclass(frozen=True, order=True)
class Score:
    """How close one tensor is to PyTorch's."""

    margin_db: float
    """Above the floor. It orders scores of any measure."""
    stage: str
    tensor: str
    value: float
    floor: float
    unit: str

    @property
    def passed(self) -> bool:
        return self.value >= self.floor

    def __str__(self) -> str:
        if self.value == -math.inf:
            return f"{self.tensor} is not finite"
        value, floor = (f"{round(x, 2):g}{self.unit}" for x in (self.value, self.floor))
        return f"{self.tensor} is {value} from PyTorch's, under {floor}"


def compare(
    network: BundledNetwork,
    pixels: Arrays,
    made: Arrays,
    answer: Arrays,
    edge_allowance_db: float = EDGE_ALLOWANCE_DB,
) -> list[Score]:
    """Score each tensor that `network` made of one item's `pixels` against PyTorch's `answer`.

    Raises AccuracyError if they all pass and yet contradict each other, as an 8-bit picture does
    that is not the float one rounded. No loss of precision explains that.
    """
    signature, scores = network.signature, []
    outputs = {output.name: output for output in signature.outputs}
    stages = {spec.name: stage.name for stage in network.stages for spec in stage.outputs}
    for name in (name for name in made if name in answer):
        output = outputs.get(name)
        measure = measure_of(output) if output else PSNR
        if output:
            value = measure.score(made[name], answer[name])
        else:  # Features have no fixed range, so their peak is their own.
            value = psnr(made[name], answer[name], 2 * max(1, float(np.abs(answer[name]).max())))
        is_own = measure is measure_of(signature.result)
        floor = network.probe_floor if is_own else measure.floors[network.precision]
        if output and output is not signature.result and output.hard_edged:
            floor -= edge_allowance_db
        margin = measure.to_db(value) - measure.to_db(floor)
        scores.append(Score(margin, stages.get(name, ""), name, value, floor, measure.unit))
    if all(score.passed for score in scores):
        require_consistent(network, pixels, made, answer)
    return scores


def floor_db(network: BundledNetwork) -> float:
    """The network's floor on the scale of `Score.margin_db`."""
    return measure_of(network.signature.result).to_db(network.probe_floor)


def require_floors(scores: Iterable[Score]) -> None:
    """Raise AccuracyError for the first score under its floor: later stages inherit its error."""
    for score in scores:
        if not score.passed:
            raise AccuracyError(f"stage {score.stage}: {score}" if score.stage else str(score))
