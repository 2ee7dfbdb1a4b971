"""`metafit-export onnx`."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from metafit.backends import QUANTISED, Precision
from metafit.building.options import check_size
from metafit.bundle.measures import measure_of
from metafit.bundle.signature import Corners, Size
from metafit.calibration.half import fit_into_half
from metafit.errors import AccuracyError, InputError
from metafit.evaluation.parity import mirrored
from metafit.export.pipeline import optimised, single_graph
from metafit.export.trace import trace
from metafit.files import write_atomically
from metafit.graphs.nodes import serialise
from metafit.models.checkpoint import load_for_export
from metafit.models.weight_files import SUFFIXES
from metafit.runtime.onnxruntime_cpu import load_graph

log = logging.getLogger(__name__)


class Exported(NamedTuple):
    score: str
    """Against PyTorch, with its unit."""
    fp32_layers: tuple[str, ...]


def export_onnx(
    checkpoint: Sequence[Path],
    output: Path,
    *,
    size: Size | None = None,
    corners: Corners | None = None,
    precision: Precision = "fp32",
    portable: bool = False,
    dynamic_batch: bool = False,
    threads: int | None = None,
) -> Exported:
    """Write the network as one file, once it has matched PyTorch on the CPU."""
    check_size(size)
    if precision in QUANTISED:
        raise InputError(f"{precision} needs calibration: use metafit-export build")
    if output.is_dir() or output.suffix.lower() in {*SUFFIXES, ".pkl"}:
        raise InputError(f"-o {output}: name an .onnx file to write")
    loaded, size = load_for_export(checkpoint, corners, size)
    network, half = loaded.network, precision == "fp16"
    log.info("exporting %s at %dx%d", network.architecture, *size)
    traced, result, probe = (
        trace(network, size),
        network.signature(size).result,
        network.probe(size),
    )
    measure, items = measure_of(result), [probe, mirrored(probe)] if dynamic_batch else [probe]
    floor, inputs = measure.floors[precision], [network.inputs(pixels) for pixels in items]
    batch = {name: np.concatenate([each[name] for each in inputs]) for name in inputs[0]}
    expected = [network.answer(pixels)[result.name] for pixels in items]

    form = partial(single_graph, half=half, portable=portable, dynamic_batch=dynamic_batch)

    def score(model: ir.Model) -> float:
        graph = form(model, emulated=True)
        made = load_graph(serialise(graph), threads, batch=len(items))(batch)[result.name]
        return min(map(measure.score, made, expected))

    def margin(model: ir.Model) -> float:
        return measure.to_db(score(model)) - measure.to_db(floor)

    log.info("comparing with PyTorch")
    model = optimised(traced)
    fp32_layers: tuple[str, ...] = ()
    if half:
        model, fp32_layers = fit_into_half(model, traced, inputs, margin, measure.to_db(floor))
    if (found := score(model)) < floor:
        raise AccuracyError(
            f"the graph is {measure.show(found)} from PyTorch, and the floor for {precision} is "
            f"{measure.show(floor)}"
        )
    write_atomically(output, serialise(form(model)))
    return Exported(measure.show(found), fp32_layers)
