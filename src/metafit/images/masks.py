"""A garment's mask: read from a picture of one, or taken from the garment's own photo."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from metafit.errors import InputError
from metafit.images import colour
from metafit.images.decode import Decoded
from metafit.images.silhouette import find_silhouette


def own_mask(garment: Decoded, photo: Image.Image) -> Image.Image:
    """The alpha channel if it cuts something out, else the silhouette against the backdrop."""
    return _cutout(garment) or find_silhouette(photo, garment.size)


def given_mask(mask: Decoded, garment_size: tuple[int, int], photo: Image.Image) -> Image.Image:
    """Grey levels, 128 or more on the garment."""
    grey = _cutout(mask) or colour.grey_levels(mask)
    inside = np.asarray(grey) >= 128
    if not inside.any():
        raise InputError("it is empty; the garment must be white, on black")
    if _inverted(inside):
        raise InputError(
            "it is inverted: white around the edges and black inside; "
            "the garment must be white, on black"
        )
    (width, height), (photo_width, photo_height) = mask.size, garment_size
    rounding = 1 / min(*mask.size, *garment_size)
    same_shape = math.isclose(width / height, photo_width / photo_height, rel_tol=0.02 + rounding)
    if not (same_shape or inside.all() or _lines_up(grey, photo, garment_size)):
        raise InputError(
            f"it is {width}×{height}, another shape than the garment photo's "
            f"{photo_width}×{photo_height}; was one of them cropped or turned?"
        )
    return grey


def _cutout(decoded: Decoded) -> Image.Image | None:
    """The alpha channel, unless it only rounds the corners or pads the sides of a whole photo."""
    alpha = colour.alpha(decoded)
    if alpha is None:
        return None
    if not alpha.getbbox():
        raise InputError("it is wholly transparent")
    opaque = np.asarray(alpha) >= 128
    rows, columns = opaque.any(axis=1), opaque.any(axis=0)
    if not rows.any():
        return None
    fills_its_box = opaque.sum() > 0.97 * rows.sum() * columns.sum()
    spans_the_frame = max(rows.mean(), columns.mean()) > 0.97
    return None if fills_its_box and spans_the_frame else alpha


def _inverted(inside: NDArray[np.bool_]) -> bool:
    """Even a garment that overflows the frame covers less of the edge than of the whole."""
    edge = np.concatenate([inside[0], inside[-1], inside[:, 0], inside[:, -1]]).mean()
    return bool(edge > 0.6 and edge > inside.mean() + 0.02)


def _lines_up(grey: Image.Image, photo: Image.Image, size: tuple[int, int]) -> bool:
    """Whether a mask of another shape is the photo's own, squeezed as segmenters' outputs are."""
    try:
        silhouette = find_silhouette(photo, size)
    except InputError:
        return False
    found, given = (np.asarray(mask) >= 128 for mask in (silhouette, grey.resize(silhouette.size)))
    return bool((found & given).sum() > 0.9 * (found | given).sum())
