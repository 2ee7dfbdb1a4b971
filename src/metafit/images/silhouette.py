"""A garment's silhouette against a plain backdrop, or the reason that there is none to trust."""

import math

import numpy as np
from PIL import Image
from scipy import ndimage

from metafit.errors import InputError
from metafit.images.backdrop import Floats, Region, fit_backdrop, length
from metafit.images.evidence import Evidence, weigh
from metafit.images.mincut import best_region

_WORKING_PIXELS = 256 * 192
_NO_BACKDROP = "there is no plain backdrop around the garment"
_NO_GARMENT = "no garment stands out from the backdrop"


def find_silhouette(photo: Image.Image, size: tuple[int, int]) -> Image.Image:
    """A small "L" image of the whole frame. `size` gives the photo's true proportions."""
    scale = min(1, math.sqrt(_WORKING_PIXELS / math.prod(size)))
    working = round(size[0] * scale), round(size[1] * scale)
    if min(working) < 16:
        raise _refusal("the picture is too small or narrow to find a garment in")
    pixels = np.asarray(photo.resize(working, Image.Resampling.BOX), np.float32)

    backdrop = fit_backdrop(pixels)
    if backdrop.noise > 8:
        raise _refusal(_NO_BACKDROP)
    evidence = weigh(pixels, backdrop)
    region = best_region(evidence.garment, evidence.below, evidence.beside)
    region |= ndimage.binary_closing(
        region, np.ones((7, 1))
    )  # the seam between dark and pale cloth
    garment = _main_pieces(ndimage.binary_fill_holes(region))
    if _runs_off_the_frame(garment) or _is_a_panel(garment):
        raise _refusal(_NO_BACKDROP)
    if not _has_an_outline(garment, length(pixels - backdrop.colours), evidence):
        raise _refusal(_NO_GARMENT)
    return Image.fromarray(garment).convert("L")


def _main_pieces(region: Region) -> Region:
    """Without specks, logos and tags."""
    labels, _ = ndimage.label(region, np.ones((3, 3)))
    areas = np.bincount(labels.ravel())
    areas[0] = 0
    if areas.max() < 0.01 * region.size:
        raise _refusal(_NO_GARMENT)
    if areas.max() < 0.4 * areas.sum():
        raise _refusal("several things stand out from the backdrop, not one garment")
    kept: Region = (areas > 0.05 * areas.max())[labels]
    return kept


def _runs_off_the_frame(garment: Region) -> bool:
    """A garment may touch the edges; a floor, a table or a scene takes the corners or much more."""
    edge = np.concatenate([garment[0], garment[-1], garment[:, 0], garment[:, -1]])
    corners = garment[[1, 1, -2, -2], [1, -2, 1, -2]]
    return bool(edge.mean() > 0.4 or corners.any())


def _is_a_panel(garment: Region) -> bool:
    """A whole photo between plain margins, as in a screenshot."""
    height, width = garment.any(axis=1).mean(), garment.any(axis=0).mean()
    large = height * width > 0.6 or max(height, width) == 1
    return bool(large and garment.mean() > 0.97 * height * width)


def _has_an_outline(garment: Region, contrast: Floats, evidence: Evidence) -> bool:
    """A patch of light or shade has none."""
    below = evidence.below[garment[1:] != garment[:-1]]
    beside = evidence.beside[garment[:, 1:] != garment[:, :-1]]
    hem = garment & ~ndimage.binary_erosion(garment, iterations=3)
    fades_out = contrast[hem].mean() < 0.1 * np.median(contrast[garment])
    return bool(np.concatenate([below, beside]).mean() < 0.7 and not fades_out)


def _refusal(cause: str) -> InputError:
    return InputError(f"{cause}; give a mask with it (--mask), or a photo on a plain backdrop")
