"""Running a build's candidate graphs, and telling their rounding from a back end's faults."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from metafit.backends import BACKENDS, QUANTISED, Precision
from metafit.building.builder import NetworkBuilder, Running
from metafit.bundle.comparison import Score, compare
from metafit.bundle.measures import Arrays, measure_of, scored_outputs
from metafit.calibration.half import with_half_sums
from metafit.errors import AccuracyError
from metafit.evaluation.parity import compare_stages
from metafit.export.precision import float_nodes
from metafit.models.network import Network
from metafit.progress import progress
from metafit.runtime.backend import Backend

_UNEXPLAINED_DB = 12
"""Four times the emulation's error is more than another order of rounding costs."""
_HARMLESS_IN_8_BITS_DB = 30
"""That far above the loose floor of 8 bits, a tensor would pass FP16's."""


@dataclass(frozen=True)
class Trials:
    """Compares graphs of one network with PyTorch on `samples`, of which the probe is the first."""

    builder: NetworkBuilder
    network: Network
    samples: Sequence[Arrays]
    scratch: Path
    _half_sums: dict[frozenset[str | None], Arrays] = field(default_factory=dict)

    def half_margin(self, model: ir.Model) -> float:
        """Tell by how many dB the worst tensor of `model`, in FP16, passes its floor."""
        builder, margin = self.builder, math.inf
        if builder.compiler and not builder.runs_here:
            # Engines that cannot run here must pass their probe whichever kernels they get.
            margin = min(self._probe_with_half_sums(model)).margin_db
            if margin < 0 and len(self.samples) == 1:  # Sums in FP32 could only do better.
                return margin
        margin = min(margin, min(self._emulated(model)).margin_db)
        if margin < 0 or not builder.runs_here or builder.backend == "onnxruntime":
            return margin  # The last is the emulation itself.
        with self._built(builder, model) as running:
            self.require_sound(model, scores := self.score(running, model))
        return min(scores).margin_db

    @contextmanager
    def open(self, model: ir.Model, precision: Precision) -> Iterator[Backend]:
        """Run `model` in that precision, as a temporary bundle or else emulated."""
        builder = replace(
            self.builder, described=replace(self.builder.described, precision=precision)
        )
        with (
            self._built(builder, model) if builder.runs_here else builder.emulate(model) as running
        ):
            if builder.runs_here and BACKENDS[builder.backend].on_gpu and precision in QUANTISED:
                self.require_sound(model, self.score(running, model))
            yield running.backend

    def score(self, running: Running, model: ir.Model) -> list[Score]:
        """Compare each named tensor that `running` makes of `model` with PyTorch's."""
        try:
            samples = progress(self.samples, "comparing", len(self.samples))
            return compare_stages(*running, self.network, samples)
        except AccuracyError as error:
            self._emulated(model)  # It raises the same, if the graph is at fault.
            raise self._fault(f"{error}, though the same graph is right when emulated") from error

    def require_sound(self, model: ir.Model, scores: Sequence[Score]) -> None:
        """Raise AccuracyError if the back end's `scores` are too low for rounding to explain."""
        precision = self.builder.described.precision
        least = _HARMLESS_IN_8_BITS_DB if precision in QUANTISED else 0
        suspects = [score for score in scores if score.margin_db < least]
        if not (suspects and self.builder.runs_here):
            return
        emulated = self._emulated(model)
        if self.builder.compiler and precision == "fp16":
            for pixels in self.samples:
                made, answer = self._with_half_sums(model, pixels), self.network.answer(pixels)
                emulated += compare(
                    self.builder.described, pixels, made, answer, edge_allowance_db=0
                )
        for score in suspects:
            expected = min((x for x in emulated if x.tensor == score.tensor), default=score)
            if expected.margin_db - score.margin_db > _UNEXPLAINED_DB:
                found, hoped = (f"{x.value:.1f}{x.unit}" for x in (score, expected))
                raise self._fault(
                    f"in stage {score.stage}, {score.tensor} is {found} from PyTorch's, and "
                    f"{hoped} when the same graph is emulated"
                )

    def half_sums(self, model: ir.Model) -> str | None:
        """Score the probe as if TensorRT accumulated in FP16; None for other back ends."""
        if self.builder.compiler is None:
            return None
        signature, scores = self.builder.described.signature, self._probe_with_half_sums(model)
        lowest = min(score.value for score in scores if score.tensor in scored_outputs(signature))
        return measure_of(signature.result).show(lowest)

    @contextmanager
    def _built(self, builder: NetworkBuilder, model: ir.Model) -> Iterator[Running]:
        with (
            tempfile.TemporaryDirectory(dir=self.scratch) as folder,
            builder.open(builder.write(Path(folder), model)) as running,
        ):
            yield running

    def _emulated(self, model: ir.Model) -> list[Score]:
        with self.builder.emulate(model) as running:
            return compare_stages(*running, self.network, self.samples)

    def _probe_with_half_sums(self, model: ir.Model) -> list[Score]:
        described, pixels = self.builder.described, self.samples[0]
        key = frozenset(node.name for node in float_nodes(model.graph))
        if key not in self._half_sums:
            made = self._with_half_sums(model, pixels)
            self._half_sums[key] = {x.name: made[x.name] for x in described.signature.outputs}
        return compare(described, pixels, self._half_sums[key], self.network.answer(pixels))

    def _with_half_sums(self, model: ir.Model, pixels: Arrays) -> Arrays:
        is_turing = self.builder.compiler and "sm_75" in self.builder.compiler.gpu
        channels = 8 if is_turing else 16  # a tensor core's step
        outputs = with_half_sums(model, self.network.inputs(pixels), channels)
        return {name: tensor[0].numpy() for name, tensor in outputs.items()}

    def _fault(self, finding: str) -> AccuracyError:
        builder = self.builder
        culprit = f"the {builder.backend} {'engine' if builder.compiler else 'back end'}"
        return AccuracyError(
            f"{culprit} is at fault, not {builder.described.precision}'s rounding: {finding}.\n"
            "Try another version of its library, or another --backend."
        )
