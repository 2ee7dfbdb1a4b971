"""Cloth of the backdrop's own colour, found by its outline.

No single pixel of such cloth differs from the backdrop by more than the noise, but a step of a
few grey levels shows once it is averaged along its length.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from metafit.images.backdrop import Floats, Region
from metafit.images.evidence import LUMA, Evidence

_LEAST_SLOPE = 0.4  # grey levels a pixel; below it, JPEG's banding would pass for an outline
_BY_WALLS = np.array([-0.2, -0.2, -0.1, -0.01, 0.05])


def weigh_outlines(difference: Floats, found: Region) -> Evidence:
    """Evidence for `found` and all that faint edges enclose. `difference` is from the backdrop."""
    steps = _steps(difference @ LUMA, found)  # JPEG's blocks leave false edges in colour
    labels, _ = ndimage.label(found | (steps > 1), np.ones((3, 3)))
    edges = (labels > 0) & (np.bincount(labels.ravel()) > 30)[labels]  # noise makes short ones
    garment = _BY_WALLS[_walls(edges) + _walls(edges.T).T] + found
    below, beside = (steps[1:] + steps[:-1]) / 2, (steps[:, 1:] + steps[:, :-1]) / 2
    return Evidence(garment, 0.02 + 1 / (1 + below**2) ** 2, 0.02 + 1 / (1 + beside**2) ** 2)


def _steps(light: Floats, found: Region) -> Floats:
    """Over 1 where noise would rarely make such an edge."""
    fine, coarse = (ndimage.gaussian_gradient_magnitude(light, blur) for blur in (1.5, 5))
    least = max(2 * float(np.median(fine[~found])), _LEAST_SLOPE)
    # More blur flattens a step, but hardly a shadow.
    steps: Floats = np.maximum(fine - 1.2 * coarse, 0) / least
    return steps


def _walls(edges: Region) -> NDArray[np.int_]:
    """On how many sides, of above and below, each pixel has an edge."""
    above = edges.cumsum(axis=0)
    walls: NDArray[np.int_] = np.sign(above) + np.sign(above[-1] - above + edges)
    return walls
