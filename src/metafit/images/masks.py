"""A garment's mask: read from a picture of one, or taken from the garment's own photo."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops

from metafit.bundle.signature import Size
from metafit.errors import InputError
from metafit.images import colour
from metafit.images.decode import Decoded, Pixels
from metafit.images.framing import Box
from metafit.images.garment_reader import Kind, Reading, read_cloth
from metafit.images.resizing import resized
from metafit.images.turns import turned, turned_back, turned_size

_MOST_DOUBT = 0.15
_LEAST_CHEST = 0.6
_TOPS_ONLY = "not a top, and only tops can be tried on"
_REFUSALS = {
    Kind.DRESS: (f"it shows a dress, {_TOPS_ONLY}", "not_a_top"),
    Kind.BOTTOM: (f"it shows trousers, shorts or a skirt, {_TOPS_ONLY}", "not_a_top"),
    Kind.OTHER: (f"it shows something like shoes or a hat, {_TOPS_ONLY}", "not_a_top"),
    Kind.NOTHING: ("no garment was found in it", "no_garment"),
    Kind.TURNED: ("the top is sideways or upside down; turn the photo upright", "no_garment"),
    Kind.SEVERAL: ("it shows several things, not one garment", "no_garment"),
    Kind.WORN: (
        "it shows a person, not a garment alone (are the two photos swapped?)",
        "garment_is_worn",
    ),
}


def own_mask(garment: Decoded, photo: Pixels) -> Image.Image:
    """Return a top's mask from its photo or its alpha channel, and refuse all that is no top."""
    alpha, size = _cutout(garment), garment.size
    reading = read_cloth(photo, size) if alpha is None else _read_cutout(photo, alpha, size)
    if reading.kind in _REFUSALS:
        cause, code = _REFUSALS[reading.kind]
    elif reading.doubt > _MOST_DOUBT:
        cause, code = "the top is hard to tell from its backdrop; try a plainer one", "no_garment"
    elif _chest_covered(reading.mask) < _LEAST_CHEST:
        cause, code = "the cloth that was found would leave the chest open", "no_garment"
    else:
        return reading.mask
    raise InputError(f"{cause}. To use it anyway, give a mask with it (--mask)", code)


def _read_cutout(photo: Pixels, alpha: Image.Image, size: Size) -> Reading:
    """Take the alpha channel as the mask, unless it keeps backdrop around the garment."""
    levels = np.asarray(alpha)
    opaque = levels >= 128
    if _inverted(opaque):
        raise InputError(
            "its transparency is inverted: the garment is clear, the backdrop opaque", "no_garment"
        )
    # Soft edges are already mixed with white, and would show as an outline.
    solid = levels > 0.98 * levels.max()
    staged = cv2.copyTo(photo, solid.view(np.uint8))
    cv2.add(staged, _colour_behind(photo, opaque), staged, (~solid).view(np.uint8))
    reading = read_cloth(np.asarray(staged), size)
    found = ImageChops.darker(reading.mask.resize(alpha.size, Image.Resampling.BILINEAR), alpha)
    if (np.asarray(found) >= 128).sum() > 0.8 * opaque.sum():
        return Reading(alpha, reading.kind, doubt=0)
    return reading._replace(mask=found)


def _colour_behind(pixels: Pixels, opaque: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Continue the rim of a convex cut-out, which is a whole photo; contrast with any other's."""
    outlines, _ = cv2.findContours(opaque.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    outline = np.concatenate(outlines).reshape(-1, 2)
    inset = np.rint(0.97 * outline + 0.03 * outline.mean(axis=0)).astype(int)
    rim = np.median(pixels[inset[:, 1], inset[:, 0]], axis=0)
    if opaque.sum() > 0.985 * cv2.contourArea(cv2.convexHull(outline)):
        return np.append(rim, 0)  # OpenCV takes a colour as four numbers.
    return np.full(4, 120.0 if rim.min() > 200 else 255.0)


def _chest_covered(mask: Image.Image) -> float:
    """Return the share of cloth down the middle, from 40% to 70% of the way to the hem."""
    top = mask.resize((40, 100), Image.Resampling.BOX, Box.around(mask).within(mask))
    middle = np.asarray(top)[:, 15:25].mean(axis=1) / 255
    hem = len(middle) - int(np.argmax(middle[::-1] > 0.5))  # sleeves may hang lower
    return float(middle[int(0.4 * hem) : math.ceil(0.7 * hem)].mean())


def given_mask(mask: Decoded, photo: Pixels, size: Size, orientation: int) -> Image.Image:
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


def _edges_along(grey: Image.Image, photo: Pixels) -> float:
    """Score how much of the mask's outline follows an edge of the photo, however faint."""
    small = (resized(np.asarray(each), (192, 192)).astype(np.float32) for each in (grey, photo))
    blurred = (np.atleast_3d(cv2.GaussianBlur(each, (0, 0), 1)) for each in small)
    outline, edges = (np.gradient(each, axis=(0, 1)) for each in blurred)
    along = np.linalg.norm(outline[0] * edges[0] + outline[1] * edges[1], axis=2)
    return float((along / (np.linalg.norm(np.hypot(*edges), axis=2) + 2)).sum())


def _lines_up(grey: Image.Image, photo: Pixels, size: Size) -> bool:
    """Whether a mask of another shape is the photo's own, squeezed as segmenters' outputs are."""
    silhouette = read_cloth(photo, size).mask
    found, given = (np.asarray(mask) >= 128 for mask in (silhouette, grey.resize(silhouette.size)))
    return bool((found & given).sum() > 0.9 * (found | given).sum())
