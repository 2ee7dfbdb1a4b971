"""Scoring the candidate graphs of an FP16 build."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from metafit.building.builder import NetworkBuilder
from metafit.bundle.comparison import Score, compare
from metafit.bundle.measures import Arrays, measure_of, probed
from metafit.calibration.half import with_half_sums
from metafit.evaluation.parity import compare_stages
from metafit.export.precision import float_nodes
from metafit.models.network import Network


@dataclass(frozen=True)
class HalfTrial:
    """Tells by how many dB a graph's worst tensor, in an FP16 bundle, passes its floor."""

    builder: NetworkBuilder
    network: Network
    samples: Sequence[Arrays]
    """The probe comes first."""
    scratch: Path
    _known: dict[frozenset[str | None], list[Score]] = field(default_factory=dict)

    def __call__(self, model: ir.Model) -> float:
        # Engines that cannot run here must pass their probe whichever kernels they get.
        unseen = [] if self.builder.runs_here else self._probe_with_half_sums(model)
        margin = min((score.margin_db for score in unseen), default=math.inf)
        if margin < 0 and len(self.samples) == 1:  # Sums in FP32 could only do better.
            return margin
        with self.builder.trial(model, self.scratch) as running:
            return min(margin, min(compare_stages(*running, self.network, self.samples)).margin_db)

    def half_sums(self, model: ir.Model) -> str | None:
        """Score the probe as if TensorRT accumulated in FP16; None for other back ends."""
        signature, scores = self.builder.described.signature, self._probe_with_half_sums(model)
        values = [score.value for score in scores if score.tensor in probed(signature)]
        return measure_of(signature.result).show(min(values)) if values else None

    def _probe_with_half_sums(self, model: ir.Model) -> list[Score]:
        compiler, described, pixels = self.builder.compiler, self.builder.described, self.samples[0]
        key = frozenset(node.name for node in float_nodes(model.graph))
        if compiler and key not in self._known:
            channels = 8 if "sm_75" in compiler.gpu else 16  # a tensor core's step
            outputs = with_half_sums(model, self.network.inputs(pixels), channels)
            made = {x.name: outputs[x.name][0].numpy() for x in described.signature.outputs}
            self._known[key] = compare(described, pixels, made, self.network.answer(pixels))
        return self._known.get(key, [])
