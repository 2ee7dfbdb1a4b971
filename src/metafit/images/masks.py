"""A garment's mask: read from a picture of one, or taken from the garment's own photo."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from metafit.bundle.signature import Size
from metafit.errors import InputError
from metafit.images import colour
from metafit.images.decode import Decoded, Pixels
from metafit.images.planes import Floats, blurred, length
from metafit.images.silhouette import find_silhouette
from metafit.images.turns import turned, turned_back, turned_size


def own_mask(garment: Decoded, photo: Image.Image) -> Image.Image:
    """Return the alpha channel if it cuts something out, else the garment's silhouette."""
    cutout = _cutout(garment)
    if cutout is None:
        return find_silhouette(photo, garment.size)
    if _inverted(np.asarray(cutout) >= 128):
        raise InputError(
            "its transparency is inverted: the garment is clear, the backdrop opaque", "no_garment"
        )
    return cutout


def given_mask(mask: Decoded, photo: Image.Image, size: Size, orientation: int) -> Image.Image:
    """Check a user's mask, and orient it to match the photo of this `size` and `orientation`."""
    grey = _cutout(mask) or colour.grey_levels(mask)
    levels = np.asarray(grey)
    _check_levels(levels)
    if levels.min() >= 128:
        return grey

    # Some tools ignore a photo's orientation, and some apply it but copy the tag all the same.
    stored = turned_back(grey, mask.orientation)
    stored_size = turned_size(mask.size, mask.orientation)
    fitting = []
    for turn in dict.fromkeys([mask.orientation, orientation, 1]):
        candidate = turned(stored, turn)
        if _same_shape(turned_size(stored_size, turn), size) or _lines_up(candidate, photo, size):
            fitting.append(candidate)
    if not fitting:
        raise InputError(
            "it is {1}×{0}, another shape than the garment photo's {3}×{2}; "
            "was one of them cropped or turned?".format(*mask.size, *size),
            "bad_mask",
        )
    if len(fitting) == 1:
        return fitting[0]
    return max(fitting, key=lambda candidate: _edges_along(candidate, photo))


def _check_levels(levels: Pixels) -> None:
    inside, black = levels >= 128, levels < 16
    dim = ~inside & ~black
    if not inside.any():
        cause = "it is empty, or nearly black"
    elif _inverted(inside):
        cause = "it is inverted: white around the edges and black inside"
    elif black.mean() > 0.1 and dim.sum() > 1.5 * inside.sum():
        cause = "it has several shades, like a photo or a map of labels"
    else:
        return
    raise InputError(f"{cause}; the garment must be white, on black", "bad_mask")


def _cutout(decoded: Decoded) -> Image.Image | None:
    """Return the alpha channel, unless it only rounds the corners or pads the sides."""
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
    """Whether a mask covers more of the frame's edge than of the whole, as no garment does."""
    edge = np.concatenate([inside[0], inside[-1], inside[:, 0], inside[:, -1]]).mean()
    return bool(edge > 0.6 and edge > inside.mean() + 0.02)


def _same_shape(one: Size, other: Size) -> bool:
    rounding = 1 / min(*one, *other)
    return math.isclose(one[1] / one[0], other[1] / other[0], rel_tol=0.02 + rounding)


def _edges_along(grey: Image.Image, photo: Image.Image) -> float:
    """Score how much of the mask's outline follows an edge of the photo, however faint."""
    outline, edges = (
        np.gradient(np.atleast_3d(blurred(picture, 1)), axis=(0, 1))
        for picture in (_thumbnail(grey), _thumbnail(photo))
    )
    along = length(outline[0] * edges[0] + outline[1] * edges[1])
    return float((along / (length(np.hypot(*edges)) + 1)).sum())


def _thumbnail(image: Image.Image) -> Floats:
    return np.asarray(image.resize((192, 192)), np.float32)


def _lines_up(grey: Image.Image, photo: Image.Image, size: Size) -> bool:
    """Whether a mask of another shape is the photo's own, squeezed as segmenters' outputs are."""
    try:
        silhouette = find_silhouette(photo, size)
    except InputError:
        return False
    found, given = (np.asarray(mask) >= 128 for mask in (silhouette, grey.resize(silhouette.size)))
    return bool((found & given).sum() > 0.9 * (found | given).sum())
