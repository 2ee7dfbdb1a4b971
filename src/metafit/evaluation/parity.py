"""Comparing a bundle with PyTorch: stage by stage, and for `metafit-export verify` pair by pair."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from metafit.backends import QUANTISED
from metafit.bundle.manifest import BundledNetwork
from metafit.bundle.measures import PSNR, Arrays, Measure, measure_of, psnr
from metafit.errors import AccuracyError
from metafit.evaluation.fidelity import Compared, Fidelity, compared_outputs
from metafit.evaluation.samples import Photos
from metafit.models.network import Network
from metafit.progress import progress
from metafit.runtime.backend import Backend
from metafit.runtime.session import Session

PAIRS_COMPARED = 8


@dataclass(frozen=True, order=True)
class Score:
    margin_db: float
    """Over the floor; it orders scores of any measure."""
    stage: str
    tensor: str
    value: float
    floor: float
    unit: str


def stage_samples(network: Network, described: BundledNetwork, photos: Photos) -> list[Arrays]:
    """The probe and the first pairs. In 8 bits one touchy pair proves no fault, so none is used."""
    count = 0 if described.precision in QUANTISED else PAIRS_COMPARED
    first = islice(photos.usable(), count)
    return [network.probe(described.signature.size), *(pixels for _, pixels in first)]


def compare_stages(
    backend: Backend, bundled: BundledNetwork, network: Network, samples: Iterable[Arrays]
) -> list[Score]:
    """Each stage's worst score over its named tensors and over `samples`."""
    worst: dict[str, Score] = {}
    for index, pixels in enumerate(samples):
        expected = network.answer(pixels)
        scores = [*_one_by_one(backend, bundled, pixels, expected)]
        scores += _chained(backend, bundled, [pixels], [expected])
        if index == 0 and bundled.max_batch > 1:
            # Two different items, so that one that reads its neighbour's data shows.
            items = [(pixels, expected), (mirrored(pixels), network.answer(mirrored(pixels)))]
            batch = [items[item % 2] for item in range(bundled.max_batch)]
            scores += _chained(backend, bundled, *map(list, zip(*batch, strict=True)))
        for score in scores:
            worst[score.stage] = min(score, worst.get(score.stage, score))
    return list(worst.values())


def mirrored(pixels: Arrays) -> Arrays:
    return {name: array[:, ::-1].copy() for name, array in pixels.items()}


def require_floor(scores: Iterable[Score], precision: str) -> None:
    """Blames the first stage that falls short: the later ones only inherit its error."""
    for score in scores:
        if score.value < score.floor:
            fault = f"is {round(score.value, 1):g}{score.unit} from PyTorch's"
            raise AccuracyError(
                f"stage {score.stage}: {score.tensor} "
                f"{'is not finite' if score.value == -np.inf else fault}, and the floor for this "
                f"{precision} bundle is {score.floor:g}{score.unit}"
            )


def verify_bundle(
    session: Session, network: Network, photos: Photos
) -> tuple[list[Score], Fidelity | None]:
    """Each stage's worst score against `network`, and the figures of all usable pairs."""
    signature, usable = session.signature, []

    def compared() -> Iterator[Compared]:
        for pair, pixels in photos.usable(progress(photos.pairs, "comparing", len(photos.pairs))):
            usable.append(pair)
            [made] = session.backend.run([pixels], compared_outputs(signature))
            yield pair, made, network.answer(pixels)

    fidelity = Fidelity.of(signature, compared()) if photos.pairs else None
    samples = stage_samples(network, session.network, Photos(usable, photos.prepare))
    counted = progress(samples, "comparing stages", len(samples))
    return compare_stages(session.backend, session.network, network, counted), fidelity


def mean_floor(bundled: BundledNetwork) -> float:
    """What the network was built to hold on photos."""
    if bundled.precision in QUANTISED:
        return bundled.mean_floor or measure_of(bundled.signature.result).mean_floor
    return bundled.probe_floor


def _one_by_one(
    backend: Backend, bundled: BundledNetwork, pixels: Arrays, expected: Arrays
) -> Iterator[Score]:
    known, measures = dict(pixels), {x.name: measure_of(x) for x in bundled.signature.outputs}
    for stage in bundled.stages:
        inputs = {spec.name: known[spec.name] for spec in stage.inputs}
        known |= backend.run([inputs], [spec.name for spec in stage.outputs])[0]
        for spec in (spec for spec in stage.outputs if spec.name in expected):
            made = np.moveaxis(known[spec.name], -1, 0) if spec.channels_last else known[spec.name]
            measure, answer = measures.get(spec.name, PSNR), expected[spec.name]
            # Features have no fixed range, so their peak is their own.
            peak = 2 * max(1, float(np.abs(answer).max()))
            value = psnr(made, answer, peak) if measure is PSNR else measure.score(made, answer)
            yield _score(bundled, measure, value, stage.name, spec.name)


def _chained(
    backend: Backend, bundled: BundledNetwork, items: list[Arrays], expected: list[Arrays]
) -> Iterator[Score]:
    """All stages in one call, the way that results are made."""
    name, measure = bundled.signature.result.name, measure_of(bundled.signature.result)
    for made, answer in zip(backend.run(items, [name]), expected, strict=True):
        value = measure.score(made[name], answer[name])
        yield _score(bundled, measure, value, bundled.stages[-1].name, name)


def _score(
    bundled: BundledNetwork, measure: Measure, value: float, stage: str, tensor: str
) -> Score:
    floor = measure.floors[bundled.precision]
    if measure is measure_of(bundled.signature.result):  # In 8 bits that is the probe's alone.
        quantised = bundled.precision in QUANTISED
        floor = min(floor, bundled.probe_floor) if quantised else bundled.probe_floor
    margin = measure.to_db(value) - measure.to_db(floor)
    return Score(margin, stage, tensor, value, floor, measure.unit)
