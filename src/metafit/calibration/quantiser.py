"""From a float graph and the user's photos to an 8-bit graph that holds its floor."""

import dataclasses
import logging
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from metafit.backends import BACKENDS, BackendName, Precision
from metafit.bundle import Bundle
from metafit.bundle.comparison import compare
from metafit.bundle.manifest import BundledNetwork
from metafit.bundle.measures import Arrays, measure_of
from metafit.calibration.dialects import choose_dialect
from metafit.calibration.division import divide_photos
from metafit.calibration.layers import find_layers, tensors_around
from metafit.calibration.plan import plan_layers
from metafit.calibration.ranges import Range, collect_ranges
from metafit.calibration.ranges_file import Origin, StaleRangesError, read_ranges, write_ranges
from metafit.calibration.ranking import Ranking, rank
from metafit.calibration.report import (
    PAIRS_SHOWN,
    FloatLayer,
    QuantisationReport,
    Sidecars,
    Speed,
    compare_speed,
    draw_sheet,
)
from metafit.calibration.search import assured_mean, fewest_in_float
from metafit.errors import AccuracyError, BuildError, InputError
from metafit.evaluation.fidelity import Compared, Fidelity, Sample, run_samples, with_answers
from metafit.evaluation.samples import Photos
from metafit.graphs.nodes import shape
from metafit.graphs.walker import Inputs
from metafit.models.network import Network
from metafit.progress import progress
from metafit.runtime.backend import Backend

log = logging.getLogger(__name__)

PAIRS_RANKED_ON = 8

PROBE_MARGIN_DB = 6
"""Twice the error. Another processor rounds some values the other way, which costs far less."""

OpenTrial = Callable[[ir.Model, Precision], AbstractContextManager[Backend]]
"""Builds a graph for the target, and runs it for as long as the block lasts."""


