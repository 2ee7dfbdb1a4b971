"""What a silhouette's shape says about whether it is a garment's."""

import numpy as np
from scipy import ndimage

from metafit.images.backdrop import Floats, Region, length


def runs_off_the_frame(garment: Region) -> bool:
    """A cuff may reach a corner; a floor, a table or a scene fills one, or takes a whole side."""
    sides = garment[1], garment[-2], garment[:, 1], garment[:, -2]
    reach = min(garment.shape) // 6
    corners = [garment[::down, ::across] for down in (1, -1) for across in (1, -1)]
    cornered = any(view[1, 1:reach].all() and view[1:reach, 1].all() for view in corners)
    return bool(
        cornered or any(side[1:-1].all() for side in sides) or np.concatenate(sides).mean() > 0.5
    )


def is_a_panel(garment: Region) -> bool:
    """A whole photo between plain margins, as in a screenshot."""
    height, width = garment.any(axis=1).mean(), garment.any(axis=0).mean()
    large = height * width > 0.6 or max(height, width) == 1
    return bool(large and garment.mean() > 0.97 * height * width)


def is_small(region: Region) -> bool:
    """Small enough to be a print, on cloth that left no trace."""
    span = max(np.divide(region[_box(region)].shape, region.shape))
    return bool(span < 0.55 or region.mean() < 0.05)


def is_a_top(garment: Region) -> bool:
    """Upright, with shoulders and a solid body."""
    box = garment[_box(garment)]
    height, width = box.shape
    if min(height, width) < max(20, 0.4 * max(height, width)):
        return False
    body = box[height * 3 // 10 : height * 3 // 4]
    widths = body.mean(axis=1)
    return bool(
        body[:, width * 2 // 5 : width * 3 // 5].mean() > 0.95
        and box[height // 4].mean() > 0.8 * np.median(widths)
        and widths[-1] > 0.6 * np.median(widths)  # a heart tapers
        and box.mean() < 0.92
        and symmetry(garment) > 0.7
        and symmetry(garment.T) < 0.97  # a badge looks the same upside down
    )


def is_see_through(pixels: Floats, region: Region) -> bool:
    """As a bold print is, where the cloth shows between its strokes."""
    contrast = length(pixels - np.median(pixels[~region], axis=0))
    bare = contrast[_box(region)] < 0.05 * np.percentile(contrast[region], 75)
    height, width = bare.shape
    chest = bare[height // 4 : height * 3 // 4, width * 2 // 5 : width * 3 // 5]
    return bool(ndimage.binary_opening(chest, np.ones((3, 3))).mean() > 0.1)


def symmetry(region: Region) -> float:
    """The share of it that its mirror image, left to right, covers."""
    box = region[_box(region)]
    return float((box & box[:, ::-1]).sum() / box.sum())


def _box(region: Region) -> tuple[slice, slice]:
    box: tuple[slice, slice] = ndimage.find_objects(region.view(np.uint8))[0]
    return box
