"""`metafit-export verify`: checking a bundle on this machine."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from metafit.backends import QUANTISED, BackendName
from metafit.bundle import Bundle
from metafit.bundle.comparison import Score, require_floors
from metafit.bundle.manifest import BundledNetwork
from metafit.bundle.measures import measure_of
from metafit.bundle.signature import Corners
from metafit.datasets.pairs import given_pairs
from metafit.errors import AccuracyError, BundleError, InputError
from metafit.evaluation.samples import Photos
from metafit.extras import needs_extra
from metafit.pipelines.protocol import Helper
from metafit.pipelines.settings import Settings
from metafit.pipelines.table import pipeline_for_build
from metafit.runtime.session import Session

if TYPE_CHECKING:
    from metafit.evaluation.fidelity import Fidelity
    from metafit.models.checkpoint import OwnClass

AnyPath = str | PathLike[str]


@dataclass
class Verdict:
    """Whether a bundle passed, with all that was measured before any failure."""

    passed: bool = False
    error: str | None = None
    measure: str | None = None
    """The name of the measure of the probe, the mean and their floors."""
    unit: str = ""
    probe: float | None = None
    probe_floor: float | None = None
    stages: list[Score] | None = None
    mean_floor: float | None = None
    photos: "Fidelity | None" = None


def verify(
    bundle: AnyPath,
    *checkpoint: AnyPath,
    dataroot: AnyPath | None = None,
    pairs: AnyPath | None = None,
    person: AnyPath | None = None,
    garment: AnyPath | None = None,
    mask: AnyPath | None = None,
    network: "OwnClass | None" = None,
    corners: Corners | None = None,
    min_psnr: float | None = None,
    backend: BackendName | None = None,
    device: int = 0,
    threads: int | None = None,
) -> Verdict:
    """Check a bundle's files and run each of its networks' probes on this machine.

    With a `checkpoint`, or with photos, also compare each stage with PyTorch. `network` is your own
    class that the checkpoint belongs to, or its name as MODULE:CLASS.

    A damaged or inaccurate bundle gives a verdict that has not `passed`; other errors are raised.
    """
    folders = [Path(path) if path else None for path in (dataroot, pairs, person, garment, mask)]
    if min_psnr and not any(folders):
        raise InputError(
            "--min-psnr is a mean over photos: give --dataroot and --pairs, or --person and "
            "--garment"
        )
    verdict, sessions = Verdict(), {}
    with ExitStack() as stack:
        try:
            opened = Bundle.open(bundle)
            for job in opened.manifest.networks:
                session = Session.open(opened.for_job(job), backend, device=device, threads=threads)
                sessions[job] = stack.enter_context(closing(session))
            session, bundled = sessions.pop(opened.job), opened.network
            measure = measure_of(bundled.signature.result)
            verdict.measure, verdict.unit = measure.key, measure.unit
            verdict.probe, verdict.probe_floor = session.probe_score, bundled.probe_floor
            if corners not in (None, bundled.corners):
                raise AccuracyError(
                    f"{bundle} samples with {bundled.corners} corners, so its pictures are wrong "
                    f"for these weights; build it again with --corners {corners}"
                )
            if checkpoint or network or any(folders):
                helpers = {job: Helper(other.signature, other) for job, other in sessions.items()}
                kind = pipeline_for_build(opened.job)
                pipeline = kind(bundled.signature, bundled.corners, Settings(), helpers)
                photos = Photos(given_pairs(*folders), pipeline)
                _compare(verdict, session, [*map(Path, checkpoint)], network, photos, min_psnr)
            verdict.passed = True
        except (AccuracyError, BundleError) as error:
            verdict.error = str(error)
    return verdict


def _compare(
    verdict: Verdict,
    session: Session,
    checkpoint: Sequence[Path],
    own_class: "OwnClass | None",
    photos: Photos,
    min_psnr: float | None,
) -> None:
    with needs_extra("export"):  # The probes need no PyTorch.
        from metafit.evaluation.parity import compare_on_photos
        from metafit.models.checkpoint import network_behind
    bundled, measure = session.network, measure_of(session.signature.result)
    network = network_behind(session.bundle, checkpoint, "--checkpoint", own_class)
    verdict.stages, verdict.photos = compare_on_photos(session.backend, bundled, network, photos)
    if verdict.photos:
        verdict.mean_floor = least = min_psnr or _mean_floor(bundled)
        if not (mean := verdict.photos.mean[measure.key]) >= least:
            which = f"this bundle's floor of {measure.show(least)}"
            which = f"--min-psnr {least:g}" if min_psnr else which
            raise AccuracyError(f"the mean is {measure.show(mean)}, under {which}")
    require_floors(verdict.stages)


def _mean_floor(bundled: BundledNetwork) -> float:
    if bundled.precision in QUANTISED:
        return bundled.mean_floor or measure_of(bundled.signature.result).mean_floor
    return bundled.probe_floor
