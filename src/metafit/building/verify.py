"""`metafit-export verify` with a checkpoint."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from metafit.batch.pairs import Pair
from metafit.building.parity import Score, compare_stages
from metafit.building.reference import pair_pixels, probe_pixels
from metafit.errors import CheckpointError
from metafit.models.checkpoint import load_checkpoint
from metafit.progress import progress
from metafit.runtime.tryon import TryOn


def verify(model: TryOn, checkpoint: Sequence[Path], pairs: Sequence[Pair]) -> list[Score]:
    """Each stage's worst score against the checkpoint, on the probe and on `pairs`."""
    manifest, loaded = model.bundle.manifest, load_checkpoint(*checkpoint)
    if loaded.sha256 != manifest.checkpoint_sha256:
        given = "another checkpoint" if checkpoint else "a checkpoint; give it with --checkpoint"
        raise CheckpointError(f"{model.bundle.folder} was built from {given}")
    photos = (pair_pixels(pair, model.size) for pair in progress(pairs, "comparing", len(pairs)))
    return compare_stages(
        model.backend, manifest, loaded.network, chain([probe_pixels(model.size)], photos)
    )
