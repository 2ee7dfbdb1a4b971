"""What a plain backdrop looks like everywhere in the frame, and how a photo differs from it."""

import cv2
import numpy as np

from metafit.images.planes import Floats, Region, highest, length, reached, rim

_LEAST_NOISE = 0.5  # rounding to 8 bits
_SHADES = 0.5, 1.1  # of the backdrop's brightness, from a deep shadow to a studio's uneven light
_LUMA_AND_CHROMA = np.array([[0.299, 0.587, 0.114], [0.4, -0.34, -0.06], [-0.17, -0.34, 0.51]])


class Contrast:
    """A photo against its backdrop, in grey levels."""

    def __init__(self, pixels: Floats) -> None:
        colours, self.noise = _fit_backdrop(pixels)
        light, red, blue = cv2.split(cv2.transform(pixels, _LUMA_AND_CHROMA))
        lit, back_red, back_blue = cv2.split(cv2.transform(colours, _LUMA_AND_CHROMA))
        self.pixels = pixels
        self.lighter: Floats = np.subtract(light, lit, dtype=np.float32)
        self.tint: Floats = np.asarray(cv2.magnitude(red - back_red, blue - back_blue))
        self.total: Floats = np.asarray(cv2.magnitude(self.lighter, self.tint))
        shade = ((light + 4) / (lit + 4)).clip(*_SHADES)
        hue = cv2.magnitude(red - back_red * shade, blue - back_blue * shade)
        # What is left once the backdrop is shaded or lit to come nearest to the pixel.
        self.unexplained: Floats = np.asarray(cv2.magnitude(light + 4 - (lit + 4) * shade, hue))
        # JPEG's ripples grow with the contrast nearby, and reach further in colour than in light.
        self.boldest = highest(abs(self.lighter), 9)
        self.ripples = self.boldest + 4 * highest(self.tint, 15)


def _fit_backdrop(pixels: Floats) -> tuple[Floats, float]:
    """A smooth surface through the rim and all that continues it inwards, and its noise."""
    height, width = pixels.shape[:2]
    rows, columns = (np.linspace(0, side - 1, 40).astype(int) for side in (height, width))
    samples = pixels[rows][:, columns]
    powers = np.polynomial.legendre.legvander(np.linspace(-1, 1, 40), 4)
    i, j = np.nonzero(np.add.outer(range(5), range(5)) <= 4)
    terms = powers[:, None, i] * powers[:, j]
    seen = edge = rim(samples.shape)
    for degree in (2, 2, 4, 4):
        used = i + j <= degree
        surface, noise = _fit(terms[..., used], (i + j)[used].astype(float), samples, seen)
        seen = edge | reached(edge, length(samples - surface) < 1 + 2 * noise)
    # The samples lie on the frame's corners, not in the middles of cells.
    spread = np.array([[39 / (width - 1), 0, 0], [0, 39 / (height - 1), 0]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    colours = cv2.warpAffine(
        surface, spread, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE
    )
    return np.asarray(colours), noise


def _fit(terms: Floats, degrees: Floats, samples: Floats, seen: Region) -> tuple[Floats, float]:
    """Least squares, reweighted until the garment and its shadow count for nothing."""
    middle = np.median(samples[seen], axis=0)
    known, wanted = terms[seen], samples[seen] - middle
    # The rim alone leaves the centre open, so the flattest surface that fits is preferred.
    stiffness = np.diag(1e-5 * len(wanted) * degrees**2.0 + 1e-9)
    misfit = wanted
    for _ in range(5):
        errors = length(misfit)
        noise = max(float(np.sort(errors)[len(errors) // 2]), _LEAST_NOISE)
        # Shadows only darken: without this bias the surface sags into one that reaches the rim.
        tolerance = noise * np.where(misfit.sum(axis=1) > 0, 5, 2)
        weighted = known.T / (1 + (errors / tolerance) ** 2) ** 2
        factors = np.linalg.solve(weighted @ known + stiffness, weighted @ wanted)
        misfit = wanted - known @ factors
    return (terms @ factors + middle).clip(0, 255).astype(np.float32), noise
