"""What a plain backdrop looks like everywhere in the frame, behind the garment too."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

Floats = NDArray[np.floating[Any]]
Region = NDArray[np.bool_]

_RIM = 3
_LEAST_NOISE = 0.5  # rounding to 8 bits


@dataclass(frozen=True)
class Backdrop:
    colours: Floats
    """H×W×3."""
    noise: float
    """The typical distance, in grey levels, of a backdrop pixel from its colour."""


def fit_backdrop(pixels: Floats) -> Backdrop:
    """Fit a smooth surface to the frame's rim, then to all that continues it inwards."""
    rim = np.ones(pixels.shape[:2], np.bool_)
    rim[_RIM:-_RIM, _RIM:-_RIM] = False
    backdrop = _fit(pixels, rim, degree=2)
    calm = ndimage.uniform_filter(pixels, (3, 3, 1))
    for degree in (2, 4, 4):
        alike = length(calm - backdrop.colours) < 1 + 2 * backdrop.noise
        seen = ndimage.binary_propagation(rim & alike, mask=alike)
        seen[1::2] = seen[:, 1::2] = False
        backdrop = _fit(pixels, seen | rim, degree)
    return backdrop


def length(colours: Floats) -> Floats:
    """Of differences in colour, scaled so that a step of one grey level is 1."""
    squares: Floats = np.einsum("...c,...c", colours, colours)
    return np.sqrt(squares / 3)


def _fit(pixels: Floats, where: Region, degree: int) -> Backdrop:
    """A polynomial for each channel, reweighted until the garment and shadows count for nothing."""
    down, across = (
        np.polynomial.legendre.legvander(np.linspace(-1, 1, side), degree) for side in where.shape
    )
    i, j = np.nonzero(np.add.outer(range(degree + 1), range(degree + 1)) <= degree)
    rows, columns = np.nonzero(where)
    terms, samples = down[rows][:, i] * across[columns][:, j], pixels[where]
    middle = np.median(samples, axis=0)
    samples = samples - middle
    # The rim alone leaves the centre open, so the flattest surface that fits is preferred.
    stiffness = np.diag(1e-5 * len(samples) * (i + j) ** 2.0 + 1e-9)
    misfit = samples
    for _ in range(6):
        errors = length(misfit)
        # Shadows only darken: without this bias the surface sags into one that reaches the rim.
        tolerance = _noise(errors) * np.where(misfit.sum(axis=1) > 0, 5, 2)
        weights = 1 / (1 + (errors / tolerance) ** 2) ** 2
        weighted = terms.T * weights
        factors = np.linalg.solve(weighted @ terms + stiffness, weighted @ samples)
        misfit = samples - terms @ factors
    colours = (down[:, None, i] * across[:, j]) @ factors + middle
    return Backdrop(colours.clip(0, 255).astype(np.float32), _noise(length(misfit)))


def _noise(errors: Floats) -> float:
    return max(float(np.median(errors)), _LEAST_NOISE)
