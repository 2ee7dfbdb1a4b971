"""Pale cloth next to bold cloth, which the cut takes for a shadow or for the backdrop."""

import numpy as np
from scipy import ndimage

from metafit.images.backdrop import Floats, Region
from metafit.images.evidence import LUMA

_WIDEST_STRIPE = 30


def with_pale_cloth(bold: Region, difference: Floats, noise: float) -> Region:
    """`difference` is from the backdrop."""
    region = _rejoined(_rejoined(bold).T).T
    striped = (region != bold).any()  # then its top and its hem may both be pale
    contrast = abs(difference @ LUMA)  # JPEG smears colour beyond the outline
    ripples = 0.03 * ndimage.maximum_filter(contrast, 9)
    coloured = contrast > 2 + 3 * noise + ripples
    distance = ndimage.distance_transform_edt(~region)
    around = (distance > 2) & (distance < 5)
    # A shadow would follow much of the outline. Without one, all that adjoins it is cloth.
    if coloured[around].sum() < (0.5 if striped else 0.25) * around.sum():
        pale = ndimage.binary_opening(coloured & ~region, np.ones((3, 3)))
        pale = ndimage.binary_dilation(pale, iterations=2, mask=coloured)
        region = ndimage.binary_propagation(region, mask=region | pale)
    filled: Region = ndimage.binary_fill_holes(region | _folds(region))
    return filled


def _rejoined(region: Region) -> Region:
    """If much of it is bands, one above another, with the stripes between them."""
    labels, _ = ndimage.label(region)
    areas = np.bincount(labels.ravel(), minlength=2)[1:]
    if areas.max() >= 0.9 * areas.sum():
        return region
    heights, widths = np.array([labels[box].shape for box in ndimage.find_objects(labels)]).T
    bands = areas < 0.4 * widths**2  # level or slanted
    if areas[bands & (heights < 2 * widths)].sum() < 0.2 * areas.sum():
        return region
    padded = np.pad(region, [(_WIDEST_STRIPE, _WIDEST_STRIPE), (0, 0)])
    closed: Region = ndimage.binary_closing(padded, np.ones((_WIDEST_STRIPE + 1, 1)))
    return closed[_WIDEST_STRIPE:-_WIDEST_STRIPE]


def _folds(region: Region) -> Region:
    """Slits up the middle. A top has none, so they are folds that catch the light."""
    columns = np.flatnonzero(ndimage.binary_opening(region, np.ones((9, 1))).any(axis=0))
    middle = np.zeros(region.shape[1], np.bool_)
    middle[columns[len(columns) * 7 // 20 : len(columns) * 13 // 20]] = True
    narrow = ndimage.binary_closing(region, np.ones((1, len(columns) // 8 + 1))) & ~region
    slits: Region = ndimage.binary_opening(narrow & middle, np.ones((21, 1)))
    return slits
