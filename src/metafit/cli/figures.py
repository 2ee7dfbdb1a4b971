"""The tables that metafit-export prints."""

import textwrap
from collections.abc import Sequence

from metafit.bundle.comparison import Score
from metafit.calibration.report import QuantisationReport, Sidecars
from metafit.evaluation.fidelity import Fidelity


def print_scores(scores: Sequence[Score]) -> None:
    print("stage     worst tensor          against PyTorch")
    for score in scores:
        print(f"{score.stage:<9} {score.tensor:<20} {score.value:>6.1f}{score.unit}")


def print_fp32_layers(names: Sequence[str]) -> None:
    if names:
        print(textwrap.fill(f"{len(names)} layers returned to fp32: {', '.join(names)}", 100))


def print_fidelity(fidelity: Fidelity, kind: str = "pairs") -> None:
    print(
        f"{f'{len(fidelity.pairs)} {kind}':<18}", *(f"{key:>8}" for key in fidelity.mean), sep="  "
    )
    for label, row in (("mean", fidelity.mean), ("worst", fidelity.worst)):
        print(f"{label:<18}", *(f"{row[key]:>{max(8, len(key))}.4g}" for key in row), sep="  ")


def print_report(report: QuantisationReport, sidecars: Sidecars) -> None:
    print_fidelity(report.held_out, "held-out pairs")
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
    print(f"report: {sidecars.report}\nworst pairs: {sidecars.sheet}")
