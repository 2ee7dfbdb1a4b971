"""The backdrop that shows between a long sleeve and the body.

Its mouth is often too narrow to follow, so it is told from a print by its shape and place.
"""

import numpy as np
from scipy import ndimage

from metafit.images.backdrop import Backdrop, Floats, Region, length
from metafit.images.evidence import shaded

_DEEPEST_FOLD = 0.7  # of the cloth's brightness
_TALL = np.ones((13, 1))  # taller than a stripe is thick


def sleeve_gaps(pixels: Floats, backdrop: Backdrop, garment: Region) -> Region:
    """Tall, slim patches of backdrop, shaded or not, with cloth to either side."""
    cloth = np.median(pixels[garment], axis=0)
    from_cloth = length(pixels - shaded(pixels, cloth, _DEEPEST_FOLD))
    # White may be a print, and the masks that the network was trained on keep white gaps too.
    unlike_cloth = garment & (from_cloth > 4 * backdrop.noise + 3) & (pixels.min(axis=2) < 250)
    gaps = np.zeros_like(garment)
    for behind in (backdrop.colours, shaded(pixels, backdrop.colours)):
        distance = length(pixels - behind)
        alike = distance < np.percentile(distance[garment], 60) / 4
        gaps |= _beside_the_body(unlike_cloth & alike, garment)
    return gaps


def _beside_the_body(alike: Region, garment: Region) -> Region:
    patches = ndimage.binary_opening(alike, _TALL)
    cloth = ndimage.binary_opening(garment & ~patches, np.ones((1, 5))).cumsum(axis=1)
    labels, _ = ndimage.label(patches & (cloth > 0) & (cloth < cloth[:, -1:]), np.ones((3, 3)))
    rows, columns = np.nonzero(garment)
    height, width, middle = np.ptp(rows), np.ptp(columns), columns.mean()
    gaps = []
    for label, (down, across) in enumerate(ndimage.find_objects(labels), 1):
        tall, wide = down.stop - down.start, across.stop - across.start
        if tall < 0.15 * height:
            continue
        if max(across.start - middle, middle - across.stop) < 0.12 * width:
            return np.zeros_like(garment)  # the cloth itself has the backdrop's colour
        if tall > 2 * wide and down.start > rows.min() + 0.2 * height:
            gaps.append(label)
    return np.isin(labels, gaps)
