"""A garment's silhouette against a plain backdrop, or the reason that there is none to trust."""

import math

import numpy as np
from PIL import Image
from scipy import ndimage

from metafit.errors import InputError
from metafit.images.backdrop import Backdrop, Floats, Region, fit_backdrop, length
from metafit.images.evidence import Evidence, weigh
from metafit.images.faint import weigh_outlines
from metafit.images.mincut import best_region
from metafit.images.wearer import is_a_person

_WORKING_PIXELS = 256 * 192
_FRINGE = 12  # pixels around a garment in which its shadow and JPEG's ripples make edges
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
    garment = _find(pixels, backdrop)
    if _runs_off_the_frame(garment) or _is_a_panel(garment):
        raise _refusal(_NO_BACKDROP)
    if _may_be_a_print(garment):
        raise _refusal("what stands out is so small that it may be only a print (crop closer)")
    if is_a_person(pixels, garment):
        raise _refusal("it seems to show a person, not a garment alone")
    return Image.fromarray(garment).convert("L")


def _find(pixels: Floats, backdrop: Backdrop) -> Region:
    """By its colours or, if they leave out much that faint edges enclose, by those edges."""
    difference = pixels - backdrop.colours
    contrast, evidence = length(difference), weigh(pixels, backdrop)
    region = _rejoined(_cut(evidence), contrast > 20 + 3 * backdrop.noise)
    if _runs_off_the_frame(region):
        raise _refusal(_NO_BACKDROP)

    # Around much bold cloth, faint edges are the backdrop's own.
    if (region & (contrast > 25)).mean() < 0.25:
        outlines = weigh_outlines(difference, region)
        if _left_out(region, outlines) > 0.05 * region.sum():
            garment = _main_pieces(_cut(outlines))
            if not _is_whole(garment, outlines):
                raise _refusal("part of the garment cannot be told from the backdrop")
            return garment

    garment = _main_pieces(region)
    if _outline_cost(garment, evidence) > 0.7 or _fades_out(garment, contrast):
        raise _refusal(_NO_GARMENT)
    return garment


def _cut(evidence: Evidence) -> Region:
    region = best_region(evidence.garment, evidence.below, evidence.beside)
    solid = ndimage.binary_opening(region, np.ones((1, 3)))
    seams = ndimage.binary_closing(solid, np.ones((7, 1)))  # between dark and pale cloth
    filled: Region = ndimage.binary_fill_holes(region | seams)
    return filled


def _rejoined(region: Region, coloured: Region) -> Region:
    """Soft pale stripes pass for shadow, and cut a garment into bands. Backdrop they are not."""
    areas = np.bincount(ndimage.label(region)[0].ravel(), minlength=2)[1:]
    if areas.max() >= 0.9 * areas.sum():
        return region
    between = ndimage.binary_closing(region, np.ones((25, 1))) & coloured
    joined: Region = ndimage.binary_fill_holes(region | between)
    return joined


def _left_out(region: Region, outlines: Evidence) -> int:
    """How many pixels that edges enclose lie well outside the region."""
    beyond = ndimage.distance_transform_edt(~region) > _FRINGE
    return int((beyond & (outlines.garment > 0)).sum())


def _is_whole(garment: Region, outlines: Evidence) -> bool:
    """Faint cloth is trusted only in one piece that follows its edges and mirrors itself."""
    if garment.all() or ndimage.label(garment)[1] > 1:
        return False
    box = _cropped(garment)
    return bool(
        _mirrors_itself(box)
        and _outline_cost(garment, outlines) < 0.3
        and _left_out(garment, outlines) < 0.04 * box.sum()
    )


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
    """A cuff may reach a corner; a floor, a table or a scene fills one, or takes a whole side."""
    sides = garment[1], garment[-2], garment[:, 1], garment[:, -2]
    reach = min(garment.shape) // 6
    corners = [garment[::down, ::across] for down in (1, -1) for across in (1, -1)]
    cornered = any(view[1, 1:reach].all() and view[1:reach, 1].all() for view in corners)
    return bool(
        cornered or any(side[1:-1].all() for side in sides) or np.concatenate(sides).mean() > 0.5
    )


def _may_be_a_print(garment: Region) -> bool:
    """On cloth that left no trace: small, and without a top's solid body and shoulders."""
    box = _cropped(garment)
    span = max(np.divide(box.shape, garment.shape))
    if span >= 0.55 and garment.mean() >= 0.05:
        return False
    tops, middle = box.argmax(axis=0), box.shape[1] // 2
    neckline = tops[middle] > max(tops[:middle].min(), tops[middle:].min())
    hem = box[len(box) * 9 // 10].mean() > 0.4
    return not (span > 0.2 and box.mean() > 0.5 and neckline and hem and _mirrors_itself(box))


def _cropped(region: Region) -> Region:
    box: Region = region[ndimage.find_objects(region.view(np.uint8))[0]]
    return box


def _mirrors_itself(box: Region) -> bool:
    return bool((box & box[:, ::-1]).sum() > 0.85 * box.sum())


def _is_a_panel(garment: Region) -> bool:
    """A whole photo between plain margins, as in a screenshot."""
    height, width = garment.any(axis=1).mean(), garment.any(axis=0).mean()
    large = height * width > 0.6 or max(height, width) == 1
    return bool(large and garment.mean() > 0.97 * height * width)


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
