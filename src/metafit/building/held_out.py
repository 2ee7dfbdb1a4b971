"""Judging quantised bundles on the pairs that calibration did not see."""

from collections.abc import Iterator, Mapping

from metafit.batch.pairs import Pair
from metafit.building.fidelity import COMPARED, Fidelity, PairFigures
from metafit.building.reference import Arrays, reference
from metafit.building.report import PAIRS_SHOWN, draw_sheet
from metafit.manifest import Precision
from metafit.models.network import TryOnNetwork
from metafit.progress import progress
from metafit.quality import psnr
from metafit.runtime.backend import Backend, Tensors


class HeldOut:
    def __init__(self, network: TryOnNetwork, pixels: Mapping[Pair, Arrays]) -> None:
        self._pixels = pixels
        self._expected = {}
        for pair in progress(pixels, "FP32 pictures", len(pixels)):
            answer = reference(network, pixels[pair])
            self._expected[pair] = {name: answer[name] for name in COMPARED}

    def scores(self, backend: Backend) -> list[float]:
        """Each pair's PSNR."""
        return [psnr(made["tryon"], self._expected[p]["tryon"]) for p, made in self._run(backend)]

    def review(self, backend: Backend, precision: Precision) -> tuple[Fidelity, bytes]:
        """Every figure, and the sheet of the worst pairs."""
        made = dict(self._run(backend))
        scored = {pair: PairFigures.of(pair, made[pair], self._expected[pair]) for pair in made}
        worst = sorted(scored, key=lambda pair: scored[pair].figures.psnr_db)[:PAIRS_SHOWN]
        rows = [(self._pixels[pair], self._expected[pair], made[pair]) for pair in worst]
        return Fidelity.of(list(scored.values())), draw_sheet(precision, rows)

    def _run(self, backend: Backend) -> Iterator[tuple[Pair, Tensors]]:
        for pair in progress(self._pixels, "held-out pairs", len(self._pixels)):
            yield pair, backend.run([self._pixels[pair]], COMPARED)[0]
