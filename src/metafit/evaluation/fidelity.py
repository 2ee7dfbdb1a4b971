"""How close a bundle's results are to FP32's, pair by pair."""

import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from metafit.bundle.measures import Arrays, figures, measure_of
from metafit.bundle.signature import Signature
from metafit.datasets.pairs import Pair
from metafit.models.network import Network
from metafit.runtime.backend import Backend


class Sample(NamedTuple):
    """A pair of photos, its pixels, and PyTorch's answer in FP32."""

    pair: Pair
    pixels: Arrays
    answer: Arrays


Compared = tuple[Sample, Arrays]
"""A sample, and what a bundle makes of it."""


@dataclass(frozen=True)
class Fidelity:
    """The PSNR, SSIM and other figures of a bundle's results, over some pairs."""

    mean: dict[str, float]
    worst: dict[str, float]
    """The worst value of each figure; they may come from different pairs."""
    pairs: tuple[dict[str, Any], ...]
    """Each pair's file names and `figures`, the worst pair first."""

    @classmethod
    def of(cls, signature: Signature, compared: Iterable[Compared]) -> Self:
        rows = [
            {role: getattr(pair, role).name for role in signature.photos}
            | {"figures": figures(signature, made, expected)}
            for (pair, _, expected), made in compared
        ]
        columns = {key: [row["figures"][key] for row in rows] for key in rows[0]["figures"]}
        rows.sort(key=lambda row: row["figures"][measure_of(signature.result).key])
        return cls(
            {key: statistics.fmean(column) for key, column in columns.items()},
            {key: (max if "error" in key else min)(column) for key, column in columns.items()},
            tuple(rows),
        )


def with_answers(
    network: Network, pairs: Iterable[tuple[Pair, Arrays]], signature: Signature
) -> Iterator[Sample]:
    """Run PyTorch on each pair's pixels, and keep the outputs that `figures` reads."""
    for pair, pixels in pairs:
        answer = network.answer(pixels)
        yield Sample(
            pair, pixels, {x.name: answer[x.name] for x in signature.outputs if x.kind != "map"}
        )


def run_samples(backend: Backend, samples: Iterable[Sample]) -> Iterator[Compared]:
    """Yield each sample with what `backend` makes of it."""
    return ((sample, backend.run([sample.pixels], list(sample.answer))[0]) for sample in samples)
