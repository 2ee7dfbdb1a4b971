"""`metafit-export onnx`: the whole network as one ONNX file."""

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from metafit.backends import QUANTISED
from metafit.building.networks import load_network
from metafit.building.options import BuildOptions
from metafit.bundle.comparison import Score, compare, floor_db, require_floors
from metafit.bundle.measures import Arrays
from metafit.calibration.half import fit_into_half
from metafit.errors import InputError
from metafit.export.pipeline import optimised, single_graph
from metafit.export.trace import trace
from metafit.files import write_atomically
from metafit.graphs.nodes import serialise
from metafit.models.weight_files import is_named_like_weights
from metafit.runtime.onnxruntime_cpu import load_graph
from metafit.runtime.probe import in_each_place

log = logging.getLogger(__name__)


def export_onnx(
    options: BuildOptions,
    *,
    portable: bool = False,
    dynamic_batch: bool = False,
    all_outputs: bool = False,
) -> tuple[Score, tuple[str, ...]]:
    """Write the network as one file, once it has matched PyTorch on the CPU.

    It gives the network's result, or with `all_outputs` also the others of its signature.
    Returns its score, and the layers that FP16 could not hold.
    """
    output, precision = options.output, options.precision or "fp32"
    if precision in QUANTISED:
        raise InputError(f"{precision} needs calibration: use metafit-export build")
    if output.is_dir() or is_named_like_weights(output) or output.suffix.lower() == ".pkl":
        raise InputError(f"-o {output}: name an .onnx file to write")
    network, described = load_network(options, precision, max_batch=2 if dynamic_batch else 1)
    size, half = described.signature.size, precision == "fp16"
    log.info("exporting %s at %dx%d", network.architecture, *size)
    answer = network.answer(pixels := network.probe(size))
    traced = trace(network, size)
    wanted = [x.name for x in described.signature.outputs[: None if all_outputs else 1]]
    form = partial(
        single_graph, half=half, portable=portable, dynamic_batch=dynamic_batch, outputs=wanted
    )

    def worst_score(model: ir.Model) -> Score:
        graph = serialise(form(model, emulated=True))

        def run(items: Sequence[Arrays], wanted: Sequence[str]) -> list[Arrays]:
            inputs = [network.inputs(item) for item in items]
            batch = {name: np.concatenate([each[name] for each in inputs]) for name in inputs[0]}
            made = load_graph(graph, options.threads, batch=len(items))(batch)
            return [{name: made[name][place] for name in wanted} for place in range(len(items))]

        results = in_each_place(run, pixels, wanted, described.max_batch)
        return min(min(compare(described, pixels, made, answer)) for made in results)

    log.info("comparing with PyTorch")
    model = optimised(traced)
    fp32_layers: tuple[str, ...] = ()
    if half:
        inputs, floor = [network.inputs(pixels)], floor_db(described)
        model, fp32_layers = fit_into_half(
            model, traced, inputs, lambda graph: worst_score(graph).margin_db, floor
        )
    require_floors([score := worst_score(model)])
    write_atomically(output, serialise(form(model)))
    return score, fp32_layers
