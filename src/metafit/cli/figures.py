"""The tables that metafit-export prints."""

import textwrap
from collections.abc import Sequence

from metafit.building.fidelity import Fidelity
from metafit.building.parity import Score
from metafit.building.report import Report
from metafit.building.sidecars import Sidecars


def print_scores(scores: Sequence[Score]) -> None:
    print("stage     PSNR against PyTorch  worst tensor")
    for score in scores:
        print(f"{score.stage:<9} {score.db:>17.1f} dB  {score.tensor}")


def print_fp32_layers(names: Sequence[str]) -> None:
    if names:
        print(textwrap.fill(f"{len(names)} layers returned to fp32: {', '.join(names)}", 100))


def print_fidelity(fidelity: Fidelity, kind: str = "pairs") -> None:
    print(f"{f'{len(fidelity.pairs)} {kind}':<18}    PSNR    SSIM  flow error  warped-mask IoU")
    for label, row in (("mean", fidelity.mean), ("worst", fidelity.worst)):
        print(
            f"{label:<18}{row.psnr_db:>5.1f} dB  {row.ssim:.4f}  {row.flow_error_px:>7.3f} px"
            f"  {row.warped_mask_iou:>15.4f}"
        )


def print_report(report: Report, sidecars: Sidecars) -> None:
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
