"""Comparing a bundle with PyTorch, stage by stage."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from metafit.batch.pairs import Pair
from metafit.building.options import QUANTISED
from metafit.building.reference import Arrays, probe_pixels, reference, usable_pairs
from metafit.errors import AccuracyError
from metafit.manifest import Manifest, Precision
from metafit.models.network import TryOnNetwork
from metafit.quality import psnr
from metafit.runtime.backend import Backend, Tensors

FLOORS_DB: Mapping[Precision, float] = {"fp32": 80, "fp16": 50, "int8": 20, "fp8": 20}
"""For every tensor. Quantised pictures are held to more, as a mean over photos."""

PAIRS_COMPARED = 8


@dataclass(frozen=True, order=True)
class Score:
    db: float
    stage: str
    tensor: str


def stage_samples(
    pairs: Sequence[Pair], size: tuple[int, int], precision: Precision
) -> list[Arrays]:
    """The probe and the first pairs. In 8 bits one touchy pair proves no fault, so none is used."""
    photos = islice(usable_pairs(pairs, size), 0 if precision in QUANTISED else PAIRS_COMPARED)
    return [probe_pixels(size), *(pixels for _, pixels in photos)]


def compare_stages(
    backend: Backend, manifest: Manifest, network: TryOnNetwork, samples: Iterable[Arrays]
) -> list[Score]:
    """Each stage's worst score over its named tensors and over `samples`."""
    worst: dict[str, Score] = {}
    for index, pixels in enumerate(samples):
        expected = reference(network, pixels)
        scores = [*_one_by_one(backend, manifest, pixels, expected)]
        scores += _chained(backend, manifest, [pixels], [expected])
        if index == 0 and manifest.max_batch > 1:
            # Two different pairs, so that an item that reads its neighbour's data shows.
            mirrored = {name: array[:, ::-1].copy() for name, array in pixels.items()}
            pairs = [(pixels, expected), (mirrored, reference(network, mirrored))]
            batch = [pairs[item % 2] for item in range(manifest.max_batch)]
            scores += _chained(backend, manifest, *map(list, zip(*batch, strict=True)))
        for score in scores:
            worst[score.stage] = min(score, worst.get(score.stage, score))
    return list(worst.values())


def require_floor(scores: Iterable[Score], manifest: Manifest) -> None:
    """Blames the first stage that falls short: the later ones only inherit its error."""
    floor = manifest.probe_floor_db
    if manifest.precision in QUANTISED:  # there it is the probe's alone
        floor = min(floor, FLOORS_DB[manifest.precision])
    for score in scores:
        if score.db < floor:
            fault = (
                "is not finite" if score.db == -np.inf else f"is {score.db:.1f} dB from PyTorch's"
            )
            raise AccuracyError(
                f"stage {score.stage}: {score.tensor} {fault}, and the floor for this "
                f"{manifest.precision} bundle is {floor:g} dB"
            )


def _one_by_one(
    backend: Backend, manifest: Manifest, pixels: Arrays, expected: Arrays
) -> Iterator[Score]:
    known = dict(pixels)
    for stage in manifest.stages:
        inputs = {spec.name: known[spec.name] for spec in stage.inputs}
        [made] = backend.run([inputs], [spec.name for spec in stage.outputs])
        known |= made
        for spec in stage.outputs:
            if spec.name in expected:
                result = (
                    np.moveaxis(made[spec.name], -1, 0) if spec.channels_last else made[spec.name]
                )
                # Features have no fixed range, so their peak is their own.
                peak = 2 * max(1, float(np.abs(expected[spec.name]).max()))
                yield Score(psnr(result, expected[spec.name], peak), stage.name, spec.name)


def _chained(
    backend: Backend, manifest: Manifest, items: list[Tensors], expected: list[Arrays]
) -> Iterator[Score]:
    """All stages in one call, the way that pictures are made."""
    for result, answer in zip(backend.run(items, ["tryon"]), expected, strict=True):
        yield Score(psnr(result["tryon"], answer["tryon"]), manifest.stages[-1].name, "tryon")
