"""What each pixel, and each link between two, says about where the garment is.

A soft shadow and a grey garment have the same colours. What parts them is that the garment ends
in a step and the shadow in a ramp. Evidence is in units of one link cut through flat colour.
The constants were chosen with benchmarks/masks.py.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from metafit.images.backdrop import Backdrop, Floats, Region, length

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_DEEPEST_SHADOW = 0.5  # of the backdrop's brightness


@dataclass(frozen=True)
class Evidence:
    garment: Floats
    """H×W: positive for the garment, negative for the backdrop."""
    below: Floats
    """(H−1)×W: the cost of an outline under each pixel, 1 in flat colour and near 0 at a step."""
    beside: Floats
    """H×(W−1): the same to its right."""


def weigh(pixels: Floats, backdrop: Backdrop) -> Evidence:
    noise, difference = backdrop.noise, pixels - backdrop.colours
    lighter = difference @ LUMA
    # JPEG's ripples grow with the contrast nearby, and reach twice as far in colour as in light.
    contrast = ndimage.maximum_filter(abs(lighter), 9)
    tint = ndimage.maximum_filter(length(difference - lighter[..., None]), 15)

    rim = np.ones(lighter.shape, np.bool_)
    rim[1:-1, 1:-1] = False
    alike = length(difference) < 0.5 + 2 * noise + 0.025 * contrast + 0.11 * tint
    bare: Region = ndimage.binary_propagation(rim & alike, mask=alike)

    # Foreign: a colour that no shadow on this backdrop would have.
    unexplained = length(pixels - shaded(pixels, backdrop.colours))
    foreign = _beyond(unexplained, 0.5 + 2.5 * noise + 0.04 * contrast + 0.22 * tint)

    sharp = (pixels + (pixels @ LUMA)[..., None]) / 2  # JPEG keeps light sharper than colour
    below, beside = _steps(sharp), _steps(sharp.swapaxes(0, 1)).T
    textured = _beyond(_roughness(below, beside), 2 * noise + 0.1 * contrast + 0.05 * tint)

    # Of what could be either, shadows hug the outline: they lie next to foreign colours, and
    # never far from the bare backdrop.
    hugging = np.minimum(ndimage.uniform_filter(foreign, 15) / 0.15, 1)
    depth = ndimage.distance_transform_edt(~bare)
    inland = _beyond(depth, 14) * (1 - hugging)
    either = 0.0075 + 0.03 * inland - 0.04 * hugging
    # Where cloth and shadow meet in one grey, only the ramp tells where the shadow begins.
    either -= 0.08 * _ramps(lighter, depth) * (1 - foreign)

    garment = np.where(bare, -0.08, 0.3 * foreign + 0.1 * textured + either) - rim * (1 - foreign)
    bold = (foreign == 1) & (length(difference) > contrast / 2)
    striped = _between_stripes(bold, 4) | _between_stripes(bold.T, 5).T
    garment += 0.15 * striped
    faint = 1.5 * noise + 0.02 * (contrast + tint)
    return Evidence(garment, _cost(below / faint[1:]), _cost(beside / faint[:, 1:]))


def shaded(pixels: Floats, colours: Floats, deepest: float = _DEEPEST_SHADOW) -> Floats:
    """`colours` under the shadow that comes nearest to each pixel's brightness."""
    shade = (pixels @ LUMA + 4) / (colours @ LUMA + 4)
    darker: Floats = colours * shade.clip(deepest, 1)[..., None]
    return darker


def _beyond(values: Floats, tolerance: Floats | float) -> Floats:
    """0 up to the tolerance, rising to 1 at twice that."""
    return np.clip(values / tolerance - 1, 0, 1)


def _ramps(lighter: Floats, depth: Floats) -> Region:
    """Shade that deepens steadily on the way in from the bare backdrop. Cloth's own lightens."""
    fine, coarse, inwards = (
        np.array(np.gradient(ndimage.gaussian_filter(plane, blur)))
        for plane, blur in ((lighter, 1), (lighter, 2), (depth, 2))
    )
    steady = np.hypot(*(fine - coarse)) < 0.35 * np.hypot(*coarse)  # a step flattens under blur
    ramps: Region = steady & ((coarse * inwards).sum(axis=0) < -1) & (lighter < 0) & (depth < 20)
    return ramps


def _between_stripes(bold: Region, least_edges: int) -> Region:
    """Gaps among bands that lie one above another. Across a sleeve and its gap are three edges."""
    bands = bold | ndimage.binary_closing(bold, np.ones((3, 3)))
    edges = np.diff(bands, axis=0, prepend=False).astype(np.uint8)
    several = ndimage.convolve1d(edges, np.ones(49), axis=0, mode="constant") >= least_edges
    gaps: Region = bands | (ndimage.binary_closing(bands, np.ones((17, 1))) & several)
    return gaps & ~bold


def _steps(pixels: Floats) -> Floats:
    """The change from each row to the next, less the slope that goes on above and below it."""
    changes = np.diff(pixels, axis=0)
    around = np.pad(changes, [(2, 2), (0, 0), (0, 0)], "edge")
    above, under = around[:-4], around[4:]
    slope = np.clip(0, np.minimum(above, under), np.maximum(above, under))
    # A soft edge is steeper in its middle than to either side.
    return np.maximum(length(changes - slope) - length(slope) / 2, 0)


def _roughness(below: Floats, beside: Floats) -> Floats:
    """Steps on both sides of a pixel, which a lone edge does not give."""
    down, across = np.pad(below, [(1, 1), (0, 0)]), np.pad(beside, [(0, 0), (1, 1)])
    both = np.minimum(down[1:] + across[:, 1:], down[:-1] + across[:, :-1])
    averaged: Floats = ndimage.uniform_filter(both, 3)
    return averaged


def _cost(steps: Floats) -> Floats:
    return 0.005 + 1 / (1 + steps**2)
