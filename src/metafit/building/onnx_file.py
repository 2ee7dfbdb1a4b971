"""`metafit-export onnx`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from metafit.building.half import fit_into_half
from metafit.building.options import check_size
from metafit.building.parity import FLOORS_DB
from metafit.building.reference import graph_inputs, probe_pixels, reference
from metafit.errors import AccuracyError, InputError
from metafit.export.graph import serialise
from metafit.export.pipeline import optimised, single_graph
from metafit.export.precision import emulate_half
from metafit.export.trace import trace
from metafit.files import write_atomically
from metafit.manifest import Corners, Precision
from metafit.models.checkpoint import load_for_export
from metafit.models.weight_files import SUFFIXES
from metafit.quality import psnr
from metafit.runtime.onnxruntime_cpu import load_graph

log = logging.getLogger(__name__)


class Exported(NamedTuple):
    psnr_db: float
    fp32_layers: tuple[str, ...]


def export_onnx(
    checkpoint: Sequence[Path],
    output: Path,
    *,
    size: tuple[int, int] | None = None,
    corners: Corners | None = None,
    precision: Precision = "fp32",
    portable: bool = False,
    dynamic_batch: bool = False,
    threads: int | None = None,
) -> Exported:
    """Write the pipeline as one file, once it has matched PyTorch on the CPU."""
    check_size(size)
    if precision not in ("fp32", "fp16"):
        raise InputError(f"{precision} needs calibration: use metafit-export build")
    if output.is_dir() or output.suffix.lower() in SUFFIXES:
        raise InputError(f"-o {output}: name an .onnx file to write")
    loaded, size = load_for_export(checkpoint, corners, size)
    log.info("exporting %s at %dx%d", loaded.network.architecture, *size)
    traced, pixels, floor = trace(loaded.network, size), probe_pixels(size), FLOORS_DB[precision]
    expected = reference(loaded.network, pixels)["tryon"]

    def score(graph: ir.Model) -> float:
        inputs = {name: value.numpy() for name, value in graph_inputs(pixels).items()}
        return psnr(load_graph(serialise(graph), threads)(inputs)["tryon"][0], expected)

    def half_score(marked: ir.Model) -> float:
        emulated = single_graph(marked, half=True, portable=False)
        emulate_half(emulated)
        return score(emulated)

    log.info("comparing with PyTorch")
    model, half = optimised(traced), precision == "fp16"
    fp32_layers: tuple[str, ...] = ()
    if half:
        model, fp32_layers = fit_into_half(model, traced, [pixels], half_score, floor)
    final = single_graph(model, half=half, portable=portable, dynamic_batch=dynamic_batch)
    decibels = half_score(model) if half else score(final)
    if decibels < floor:
        raise AccuracyError(
            f"the graph is {decibels:.1f} dB from PyTorch, and the floor for {precision} is "
            f"{floor:g} dB"
        )
    write_atomically(output, serialise(final))
    return Exported(decibels, fp32_layers)
