"""How close a bundle's results are to FP32's, pair by pair."""

import statistics
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from metafit.bundle.measures import Arrays, figures, measure_of
from metafit.bundle.signature import Signature
from metafit.datasets.pairs import Pair
from metafit.models.network import Network
from metafit.progress import progress
from metafit.runtime.backend import Backend

Compared = tuple[Pair, Arrays, Arrays]
"""A pair, what a bundle makes of it, and FP32's answer."""


@dataclass(frozen=True)
class Fidelity:
    mean: dict[str, float]
    worst: dict[str, float]
    """Each figure's own worst, which may be of different pairs."""
    pairs: tuple[dict[str, Any], ...]
    """Each one's photos and `figures`, the worst first."""

    @classmethod
    def of(cls, signature: Signature, compared: Iterable[Compared]) -> Self:
        rows = [
            {role: getattr(pair, role).name for role in signature.photos}
            | {"figures": figures(signature, made, expected)}
            for pair, made, expected in compared
        ]
        columns = {key: [row["figures"][key] for row in rows] for key in rows[0]["figures"]}
        rows.sort(key=lambda row: row["figures"][measure_of(signature.result).key])
        return cls(
            {key: statistics.fmean(column) for key, column in columns.items()},
            {key: (max if "error" in key else min)(column) for key, column in columns.items()},
            tuple(rows),
        )


class HeldOut:
    """The pairs that calibration did not see, with FP32's answers."""

    def __init__(self, network: Network, signature: Signature, pixels: Mapping[Pair, Arrays]):
        self.pixels = pixels
        self._names = compared_outputs(signature)
        self._expected = {}
        for pair in progress(pixels, "FP32 results", len(pixels)):
            answer = network.answer(pixels[pair])
            self._expected[pair] = {name: answer[name] for name in self._names}

    def run(self, backend: Backend) -> Iterator[Compared]:
        for pair in progress(self.pixels, "held-out pairs", len(self.pixels)):
            yield pair, backend.run([self.pixels[pair]], self._names)[0], self._expected[pair]


def compared_outputs(signature: Signature) -> list[str]:
    return [output.name for output in signature.outputs if output.kind != "map"]
