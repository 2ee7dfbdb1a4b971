"""How far a result is from its reference."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray


def psnr(result: ArrayLike, reference: ArrayLike, peak: float = 2.0) -> float:
    """In dB; the default peak suits pictures in [-1, 1]. NaN scores minus infinity."""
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
