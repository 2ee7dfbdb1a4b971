"""Small image filters that framing, placing and compositing share."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from metafit.pipelines.tops.pose import Floats


def extended(values: Floats, known: NDArray[np.bool_]) -> Floats:
    """Keep `values` where they are known, and fill the rest with a mean of the nearest known."""
    channels = values.size // known.size
    weight = known.astype(np.float32)
    weighted = cv2.copyTo(values, known.view(np.uint8), np.zeros_like(values))

    def spread(layer: NDArray[Any]) -> NDArray[Any]:
        small = halved(halved(layer))  # The far reaches need no detail.
        far = cv2.addWeighted(cv2.blur(small, (3, 3)), 1e-2, cv2.blur(small, (15, 15)), 1e-4, 0)
        return cv2.add(cv2.blur(layer, (5, 5)), cv2.resize(far, known.shape[::-1]))

    total = cv2.scaleAdd(values, 1e-7, spread(weighted))
    filled = cv2.divide(total, cv2.merge([spread(weight) + 1e-7] * channels))
    return np.asarray(cv2.copyTo(values, known.view(np.uint8), filled), np.float32)


def grown(region: NDArray[np.bool_], radius: float) -> NDArray[np.bool_]:
    return np.asarray(cv2.dilate(region.view(np.uint8), disc(radius))).view(bool)


def touching(region: NDArray[np.bool_], seeds: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Keep the pieces of `region` that hold any of `seeds`, which must lie in it."""
    count, pieces = cv2.connectedComponents(region.view(np.uint8))
    return np.asarray((np.bincount(pieces[seeds], minlength=count) > 0).take(np.asarray(pieces)))


def disc(radius: float) -> NDArray[Any]:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * max(1, round(radius)) + 1,) * 2)


def halved(picture: NDArray[Any]) -> NDArray[Any]:
    return cv2.resize(picture, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def stepped(layer: Floats, steps: NDArray[Any]) -> Floats:
    """Give each pixel the value from its step away, x then y."""
    relative = cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP
    moved = cv2.remap(layer, steps, None, relative, None, cv2.BORDER_REPLICATE)
    return np.asarray(moved, np.float32)


def ramp(values: NDArray[Any], low: float, high: float) -> Floats:
    rising = np.subtract(values, low, dtype=np.float32)
    rising *= 1 / (high - low)
    return np.asarray(rising.clip(0, 1, rising))


def largest(difference: NDArray[Any]) -> Floats:
    red, green, blue = cv2.split(np.abs(difference))
    return np.asarray(np.maximum(np.maximum(red, green), blue), np.float32)


def colour_bins(picture: NDArray[Any], levels: int = 8) -> NDArray[np.uint16]:
    """Number each pixel's colour, with up to 16 levels in each channel."""
    red, green, blue = (x.astype(np.uint16) for x in cv2.split(picture // (256 // levels)))
    return np.asarray((16 * red + green) * 16 + blue, np.uint16)


def colour_shares(bins: NDArray[np.uint16], region: NDArray[np.bool_]) -> Floats:
    """Give for each pixel the share of `region` that has about the same colour."""
    counts = cv2.calcHist([bins], [0], region.view(np.uint8), [4096], [0, 4096]).ravel()
    return np.asarray((counts / max(1, counts.sum())).take(bins), np.float32)
