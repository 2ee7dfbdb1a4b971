"""`metafit-export verify` with a checkpoint."""

from collections.abc import Sequence
from pathlib import Path

from metafit.batch.pairs import Pair
from metafit.building.fidelity import COMPARED, Fidelity, PairFigures
from metafit.building.parity import Score, compare_stages, stage_samples
from metafit.building.reference import network_behind, pair_pixels, reference
from metafit.errors import AccuracyError
from metafit.progress import progress
from metafit.runtime.tryon import TryOn


def verify_bundle(
    model: TryOn, checkpoint: Sequence[Path], pairs: Sequence[Pair]
) -> tuple[list[Score], Fidelity | None]:
    """Each stage's worst score against the checkpoint, and the figures of all `pairs`."""
    manifest = model.bundle.manifest
    network = network_behind(model.bundle, checkpoint, "--checkpoint")
    samples = stage_samples(pairs, model.size, manifest.precision)
    counted = progress(samples, "comparing stages", len(samples))
    scores = compare_stages(model.backend, manifest, network, counted)

    figures = []
    for pair in progress(pairs, "comparing pictures", len(pairs)):
        pixels = pair_pixels(pair, model.size)
        [result] = model.backend.run([pixels], COMPARED)
        figures.append(PairFigures.of(pair, result, reference(network, pixels)))
    return scores, Fidelity.of(figures) if figures else None


def require_mean(fidelity: Fidelity, floor: float) -> None:
    if not fidelity.mean.psnr_db >= floor:
        raise AccuracyError(
            f"the mean PSNR is {fidelity.mean.psnr_db:.1f} dB, under --min-psnr {floor:g}"
        )
