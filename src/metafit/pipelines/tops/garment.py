"""Placing a garment in the frame, where the networks saw garments in training.

The usual box is the median over VITON, in a frame of 256 × 192.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from metafit.bundle.signature import Size
from metafit.errors import InputError
from metafit.images.decode import Pixels
from metafit.images.resizing import resized
from metafit.pipelines.tops.filters import disc, extended
from metafit.pipelines.tops.person import USUAL_HEIGHT, USUAL_WIDTH

_GARMENT_WIDTH, _GARMENT_HEIGHT, _GARMENT_TOP = 179, 225, 11
_MOST_STRETCH = 2.2
_SHOULDER_SPAN = 0.45  # of the body's width; the first row that spans this is the shoulders'
_HIGHEST_COLLAR = 0.14  # of the length below the shoulders; the highest of 96 in VITON is 0.10
_MOST_CLOTH_DETAIL = 6  # pixels for each of the network's, along a side


@dataclass(frozen=True, eq=False)
class Cloth:
    """A garment placed as the network sees it, but in all the detail that its photo has."""

    levels: Sequence[Pixels]
    """RGBA, each half the size of the last. The cloth's colours go on beyond its edge."""
    framed: Pixels
    """The RGB colours at the network's size."""

    @property
    def nbytes(self) -> int:
        return sum(level.nbytes for level in (*self.levels, self.framed))


def garment_box(extent: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Give the corner and the zoom, each an x and a y, for a garment this wide and high.

    Shops often spread the sleeves. Fitted whole, such a top would land on the chest, so its box is
    stretched to the usual height; the flow undoes that.
    """
    zoom_x = min(_GARMENT_WIDTH / extent[0], _GARMENT_HEIGHT / extent[1])
    zoom = np.array([zoom_x, min(_GARMENT_HEIGHT / extent[1], _MOST_STRETCH * zoom_x)])
    return np.array([(USUAL_WIDTH - zoom[0] * extent[0]) / 2, _GARMENT_TOP]), zoom


def below_the_collar(mask: Pixels) -> Pixels:
    """Cut off a hood or a hanger's hook, which would push the top down to the chest."""
    left, top, width, height = cv2.boundingRect(solid := (mask >= 128).view(np.uint8))
    if not height:
        return mask
    box = solid[top : top + height, left : left + width]
    spans = box.any(1) * (width - box.argmax(1) - box[:, ::-1].argmax(1))
    body = np.median(box[height // 2 :].sum(1))
    shoulders = int(np.argmax(spans >= _SHOULDER_SPAN * body))
    if shoulders <= _HIGHEST_COLLAR * (height - shoulders):
        return mask
    collar, cut = round(0.04 * (height - shoulders)), mask.copy()
    cut[: top + shoulders - collar] = 0
    neck = cut[: top + shoulders + 2 * collar, left + width // 3 : left + width - width // 3]
    thinnest = np.ones((1, round(0.15 * body) | 1), np.uint8)
    neck[...] = cv2.morphologyEx(neck, cv2.MORPH_OPEN, thinnest)
    return cut


def place_garment(photo: Pixels, mask: Pixels, size: Size) -> tuple[Pixels, Pixels, Cloth]:
    """Make the network's garment and mask, and the cloth. `mask` may be of any resolution."""
    mask = below_the_collar(mask)
    left, top, across, down = cv2.boundingRect((mask >= 128).astype(np.uint8))
    if not across:
        raise InputError("nothing of the garment is left at this size", "no_garment")
    ratio = np.divide(photo.shape[1::-1], mask.shape[::-1])
    corner, extent = np.array([left, top]) * ratio, np.array([across, down]) * ratio
    box, zoom = garment_box(extent)
    unit = np.divide(size[::-1], (USUAL_WIDTH, USUAL_HEIGHT))
    detail = int(np.clip(np.ceil(1 / (zoom * unit)[0]), 1, _MOST_CLOTH_DETAIL))

    (x, y), (width, height) = (np.rint(v * unit * detail).astype(int) for v in (box, zoom * extent))
    first, last = np.floor(corner).astype(int), np.ceil(corner + extent).astype(int)
    area = slice(y, y + max(1, height)), slice(x, x + max(1, width))
    colours = np.full((size[0] * detail, size[1] * detail, 3), 255, np.uint8)
    alpha = np.zeros(colours.shape[:2], np.uint8)
    colours[area] = resized(photo[first[1] : last[1], first[0] : last[0]], alpha[area].shape)
    alpha[area] = resized(mask[top : top + down, left : left + across], alpha[area].shape)
    garment, silhouette = resized(colours, size), np.uint8(255) * (resized(alpha, size) >= 128)
    if not silhouette.any():
        raise InputError("nothing of the garment is left at this size", "no_garment")
    return garment, silhouette[..., np.newaxis], cloth_of(colours, alpha, garment, silhouette)


def cloth_of(colours: Pixels, alpha: Pixels, garment: Pixels, silhouette: Pixels) -> Cloth:
    """Make the cloth from `colours` and `alpha`, whose size is a multiple of the network's."""
    detail = len(colours) // len(garment)
    inner = cv2.erode(silhouette, disc(1)) > 0
    framed = np.rint(extended(garment.astype(np.float32), inner)).astype(np.uint8)
    # A mask is never exact, and whatever backdrop it takes in would show as a pale rim.
    sure = cv2.erode(alpha, np.ones((detail + 2 | 1,) * 2, np.uint8))
    filled = cv2.resize(framed, alpha.shape[::-1])
    cv2.copyTo(colours, cv2.threshold(sure, 200, 1, cv2.THRESH_BINARY)[1], filled)
    # A mask's steps would show when it is enlarged.
    smooth = cv2.GaussianBlur(alpha, (2 * detail + 1,) * 2, detail / 2 + 0.35)
    rgba, gain = cv2.cvtColor(filled, cv2.COLOR_RGB2RGBA), 1 + detail / 3
    rgba[..., 3] = cv2.addWeighted(smooth, gain, smooth, 0, 127.5 * (1 - gain))
    levels: list[Any] = [rgba]
    while len(levels[-1]) > len(garment):
        levels.append(resized(levels[-1], (len(levels[-1]) // 2, levels[-1].shape[1] // 2)))
    return Cloth(levels, framed)
