"""The steps that FP16 adds to a build: layers go back to FP32 until the floor holds."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx_ir as ir

from metafit.building.maker import Maker
from metafit.building.parity import compare_stages
from metafit.building.reference import Arrays, graph_inputs
from metafit.calibration.half import HalfLayers, with_half_sums
from metafit.export.precision import float_nodes
from metafit.models.network import TryOnNetwork
from metafit.quality import psnr

log = logging.getLogger(__name__)


def fit_into_half(
    model: ir.Model,
    traced: ir.Model,
    samples: Sequence[Arrays],
    trial: Callable[[ir.Model], float],
    floor: float,
) -> tuple[ir.Model, tuple[str, ...]]:
    """`model` with the layers that must stay in FP32 marked, and their names.

    If no choice of layers reaches the floor, FP16 is not at fault, and the caller's check fails.
    """
    layers, inputs = HalfLayers(model, traced), [graph_inputs(pixels) for pixels in samples]
    if in_fp32 := layers.overflowing(inputs):
        log.info("%d layers come near FP16's largest number, and stay in fp32", len(in_fp32))
    if (score := trial(layers.graph(in_fp32))) < floor:
        log.info("fp16 gives %.1f dB, under %g dB; finding the layers at fault", score, floor)
        in_fp32 = layers.fewest_for(floor, trial, inputs, in_fp32) or in_fp32
    return layers.graph(in_fp32), tuple(in_fp32)


class HalfTrial:
    """Gives the lowest score of a bundle made from a graph."""

    def __init__(
        self, maker: Maker, network: TryOnNetwork, samples: Sequence[Arrays], scratch: Path
    ) -> None:
        self._maker, self._network, self._samples, self._scratch = maker, network, samples, scratch
        self._half_sums: dict[frozenset[str | None], float] = {}

    def __call__(self, model: ir.Model) -> float:
        with self._maker.trial(model, self._scratch) as (backend, manifest):
            scores = compare_stages(backend, manifest, self._network, self._samples)
        # Engines that cannot run here must pass their probe whichever kernels they get.
        unseen = self.half_sums_db(model) if self._maker.lacks_gpu else None
        return min(scores).db if unseen is None else min(unseen, min(scores).db)

    def half_sums_db(self, model: ir.Model) -> float | None:
        """The probe's score if TensorRT accumulates in FP16; None for other back ends."""
        maker = self._maker
        if maker.compiler is None:
            return None
        key = frozenset(node.name for node in float_nodes(model.graph))
        if key not in self._half_sums:
            channels = 8 if "sm_75" in maker.compiler.gpu else 16  # a tensor core's step
            made = with_half_sums(model, graph_inputs(maker.probe), channels)
            scores = (psnr(made[name][0].numpy(), answer) for name, answer in maker.answers.items())
            self._half_sums[key] = min(scores)
        return self._half_sums[key]
