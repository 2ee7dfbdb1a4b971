"""How far a result is from its reference."""

import math

import numpy as np
from numpy.typing import ArrayLike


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
