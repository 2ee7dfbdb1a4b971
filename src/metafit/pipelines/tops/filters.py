"""Small image filters that framing, placing and compositing share."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from metafit.images.decode import Pixels
from metafit.pipelines.tops.pose import Floats


def extended(values: Floats, known: NDArray[np.bool_]) -> Floats:
    """Keep `values` where they are known, and fill the rest with a mean of the nearest known."""
    weight = cv2.merge([known.astype(np.float32)] * (values.size // known.size))
    weighted = values * weight
    total, count = weighted + 1e-9 * values, weight + 1e-9
    for side, share in ((5, 1e-2), (15, 1e-4), (61, 1e-6)):
        total += share * cv2.blur(weighted, (side, side))
        count += share * cv2.blur(weight, (side, side))
    return np.asarray(total / count, np.float32)


def disc(radius: float) -> NDArray[Any]:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * max(1, round(radius)) + 1,) * 2)


def halved(picture: NDArray[Any]) -> NDArray[Any]:
    return cv2.resize(picture, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def ramp(values: NDArray[Any], low: float, high: float) -> Floats:
    return np.asarray(((values - low) / (high - low)).clip(0, 1), np.float32)


def largest(difference: NDArray[Any]) -> Floats:
    red, green, blue = cv2.split(np.abs(difference))
    return np.asarray(np.maximum(np.maximum(red, green), blue), np.float32)


def colour_shares(picture: Pixels, region: NDArray[np.bool_]) -> Floats:
    """Give for each pixel the share of `region` that has about the same colour."""
    bins = (picture // 32).astype(np.intp) @ (64, 8, 1)
    counts = np.bincount(bins[region], minlength=512)
    return np.asarray(counts[bins] / max(1, counts.sum()), np.float32)
