"""Comparing a bundle with PyTorch: stage by stage, and pair by pair."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, groupby, islice

import numpy as np

from metafit.backends import QUANTISED
from metafit.bundle.comparison import Score, compare
from metafit.bundle.manifest import BundledNetwork
from metafit.bundle.measures import Arrays, measure_of
from metafit.evaluation.fidelity import Fidelity, run_samples, with_answers
from metafit.evaluation.samples import Photos
from metafit.models.network import Network
from metafit.progress import progress
from metafit.runtime.backend import Backend
from metafit.runtime.probe import in_each_place

PAIRS_COMPARED = 8


def stage_samples(network: Network, described: BundledNetwork, photos: Photos) -> list[Arrays]:
    """List the pixels of the probe and the first pairs; in 8 bits, of the probe alone.

    There, a single pair may fall far under the floor without any fault.
    """
    count = 0 if described.precision in QUANTISED else PAIRS_COMPARED
    first = islice(photos.usable(), count)
    return [network.probe(described.signature.size), *(pixels for _, pixels in first)]


def compare_stages(
    backend: Backend, bundled: BundledNetwork, network: Network, samples: Iterable[Arrays]
) -> list[Score]:
    """Find each named tensor's worst score over `samples`, in the order of the stages.

    The stages run one by one and in one call; for the first sample, in full batches too.
    """
    if bundled.precision in QUANTISED:  # Their probe's floor is for the outputs alone.
        floor = measure_of(bundled.signature.result).floors[bundled.precision]
        bundled = replace(bundled, probe_floor=min(floor, bundled.probe_floor))
    worst: dict[str, Score] = {}
    for index, pixels in enumerate(samples):
        answer, batch = network.answer(pixels), 1 if index else bundled.max_batch
        chained = in_each_place(backend.run, pixels, bundled.signature.results, batch)
        for made in chain([_stage_by_stage(backend, bundled, pixels)], chained):
            for score in compare(bundled, pixels, made, answer, edge_allowance_db=0):
                worst[score.tensor] = min(score, worst.get(score.tensor, score))
    return list(worst.values())


def worst_of_each_stage(scores: Iterable[Score]) -> list[Score]:
    """Reduce the result of `compare_stages` to one score for each stage."""
    return [min(group) for _, group in groupby(scores, lambda score: score.stage)]


def compare_on_photos(
    backend: Backend, bundled: BundledNetwork, network: Network, photos: Photos
) -> tuple[list[Score], Fidelity | None]:
    """Return each stage's worst score against `network`, and the figures of all usable pairs."""
    signature, fidelity = bundled.signature, None
    if photos.pairs:
        usable = photos.usable(progress(photos.pairs, "comparing", len(photos.pairs)))
        fidelity = Fidelity.of(
            signature, run_samples(backend, with_answers(network, usable, signature))
        )
    samples = stage_samples(network, bundled, photos)
    counted = progress(samples, "comparing stages", len(samples))
    return worst_of_each_stage(compare_stages(backend, bundled, network, counted)), fidelity


def _stage_by_stage(backend: Backend, bundled: BundledNetwork, pixels: Arrays) -> Arrays:
    """Run the stages one by one, and return all their outputs in PyTorch's layout."""
    known, made = dict(pixels), {}
    for stage in bundled.stages:
        inputs = {spec.name: known[spec.name] for spec in stage.inputs}
        known |= backend.run([inputs], [spec.name for spec in stage.outputs])[0]
        for spec in stage.outputs:
            array = known[spec.name]
            made[spec.name] = np.moveaxis(array, -1, 0) if spec.channels_last else array
    return made
