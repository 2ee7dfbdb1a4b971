"""The steps that an INT8 or FP8 build adds: choosing its layers by trial, and reviewing it."""

import logging
import math
import statistics
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from metafit.building.calibrator import Calibrator
from metafit.building.held_out import HeldOut
from metafit.building.maker import Maker
from metafit.building.report import FloatLayer, Report, Speed, compare_speed
from metafit.bundle import Bundle
from metafit.calibration.ranking import Ranking
from metafit.calibration.search import assured_mean, fewest_in_float
from metafit.errors import AccuracyError
from metafit.models.network import TryOnNetwork
from metafit.quality import psnr
from metafit.runtime.backend import Backend

log = logging.getLogger(__name__)

PROBE_MARGIN_DB = 6
"""Twice the error. Another processor rounds some values the other way, which costs far less."""


@dataclass(frozen=True)
class Choice:
    """A ranking, and how much of it stays in floating point."""

    calibrator: Calibrator
    maker: Maker
    held_out: HeldOut
    ranking: Ranking
    in_float: int

    def graph(self) -> ir.Model:
        return self.ranking.graph(self.in_float)

    def review(self, bundle: Bundle, backend: Backend) -> tuple[Report, bytes]:
        """The finished bundle's report and sheet. Its engines may differ from the trial's."""
        manifest, ranking, floor = bundle.manifest, self.ranking, self.calibrator.floor_db
        fidelity, sheet = self.held_out.review(backend, manifest.precision)
        if fidelity.mean.psnr_db < floor:
            raise AccuracyError(
                f"the finished bundle gives {fidelity.mean.psnr_db:.1f} dB, though its trial held "
                f"{floor:g} dB; build it again"
            )
        all_damage = sum(ranking.damages) or 1
        layers = zip(ranking.plans[: self.in_float], ranking.shares, ranking.damages, strict=False)
        report = Report(
            bundle_fingerprint=bundle.fingerprint,
            precision=manifest.precision,
            backend=manifest.backend,
            emulated=not manifest.executed_at_build,
            range_method=self.calibrator.method,
            calibration_pairs=len(self.calibrator.photos.calibrating),
            min_psnr_db=floor,
            assured_psnr_db=assured_mean([pair.figures.psnr_db for pair in fidelity.pairs]),
            quantised_layers=len(ranking.plans) - self.in_float,
            quantised_work_share=sum(ranking.shares[self.in_float :]),
            speed=self._speed(backend, bundle.folder) if manifest.executed_at_build else None,
            held_out=fidelity,
            float_layers=tuple(
                FloatLayer(plan.layer.name, share, damage / all_damage)
                for plan, share, damage in layers
            ),
        )
        return report, sheet

    def _speed(self, backend: Backend, scratch: Path) -> Speed:
        floating = self.maker.in_float()
        precision = floating.described.precision
        log.info("timing it against %s", precision)
        with floating.trial(self.ranking.model, scratch) as (other, _):
            return compare_speed(backend, other, precision, self.calibrator.photos.calibrating[0])


def choose_layers(
    calibrator: Calibrator,
    model: ir.Model,
    traced: ir.Model,
    network: TryOnNetwork,
    maker: Maker,
    scratch: Path,
) -> Choice:
    """Quantise as much as the floor allows on the held-out pairs, or say how close that came."""
    ranking = calibrator.rank(model, traced)
    held_out = HeldOut(network, calibrator.photos.held_out)
    precision, tried = maker.described.precision, []

    def trial(in_float: int) -> float:
        with maker.trial(ranking.graph(in_float), scratch) as (backend, _):
            scores = held_out.scores(backend)
        assured = assured_mean(scores)
        outcome = (
            f"{statistics.fmean(scores):.1f} dB ({assured:.1f} dB assured) with "
            f"{sum(ranking.shares[in_float:]):.1%} of the work in {precision}"
        )
        log.info("trial: %s", outcome)
        tried.append((assured, outcome))
        return assured

    in_float = fewest_in_float(ranking.shares, ranking.damages, trial, calibrator.floor_db)
    if in_float is None:
        raise AccuracyError(
            f"{precision} cannot hold {calibrator.floor_db:g} dB; "
            f"the closest was {max(tried)[1]}.\n"
            f"Lower --min-psnr, or use --precision {maker.in_float().described.precision}."
        )
    return Choice(calibrator, maker, held_out, ranking, in_float)


def probe_floor(maker: Maker, backend: Backend) -> float:
    """The drawn figure is no photo, so its floor comes from what this bundle makes of it."""
    [made] = backend.run([maker.probe], list(maker.answers))
    score = min(psnr(made[name], answer) for name, answer in maker.answers.items())
    if not math.isfinite(score):
        raise AccuracyError(f"in {maker.described.precision} the probe gives NaN or infinity")
    return round(score - PROBE_MARGIN_DB, 1)
