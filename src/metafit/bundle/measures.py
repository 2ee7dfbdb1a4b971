"""How far a result is from its reference."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from metafit.backends import Precision
from metafit.bundle.signature import Output, Signature

Arrays = Mapping[str, NDArray[Any]]


def psnr(result: ArrayLike, reference: ArrayLike, peak: float = 2.0) -> float:
    """Peak signal-to-noise ratio in dB, or -inf for a NaN. A peak of 2 suits [-1, 1]."""
    result, reference = np.asarray(result, np.float64), np.asarray(reference, np.float64)
    if result.shape != reference.shape:
        raise ValueError(f"cannot compare shape {result.shape} with {reference.shape}")
    if not (np.isfinite(result).all() and np.isfinite(reference).all()):
        return -math.inf
    # An exact match gets 200 dB, since JSON has no infinity.
    return -10 * math.log10(max(np.mean((result - reference) ** 2) / peak**2, 1e-20))


def flow_error(flow: ArrayLike, reference: ArrayLike) -> float:
    """The mean distance in pixels between the end points of two 2 × H × W grids."""
    dx, dy = np.asarray(flow, np.float64) - np.asarray(reference)
    height, width = dx.shape
    return float(np.hypot(dx * (width - 1) / 2, dy * (height - 1) / 2).mean())


def ssim(result: ArrayLike, reference: ArrayLike, peak: float = 2.0) -> float:
    """Wang et al.'s structural similarity of two C × H × W pictures in [-peak / 2, peak / 2].

    The window is their 11 × 11 Gaussian, and the result the mean over channels and whole windows.
    """
    from scipy.ndimage import gaussian_filter  # slow to import, and loading a bundle needs none

    def local(values: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.asarray(gaussian_filter(values, (0, 1.5, 1.5), radius=5))[:, 5:-5, 5:-5]

    x, y = (np.asarray(picture, np.float64) / peak + 0.5 for picture in (result, reference))
    mean_x, mean_y = local(x), local(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
    structure = (2 * (local(x * y) - product) + 0.03**2) / (local(x**2 + y**2) - squares + 0.03**2)
    return float((luminance * structure).mean())


def mask_iou(mask: ArrayLike, reference: ArrayLike) -> float:
    """Intersection over union of where two masks exceed a half; 1 if neither ever does."""
    first, second = np.asarray(mask) > 0.5, np.asarray(reference) > 0.5
    union = np.count_nonzero(first | second)
    return float(np.count_nonzero(first & second) / union) if union else 1.0


def agreement(scores: ArrayLike, reference: ArrayLike) -> float:
    """The percentage of pixels with the same label, given C × H × W scores."""
    if psnr(scores, reference) == -math.inf:
        return -math.inf
    return 100 * float(np.mean(np.argmax(scores, 0) == np.argmax(reference, 0)))


@dataclass(frozen=True)
class Measure:
    """A score that rises as a result nears its reference, with its floors."""

    key: str
    unit: str
    score: Callable[[ArrayLike, ArrayLike], float]
    floors: Mapping[Precision, float]
    """The lowest score allowed for any tensor on any photo."""
    mean_floor: float
    """The lowest mean over photos allowed in 8 bits; single photos may fall far below it."""
    to_db: Callable[[float], float] = float
    """Converts a score to dB, in which twice the rounding error costs 6."""
    from_db: Callable[[float], float] = float

    def show(self, score: float) -> str:
        return f"{round(score, 2 if '%' in self.unit else 1):g}{self.unit}"


PSNR = Measure("psnr_db", " dB", psnr, {"fp32": 80, "fp16": 50, "int8": 20, "fp8": 20}, 40)
AGREEMENT = Measure(
    "labels_alike_percent",
    "% of labels alike",
    agreement,
    {"fp32": 99.9, "fp16": 99, "int8": 80, "fp8": 80},
    97,
    # A label flips where the error exceeds its lead, so their share grows as the error does.
    to_db=lambda percent: -20 * math.log10(max(1 - percent / 100, 1e-4)),
    from_db=lambda decibels: 100 - 100 * 10 ** (-decibels / 20),
)


def measure_of(output: Output) -> Measure:
    return AGREEMENT if output.kind == "labels" else PSNR


def scored_outputs(signature: Signature) -> list[str]:
    """Name the outputs that a probe's score covers: the result, and others of its measure."""
    result, *others = signature.outputs
    alike = (x for x in others if measure_of(x) is measure_of(result) and not x.hard_edged)
    return [x.name for x in (result, *alike)]


def figures(signature: Signature, made: Arrays, expected: Arrays) -> dict[str, float]:
    """Measure the result's score, and SSIM, flow error or IoU for outputs of those kinds."""
    result, found = signature.result, {}
    found[measure_of(result).key] = measure_of(result).score(
        made[result.name], expected[result.name]
    )
    for output in signature.outputs:
        if output.kind in _FIGURES:
            key, figure = _FIGURES[output.kind]
            found[key.format(output.name)] = figure(made[output.name], expected[output.name])
    return found


_FIGURES: dict[str, tuple[str, Callable[[ArrayLike, ArrayLike], float]]] = {
    "picture": ("ssim", ssim),
    "flow": ("{}_error_px", flow_error),
    "mask": ("{}_iou", mask_iou),
}
