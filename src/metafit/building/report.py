"""What a quantised build says of itself: figures as JSON, and a sheet of its worst pairs."""

import io
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from PIL.PngImagePlugin import PngInfo

from metafit import records
from metafit.building.fidelity import Fidelity
from metafit.building.reference import Arrays
from metafit.building.sidecars import Sidecars, mark
from metafit.files import write_atomically
from metafit.manifest import BackendName, Precision
from metafit.runtime.backend import Backend, Tensors
from metafit.sheets import Picture, sheet, tensor_picture

FORMAT_VERSION = 1
PAIRS_SHOWN = 4

_DIFFERENCE_GAIN = 10
_TIMINGS = 11
_NOTICEABLE = 1.05


@dataclass(frozen=True)
class Speed:
    device: str
    float_precision: Precision
    float_ms: float
    quantised_ms: float
    speedup: float
    faster: bool


@dataclass(frozen=True)
class FloatLayer:
    name: str
    work_share: float
    damage_share: float
    """Of the squared error that quantising every layer would cause."""


@dataclass(frozen=True)
class Report:
    format: str = field(default=mark("report"), init=False)
    format_version: int = field(default=FORMAT_VERSION, init=False)
    bundle_fingerprint: str
    precision: Precision
    backend: BackendName
    emulated: bool
    """The figures are the graph's, on the CPU, because the bundle could not run here."""
    range_method: str
    calibration_pairs: int
    min_psnr_db: float
    assured_psnr_db: float
    quantised_layers: int
    quantised_work_share: float
    speed: Speed | None
    held_out: Fidelity
    float_layers: tuple[FloatLayer, ...]


def compare_speed(
    quantised: Backend, floating: Backend, precision: Precision, pixels: Arrays
) -> Speed:
    """Medians of runs that take turns, so that a busy machine slows both."""
    timers = [backend.timer([pixels], ["picture"]) for backend in (floating, quantised)]
    _, *runs = [[timer() for timer in timers] for _ in range(1 + _TIMINGS)]
    slow, fast = (1000 * statistics.median(times) for times in zip(*runs, strict=True))
    device = quantised.describe()["device"]
    return Speed(device, precision, slow, fast, slow / fast, slow / fast >= _NOTICEABLE)


def draw_sheet(precision: Precision, pairs: Iterable[tuple[Arrays, Tensors, Tensors]]) -> bytes:
    """A PNG with a row for each pair's pixels, FP32's answer and the bundle's."""
    rows: list[list[Picture]] = [
        [
            pixels["person_pixels"],
            pixels["garment_pixels"],
            tensor_picture(expected["tryon"]),
            tensor_picture(result["tryon"]),
            tensor_picture(_DIFFERENCE_GAIN * np.abs(result["tryon"] - expected["tryon"]) - 1),
        ]
        for pixels, expected, result in pairs
    ]
    titles = ["person", "garment", "fp32", precision, f"difference x{_DIFFERENCE_GAIN}"]
    content, notes = io.BytesIO(), PngInfo()
    notes.add_text("Software", mark("sheet"))
    sheet(rows, titles).save(content, "PNG", pnginfo=notes)
    return content.getvalue()


def write_report(sidecars: Sidecars, report: Report, picture: bytes) -> None:
    write_atomically(sidecars.report, records.to_json(report))
    write_atomically(sidecars.sheet, picture)
