"""What metafit-export prints."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from metafit.building.build import Built
    from metafit.bundle.comparison import Score
    from metafit.calibration.report import QuantisationReport
    from metafit.evaluation.fidelity import Fidelity
    from metafit.evaluation.verify import Verdict


def print_built(built: "Built") -> None:
    folder, manifest, network = built.bundle.folder, built.bundle.manifest, built.bundle.network
    _print_scores(built.scores)
    if built.half_sums is not None:
        print(f"probe, if TensorRT accumulates in FP16 (emulated): {built.half_sums}")
    print_fp32_layers(network.fp32_layers)
    if built.review:
        from metafit.calibration.report import Sidecars

        _print_report(built.review[0])
        print("report: {report}\nworst pairs: {sheet}".format_map(vars(Sidecars.beside(folder))))
    gpu = f" for {manifest.gpu}" if manifest.gpu else ""
    print(f"wrote {folder}: {network.architecture}, {network.precision}, {manifest.backend}{gpu}")
    if not manifest.executed_at_build:
        print(
            "This machine cannot run it, so these figures come from an emulation on the CPU. "
            "It will check itself when it is loaded."
        )


def print_verdict(verdict: "Verdict") -> None:
    if verdict.probe is not None:
        score, floor = (
            f"{verdict.probe:.1f}{verdict.unit}",
            f"{verdict.probe_floor:g}{verdict.unit}",
        )
        print(f"files intact; probe {score} against PyTorch (floor {floor})")
    if verdict.stages:
        _print_scores(verdict.stages)
    if verdict.photos:
        _print_fidelity(verdict.photos)


def _print_scores(scores: Sequence["Score"]) -> None:
    print("stage     worst tensor          against PyTorch")
    for score in scores:
        print(f"{score.stage:<9} {score.tensor:<20} {score.value:>6.1f}{score.unit}")


def print_fp32_layers(names: Sequence[str]) -> None:
    if names:
        print(textwrap.fill(f"{len(names)} layers returned to fp32: {', '.join(names)}", 100))


def _print_fidelity(fidelity: "Fidelity", kind: str = "pairs") -> None:
    print(
        f"{f'{len(fidelity.pairs)} {kind}':<18}", *(f"{key:>8}" for key in fidelity.mean), sep="  "
    )
    for label, row in (("mean", fidelity.mean), ("worst", fidelity.worst)):
        print(f"{label:<18}", *(f"{row[key]:>{max(8, len(key))}.4g}" for key in row), sep="  ")


def _print_report(report: "QuantisationReport") -> None:
    _print_fidelity(report.held_out, "held-out pairs")
    print(
        f"{report.quantised_work_share:.1%} of the work is in {report.precision}: "
        f"{report.quantised_layers} layers, with {len(report.float_layers)} returned to float"
    )
    if (speed := report.speed) is None:
        print("Its speed is unmeasured.")
    else:
        print(
            f"{speed.quantised_ms:.1f} ms against {speed.float_ms:.1f} ms in "
            f"{speed.float_precision}: {speed.speedup:.2f}x the speed"
        )
        if not speed.faster:
            print(f"It is no faster here than {speed.float_precision}, which is more exact.")
