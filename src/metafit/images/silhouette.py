"""A garment's silhouette against a plain backdrop, or the reason that there is none to trust."""

import math

import numpy as np
from PIL import Image
from scipy import ndimage

from metafit.errors import InputError
from metafit.images import shapes
from metafit.images.backdrop import Floats, Region, fit_backdrop, length
from metafit.images.boxes import Box
from metafit.images.evidence import Evidence, weigh
from metafit.images.faint import weigh_outlines
from metafit.images.gaps import sleeve_gaps
from metafit.images.mincut import best_region
from metafit.images.pale import with_pale_cloth
from metafit.images.wearer import is_a_person

_WORKING_PIXELS = 256 * 192
_FRINGE = 12  # pixels around a garment in which its shadow and JPEG's ripples make edges
_NO_BACKDROP = "there is no plain backdrop around the garment"
_NO_GARMENT = "no garment stands out from the backdrop"


def find_silhouette(photo: Image.Image, size: tuple[int, int]) -> Image.Image:
    """An "L" image of the whole frame, no larger than `photo`. `size` has its true proportions."""
    pixels = _working_copy(photo, size)
    garment = _find(pixels)
    if shapes.is_a_panel(garment):
        raise _refusal(_NO_BACKDROP)
    silhouette = Image.fromarray(garment).convert("L")
    small = shapes.is_small(garment)

    near = Box.around(silhouette, margin=0.25)
    if math.prod(near.size(size)) < 0.6 * math.prod(size):  # wide margins: look again, closer
        left, top, right, bottom = (round(edge) for edge in near.pixels(photo.size))
        close_up = photo.crop((left, top, right, bottom))
        pixels = _working_copy(close_up, near.size(size))
        garment = _find(pixels)
        part = Image.fromarray(garment).convert("L")
        silhouette = Image.new("L", photo.size)
        silhouette.paste(part.resize(close_up.size, Image.Resampling.BILINEAR), (left, top))

    if small and (not shapes.is_a_top(garment) or shapes.is_see_through(pixels, garment)):
        raise _refusal("what stands out is small and not shaped like a top, so may be only a print")
    if is_a_person(pixels, garment):
        raise _refusal("it seems to show a person, not a garment alone")
    return silhouette


def _working_copy(photo: Image.Image, size: tuple[float, float]) -> Floats:
    scale = min(math.sqrt(_WORKING_PIXELS / math.prod(size)), *np.divide(photo.size, size))
    working = round(size[0] * scale), round(size[1] * scale)
    if min(working) < 16:
        raise _refusal("the picture, or what stands out in it, is too small or narrow")
    return np.asarray(photo.resize(working, Image.Resampling.BOX), np.float32)


def _find(pixels: Floats) -> Region:
    """By its colours or, if they leave out much that faint edges enclose, by those edges."""
    backdrop = fit_backdrop(pixels)
    if backdrop.noise > 8:
        raise _refusal(_NO_BACKDROP)
    difference = pixels - backdrop.colours
    contrast, evidence = length(difference), weigh(pixels, backdrop)
    region = with_pale_cloth(_cut(evidence), difference, backdrop.noise)
    if shapes.runs_off_the_frame(region):
        raise _refusal(_NO_BACKDROP)

    # Around much bold cloth, faint edges are the backdrop's own.
    if (region & (contrast > 25)).mean() < 0.25:
        outlines = weigh_outlines(difference, region)
        if _left_out(region, outlines) > 0.05 * region.sum():
            garment = _main_pieces(_cut(outlines), contrast)
            if not _is_whole(garment, outlines):
                raise _refusal("part of the garment cannot be told from the backdrop")
            return garment

    garment = _main_pieces(region, contrast)
    if _outline_cost(garment, evidence) > 0.7 or _fades_out(garment, contrast):
        raise _refusal(_NO_GARMENT)
    return garment & ~sleeve_gaps(pixels, backdrop, garment)


def _cut(evidence: Evidence) -> Region:
    region = best_region(evidence.garment, evidence.below, evidence.beside)
    solid = ndimage.binary_opening(region, np.ones((1, 3)))
    seams = ndimage.binary_closing(solid, np.ones((7, 1)))  # between dark and pale cloth
    filled: Region = ndimage.binary_fill_holes(region | seams)
    return filled


def _left_out(region: Region, outlines: Evidence) -> int:
    """How many pixels that edges enclose lie well outside the region."""
    beyond = ndimage.distance_transform_edt(~region) > _FRINGE
    return int((beyond & (outlines.garment > 0)).sum())


def _is_whole(garment: Region, outlines: Evidence) -> bool:
    """Faint cloth is trusted only in one piece that follows its edges and mirrors itself."""
    if shapes.runs_off_the_frame(garment) or ndimage.label(garment)[1] > 1:
        return False
    return bool(
        shapes.symmetry(garment) > 0.85
        and _outline_cost(garment, outlines) < 0.3
        and _left_out(garment, outlines) < 0.04 * garment.sum()
    )


def _main_pieces(region: Region, contrast: Floats) -> Region:
    """Without specks, logos, tags and patches of light."""
    labels, _ = ndimage.label(region, np.ones((3, 3)))
    areas = np.bincount(labels.ravel())
    areas[0] = 0
    if areas.max() < 0.01 * region.size:
        raise _refusal(_NO_GARMENT)
    if areas.max() < 0.4 * areas.sum():
        raise _refusal("several things stand out from the backdrop, not one garment")
    weights = np.bincount(labels.ravel(), (contrast * region).ravel())
    main = areas.argmax()
    kept: Region = ((areas > 0.05 * areas[main]) & (weights >= 0.05 * weights[main]))[labels]
    return kept


def _outline_cost(garment: Region, evidence: Evidence) -> float:
    """From 0, if the outline follows an edge all the way, to 1."""
    below = evidence.below[garment[1:] != garment[:-1]]
    beside = evidence.beside[garment[:, 1:] != garment[:, :-1]]
    return float(np.concatenate([below, beside]).mean())


def _fades_out(garment: Region, contrast: Floats) -> bool:
    """As a patch of light or shade does."""
    hem = garment & ~ndimage.binary_erosion(garment, iterations=3)
    return bool(contrast[hem].mean() < 0.1 * np.median(contrast[garment]))


def _refusal(cause: str) -> InputError:
    return InputError(f"{cause}; give a mask with it (--mask), or a photo on a plain backdrop")
