"""A quantised build's report and sheet. They show the user's photos, so they stay unshipped."""

import io
import logging
import statistics
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from PIL.PngImagePlugin import PngInfo

from metafit.backends import BackendName, Precision
from metafit.bundle import Bundle
from metafit.bundle.measures import Arrays
from metafit.bundle.signature import Signature
from metafit.errors import InputError
from metafit.evaluation.fidelity import Compared, Fidelity
from metafit.files import check_replaceable, to_json, write_atomically
from metafit.runtime.backend import Backend
from metafit.sheets import Picture, sheet, tensor_picture

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sidecars:
    """The paths of the files that a quantised build writes beside its bundle."""

    ranges: Path
    report: Path
    sheet: Path

    @classmethod
    def beside(cls, bundle: Path) -> Self:
        folder = bundle.resolve()
        suffixes = ("ranges.json", "report.json", "sheet.png")
        return cls(*(folder.with_name(f"{folder.name}.{suffix}") for suffix in suffixes))

    def check_replaceable(self) -> None:
        """Raise InputError if one of these is a file that metafit did not write."""
        for kind, path in vars(self).items():
            _check_replaceable(path, kind)

    def remove_report(self) -> None:
        """Remove the report and the sheet of a bundle that has been replaced."""
        for kind, path in (("report", self.report), ("sheet", self.sheet)):
            with suppress(InputError, FileNotFoundError):
                _check_replaceable(path, kind)
                path.unlink()
                log.info("removed %s, which described the previous bundle", path)


def _check_replaceable(path: Path, kind: str) -> None:
    check_replaceable(path, f"{kind} file", f"(?s)^.{{0,128}}metafit-{kind}".encode())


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
    """Its share of the squared error that quantising every layer would cause."""


@dataclass(frozen=True)
class QuantisationReport:
    """What quantising cost in accuracy and gained in speed."""

    precision: Precision
    backend: BackendName
    emulated: bool
    """The figures are the graph's, on the CPU, because the bundle could not run here."""
    range_method: str
    calibration_pairs: int
    floor: float
    assured: float
    """The held-out mean less its sampling error. Like `floor`, in the result's measure."""
    quantised_layers: int
    quantised_work_share: float
    speed: Speed | None
    held_out: Fidelity
    float_layers: tuple[FloatLayer, ...]


def compare_speed(
    quantised: Backend, floating: Backend, precision: Precision, pixels: Arrays, result: str
) -> Speed:
    """Time both back ends in turns, so that a busy machine slows both, and take medians."""
    timers = [backend.timer([pixels], [result]) for backend in (floating, quantised)]
    _, *runs = [[timer() for timer in timers] for _ in range(1 + _TIMINGS)]
    slow, fast = (1000 * statistics.median(times) for times in zip(*runs, strict=True))
    device = quantised.describe()["device"]
    return Speed(device, precision, slow, fast, slow / fast, slow / fast >= _NOTICEABLE)


def draw_sheet(signature: Signature, precision: Precision, pairs: Iterable[Compared]) -> bytes:
    """Draw a PNG with a row for each pair's pixels, the bundle's result and FP32's."""
    photos, result = [x for x in signature.inputs if x.kind == "picture"], signature.result
    rows: list[list[Picture]] = []
    for (_, pixels, answer), outputs in pairs:
        made, expected = (tensor_picture(x[result.name], result.kind) for x in (outputs, answer))
        difference = np.abs(np.asarray(made, int) - np.asarray(expected)) * _DIFFERENCE_GAIN
        shown = [expected, made, difference.clip(0, 255).astype(np.uint8)]
        rows.append([*(pixels[x.pixels] for x in photos), *shown])
    titles = [*(x.name for x in photos), "fp32", precision, f"difference x{_DIFFERENCE_GAIN}"]
    content, notes = io.BytesIO(), PngInfo()
    notes.add_text("Software", "metafit-sheet")
    sheet(rows, titles).save(content, "PNG", pnginfo=notes)
    return content.getvalue()


def write_report(bundle: Bundle, report: QuantisationReport, picture: bytes) -> None:
    """Write the report and the sheet beside `bundle`."""
    sidecars, measure = Sidecars.beside(bundle.folder), next(iter(report.held_out.mean))
    names = {"floor": f"min_{measure}", "assured": f"assured_{measure}"}
    content = {names.get(name, name): value for name, value in vars(report).items()}
    head = {"format": "metafit-report", "format_version": FORMAT_VERSION}
    write_atomically(
        sidecars.report, to_json(head | {"bundle_fingerprint": bundle.fingerprint} | content)
    )
    write_atomically(sidecars.sheet, picture)