class Quantiser:
    """Chooses one network's 8-bit layers on a user's photos, and reports on the result."""

    def __init__(
        self,
        network: Network,
        described: BundledNetwork,
        backend: BackendName,
        photos: Photos,
        *,
        output: Path,
        ranges: Path | None,
        method: str,
        floor: float | None,
    ) -> None:
        """Check the photos and files before any long work. `ranges` is the user's own file."""
        self._network, self._signature, self._method = network, described.signature, method
        self._precision, self._float = described.precision, BACKENDS[backend].float_precision
        self._measure = measure_of(self._signature.result)
        self.floor = floor or self._measure.mean_floor
        self._dialect = choose_dialect(backend, self._precision)
        sidecars = Sidecars.beside(output)
        self._file = ranges or sidecars.ranges
        dataclasses.replace(sidecars, ranges=self._file).check_replaceable()
        self._photos = divide_photos(photos, self._precision)
        weights, digest = described.checkpoint_sha256, self._photos.calibrating_sha256
        self._origin = Origin(weights, self._signature.size, digest, described.corners)
        try:
            self._known = read_ranges(self._file, self._origin) if self._file.exists() else {}
        except StaleRangesError as error:
            if ranges:
                raise InputError(f"{error}; name a new file, or leave --ranges out") from error
            log.info("%s; collecting them again", error)
            self._known = {}

    def quantise(self, model: ir.Model, traced: ir.Model, open_trial: OpenTrial) -> Ranking:
        """Quantise as much as the floor allows on the held-out pairs, or raise AccuracyError."""
        ranking, measure, tried = self._rank(model, traced), self._measure, []

        def trial(in_float: int) -> float:
            with open_trial(ranking.graph(in_float), self._precision) as backend:
                scores = list(map(self._score, self._run(backend)))
            assured = assured_mean(scores)
            outcome = (
                f"{measure.show(statistics.fmean(scores))} ({measure.show(assured)} assured) with "
                f"{sum(ranking.shares[in_float:]):.1%} of the work in {self._precision}"
            )
            log.info("trial: %s", outcome)
            tried.append((assured, outcome))
            return measure.to_db(assured)

        in_float = fewest_in_float(
            ranking.shares, ranking.damages, trial, measure.to_db(self.floor)
        )
        if in_float is None:
            raise AccuracyError(
                f"{self._precision} cannot hold {measure.show(self.floor)}; the closest was "
                f"{max(tried)[1]}.\nLower --min-psnr, or use --precision {self._float}."
            )
        return dataclasses.replace(ranking, in_float=in_float)

    def with_floors(self, bundled: BundledNetwork, backend: Backend) -> BundledNetwork:
        """Record the floors. The probe is no photo, so its floor comes from its own score."""
        pixels, measure = self._network.probe(self._signature.size), self._measure
        [made] = backend.run([pixels], self._signature.results)
        scores = compare(bundled, pixels, made, self._network.answer(pixels))
        margin = min(score.margin_db for score in scores if score.unit == measure.unit)
        if not math.isfinite(margin):
            raise AccuracyError(f"in {self._precision} the probe gives NaN or infinity")
        floor = measure.from_db(measure.to_db(bundled.probe_floor) + margin - PROBE_MARGIN_DB)
        floor = round(min(floor, measure.floors["fp16"]), 1)  # a perfect score may have been luck
        return dataclasses.replace(bundled, probe_floor=floor, mean_floor=self.floor)

    def review(
        self, ranking: Ranking, bundle: Bundle, backend: Backend, open_trial: OpenTrial
    ) -> tuple[QuantisationReport, bytes]:
        """Measure the finished bundle, whose engines are new; return its report and sheet."""
        compared = sorted(self._run(backend), key=self._score)
        scores, in_float = list(map(self._score, compared)), ranking.in_float
        if statistics.fmean(scores) < self.floor:
            found, floor = map(self._measure.show, (statistics.fmean(scores), self.floor))
            raise AccuracyError(
                f"the finished bundle gives {found}, though its trial held {floor}; build it again"
            )
        all_damage, executed = sum(ranking.damages) or 1, bundle.manifest.executed_at_build
        layers = zip(ranking.plans[:in_float], ranking.shares, ranking.damages, strict=False)
        report = QuantisationReport(
            precision=self._precision,
            backend=bundle.manifest.backend,
            emulated=not executed,
            range_method=self._method,
            calibration_pairs=len(self._photos.calibrating),
            floor=self.floor,
            assured=assured_mean(scores),
            quantised_layers=len(ranking.plans) - in_float,
            quantised_work_share=sum(ranking.shares[in_float:]),
            speed=self._speed(backend, ranking.model, open_trial) if executed else None,
            held_out=Fidelity.of(self._signature, compared),
            float_layers=tuple(
                FloatLayer(plan.layer.name, share, damage / all_damage)
                for plan, share, damage in layers
            ),
        )
        return report, draw_sheet(self._signature, self._precision, compared[:PAIRS_SHOWN])

    def _rank(self, model: ir.Model, traced: ir.Model) -> Ranking:
        layers = find_layers(model, traced)
        if not any(map(self._dialect.takes, layers)):
            raise BuildError(
                "no convolution of this network has widths that 8-bit kernels take, "
                "apart from any that must stay in floating point"
            )
        ranges = self._ranges(model, tensors_around(layers))
        plans = plan_layers(layers, ranges, self._method, self._dialect)
        log.info("ranking %d layers", len(plans))
        samples = self._inputs(self._photos.calibrating[:PAIRS_RANKED_ON], "ranking")
        return rank(model, plans, self._dialect, samples)

    def _ranges(self, model: ir.Model, tensors: dict[str, ir.Value]) -> dict[ir.Value, Range]:
        """Look the ranges up, and collect and store any that the file lacks."""
        known = self._known
        missing = {
            name: value
            for name, value in tensors.items()
            if name not in known or len(known[name].channel_means) != shape(value)[1]
        }
        if missing:
            log.info("collecting the ranges of %d tensors", len(missing))
            samples = self._inputs(self._photos.calibrating, "ranges")
            known |= collect_ranges(model.graph, missing, samples)
            write_ranges(self._file, self._origin, known)
        else:
            log.info("using the ranges in %s", self._file)
        return {value: known[name] for name, value in tensors.items()}

    def _inputs(self, samples: Sequence[Arrays], label: str) -> Iterator[Inputs]:
        return map(self._network.inputs, progress(samples, label, len(samples)))

    @cached_property
    def _held_out(self) -> list[Sample]:
        pairs = progress(self._photos.held_out.items(), "FP32 results", len(self._photos.held_out))
        return list(with_answers(self._network, pairs, self._signature))

    def _run(self, backend: Backend) -> Iterator[Compared]:
        return run_samples(backend, progress(self._held_out, "held-out pairs", len(self._held_out)))

    def _score(self, compared: Compared) -> float:
        ((_, _, expected), made), name = compared, self._signature.result.name
        return self._measure.score(made[name], expected[name])

    def _speed(self, backend: Backend, model: ir.Model, open_trial: OpenTrial) -> Speed:
        log.info("timing it against %s", self._float)
        with open_trial(model, self._float) as floating:
            pixels, result = self._photos.calibrating[0], self._signature.delivered
            return compare_speed(backend, floating, self._float, pixels, result)
