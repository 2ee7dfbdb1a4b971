"""Checks of one output against the others, which are equally tight in every precision."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metafit.bundle.manifest import BundledNetwork
from metafit.bundle.measures import Arrays
from metafit.bundle.signature import Corners
from metafit.errors import AccuracyError

_LEVEL = 1 / 127.5
_TOLERANCE = 0.75 * _LEVEL  # rounding to 8 bits takes half a level
_WARP_OUTPUTS = {"tryon", "flow", "warped_garment", "warped_mask", "blend_mask"}

_Errors = Iterator[tuple[str, NDArray[Any]]]


def require_consistent(
    network: BundledNetwork, pixels: Arrays, made: Arrays, answer: Arrays
) -> None:
    """Raise AccuracyError unless each of one item's outputs follows from the others."""
    for fault, error in (
        *_pixel_errors(network, made),
        *_warp_errors(network, pixels, made, answer),
    ):
        if not np.abs(error).max() <= _TOLERANCE:
            raise AccuracyError(fault)


def flow_places(flow: NDArray[Any], size: Sequence[int], corners: Corners) -> NDArray[Any]:
    """Turn a flow, 2 × H × W in [-1, 1], into the x and y that it reads in a picture of `size`."""
    middle = (np.array(size[::-1], np.float32).reshape(2, 1, 1) - 1) / 2
    return np.asarray(flow * (middle if corners == "aligned" else middle + 0.5) + middle)


def _pixel_errors(network: BundledNetwork, made: Arrays) -> _Errors:
    for output in network.signature.outputs:
        if output.pixels is None or output.pixels not in made:
            continue
        exact, levels = made[output.name], np.moveaxis(made[output.pixels], -1, 0)
        if output.kind == "labels":  # Either of two tied labels is right.
            chosen = np.arange(len(exact)).reshape(-1, 1, 1) == levels
            error = exact.max(0) - np.where(chosen, exact, -np.inf).max(0)
        else:
            error = levels * _LEVEL - 1 - exact.clip(-1, 1)
        yield f"{output.pixels} is not {output.name} in 8 bits", error


def _warp_errors(network: BundledNetwork, pixels: Arrays, made: Arrays, answer: Arrays) -> _Errors:
    """The composite reads the large garment through the flow, and relies on the masks to match."""
    if not made.keys() >= _WARP_OUTPUTS:
        return
    mask = np.moveaxis(pixels["mask_pixels"] >= 128, -1, 0).astype(np.float32)
    garment = (np.moveaxis(pixels["garment_pixels"], -1, 0) * _LEVEL - 1) * mask
    for name, source, padding in (
        ("warped_mask", np.pad(mask, ((0, 0), (1, 1), (1, 1))), 1),
        ("warped_garment", garment, 0),
    ):
        warped = _sample(source, made["flow"], network.corners, padding)
        yield f"{name} does not follow flow with {network.corners} corners", made[name] - warped
    if "blend_mask" not in answer:
        # Probes of formats 1 and 2 lack it. What shows through it was rendered within [-1, 1].
        blend = made["blend_mask"]
        excess = np.abs(made["tryon"] - made["warped_garment"] * blend) - (1 - blend)
        yield "blend_mask does not match tryon", np.maximum(excess, -blend).clip(0)


def _sample(
    source: NDArray[Any], flow: NDArray[Any], corners: Corners, padding: int
) -> NDArray[Any]:
    """Sample bilinearly. The flow does not count `padding` pixels at each edge of `source`."""
    last = np.reshape(source.shape[:0:-1], (2, 1, 1)) - 1  # x, then y
    size = [side - 2 * padding for side in source.shape[1:]]
    places = (flow_places(flow, size, corners) + padding).clip(0, last)
    first = np.minimum(places.astype(int), last - 1)
    (left, top), (across, down) = first, places - first
    terms = (
        source[:, top + dy, left + dx] * (1 - abs(dx - across)) * (1 - abs(dy - down))
        for dy, dx in product((0, 1), repeat=2)
    )
    return np.asarray(sum(terms))
