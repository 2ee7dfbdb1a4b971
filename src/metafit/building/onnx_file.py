"""`metafit-export onnx`."""

import logging
from collections.abc import Sequence
from pathlib import Path

from metafit.building.options import check_size
from metafit.building.parity import FLOORS_DB
from metafit.building.reference import network_inputs, probe_pixels, reference
from metafit.errors import AccuracyError, InputError
from metafit.export.graph import serialise
from metafit.export.pipeline import single_graph
from metafit.export.precision import emulate_half
from metafit.export.trace import INPUT_CHANNELS, trace
from metafit.files import write_atomically
from metafit.manifest import Precision
from metafit.models.checkpoint import load_checkpoint
from metafit.models.weight_files import SUFFIXES
from metafit.quality import psnr
from metafit.runtime.onnxruntime_cpu import load_graph

log = logging.getLogger(__name__)


def export_onnx(
    checkpoint: Sequence[Path],
    output: Path,
    *,
    size: tuple[int, int],
    precision: Precision = "fp32",
    portable: bool = False,
    dynamic_batch: bool = False,
) -> float:
    """Write the pipeline as one file, and return its PSNR against PyTorch on the CPU."""
    check_size(size)
    if precision not in ("fp32", "fp16"):
        raise InputError(f"{precision} needs calibration: use metafit-export build")
    if output.is_dir() or output.suffix.lower() in SUFFIXES:
        raise InputError(f"-o {output}: name an .onnx file to write")
    network = load_checkpoint(*checkpoint).network
    log.info("exporting %s at %dx%d", network.architecture, *size)
    traced, half = trace(network, size), precision == "fp16"
    model = single_graph(traced, half=half, portable=portable, dynamic_batch=dynamic_batch)

    log.info("comparing with PyTorch")
    executed = model
    if half:
        executed = single_graph(traced, half=True, portable=False)
        emulate_half(executed)
    pixels = probe_pixels(size)
    inputs = zip(INPUT_CHANNELS, network_inputs(pixels), strict=True)
    result = load_graph(serialise(executed))({name: value.numpy() for name, value in inputs})
    score = psnr(result["tryon"][0], reference(network, pixels)["tryon"])
    if score < FLOORS_DB[precision]:
        raise AccuracyError(
            f"the graph is {score:.1f} dB from PyTorch, and the floor for {precision} is "
            f"{FLOORS_DB[precision]:g} dB"
        )
    write_atomically(output, serialise(model))
    return score
