"""`metafit-export verify` with a checkpoint."""

from collections.abc import Sequence
from pathlib import Path

from metafit.batch.pairs import Pair
from metafit.building.fidelity import COMPARED, Fidelity, PairFigures
from metafit.building.options import DEFAULT_QUANTISED_DB, QUANTISED
from metafit.building.parity import Score, compare_stages, stage_samples
from metafit.building.reference import network_behind, reference, usable_pairs
from metafit.errors import AccuracyError
from metafit.manifest import Manifest
from metafit.progress import progress
from metafit.runtime.tryon import TryOn


def verify_bundle(
    model: TryOn, checkpoint: Sequence[Path], pairs: Sequence[Pair]
) -> tuple[list[Score], Fidelity | None]:
    """Each stage's worst score against the checkpoint, and the figures of all usable `pairs`."""
    manifest = model.bundle.manifest
    network = network_behind(model.bundle, checkpoint, "--checkpoint")
    figures, usable = [], []
    for pair, pixels in usable_pairs(progress(pairs, "comparing pictures", len(pairs)), model.size):
        [result] = model.backend.run([pixels], COMPARED)
        figures.append(PairFigures.of(pair, result, reference(network, pixels)))
        usable.append(pair)

    samples = stage_samples(usable, model.size, manifest.precision)
    counted = progress(samples, "comparing stages", len(samples))
    scores = compare_stages(model.backend, manifest, network, counted)
    return scores, Fidelity.of(figures) if figures else None


def mean_floor(manifest: Manifest) -> float:
    """What the bundle was built to hold on photos."""
    if manifest.precision in QUANTISED:
        return manifest.mean_floor_db or DEFAULT_QUANTISED_DB
    return manifest.probe_floor_db


def require_mean(fidelity: Fidelity, floor: float, *, asked: bool) -> None:
    if not fidelity.mean.psnr_db >= floor:
        which = f"--min-psnr {floor:g}" if asked else f"this bundle's floor of {floor:g} dB"
        raise AccuracyError(f"the mean PSNR is {fidelity.mean.psnr_db:.1f} dB, under {which}")
