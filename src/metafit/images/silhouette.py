"""A garment's silhouette against a plain backdrop."""

import numpy as np
from PIL import Image
from scipy import ndimage

from metafit.errors import InputError


def find_silhouette(photo: Image.Image, size: tuple[int, int]) -> Image.Image:
    pixels = np.asarray(photo, np.float32)
    backdrop = np.median(np.concatenate([pixels[0], pixels[:, 0], pixels[:, -1]]), axis=0)
    inside = ndimage.binary_opening(ndimage.binary_fill_holes(abs(pixels - backdrop).max(2) > 5))
    if not 0.01 < inside.mean() < 0.95:
        raise InputError("no garment stands out from a plain backdrop; give its mask with --mask")
    return Image.fromarray(inside).convert("L")
