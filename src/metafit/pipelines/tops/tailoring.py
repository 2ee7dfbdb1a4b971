"""Alterations to the network's warp, so that the new top has clean edges in the full photo.

All arrays have the network's size. `places` says which pixel of the garment each one reads.
"""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from metafit.images.decode import Pixels
from metafit.pipelines.tops.filters import (
    colour_shares,
    disc,
    halved,
    largest,
    ramp,
    stepped,
    touching,
)
from metafit.pipelines.tops.garment import Cloth
from metafit.pipelines.tops.person import USUAL_HEIGHT, Scene
from metafit.pipelines.tops.pose import Floats

Mask = NDArray[np.bool_]

_MOST_LET_OUT = 5  # pixels, in a frame of the usual height
_SMALLEST_COVER = 0.003  # of the frame: about half a hand
_OLD_TOPS_SHARE = 0.1  # A colour that fills so much of the belly is the old top's.


def warped_silhouette(cloth: Cloth, places: Floats) -> NDArray[Any]:
    return cv2.remap(_silhouette(cloth), places, None, cv2.INTER_LINEAR)


def _silhouette(cloth: Cloth) -> NDArray[Any]:
    return cv2.resize(cv2.extractChannel(cloth.levels[-1], 3), cloth.framed.shape[1::-1])


def hemmed(cloth: Cloth, places: Floats, on_mask: Mask) -> tuple[Floats, Mask]:
    """Shorten a top that runs out of the frame, so that it ends in its own hem."""
    height = len(places)
    hem = np.flatnonzero((_silhouette(cloth) > 127).any(1))[-1]
    missing = hem + 3 - places[-1, on_mask[-1], 1].min()
    shortened = places.copy()
    shortened[..., 1] += missing * ramp(np.arange(height), height / 2, height)[:, np.newaxis] ** 2
    return shortened, warped_silhouette(cloth, shortened) > 127


def without_holes(scene: Scene, shown: Floats, on_mask: Mask) -> Floats:
    """Show the cloth everywhere but behind hair and forearms that reach over it from outside.

    The blend mask also opens where the network is in doubt, as over a low neckline.
    """
    hidden = on_mask & (shown < 0.5)
    hidden &= touching(hidden | ~on_mask, ~on_mask)
    lower_half = np.arange(len(hidden))[:, np.newaxis] > len(hidden) / 2
    hidden &= colour_shares(scene.colours, on_mask & ~hidden & lower_half) < _OLD_TOPS_SHARE
    hidden &= lower_half | ~scene.face.any(0)  # Hair falls beside the neck, and skin below it.
    pieces = np.asarray(cv2.connectedComponents(hidden.view(np.uint8))[1], np.int32)[hidden]
    hidden[hidden] = np.bincount(pieces)[pieces] >= _SMALLEST_COVER * hidden.size
    near = cv2.blur(cv2.dilate(hidden.astype(np.uint8), disc(2)).astype(np.float32), (3, 3))
    return np.asarray(1 - near * (1 - ramp(shown, 0.2, 0.8)), np.float32)


def let_out(
    scene: Scene, picture: Pixels, places: Floats, on_mask: Mask, shown: Floats
) -> tuple[Floats, Floats]:
    """Stretch the top's edge outwards over a rim of the old one, which the network painted away."""
    reach = _MOST_LET_OUT * len(places) / USUAL_HEIGHT
    cloth = on_mask.astype(np.float32)
    band = cv2.dilate(cloth, disc(reach)) - cloth
    rim = band * scene.figure * ramp(largest(cv2.absdiff(picture, scene.framed)), 20, 50)
    sigma = 1.5 * reach  # So wide a blur needs only half the pixels.
    soft, rim_near, band_near = (
        cv2.GaussianBlur(halved(x), (0, 0), sigma / 2) for x in (cloth, rim, band)
    )
    share = np.minimum(2 * rim_near / (band_near + 1e-2), 1)  # Just the rim's width leaves a line.
    # Across a straight edge, the blurred cloth's slope peaks at 1 / (sigma √2π).
    step = share * (reach * sigma * math.sqrt(2 * math.pi))
    slopes = (cv2.Sobel(soft, -1, dx, 1 - dx, scale=1 / 16) for dx in (1, 0))
    inwards = cv2.resize(cv2.merge([slope * step for slope in slopes]), cloth.shape[::-1])
    places, shown = stepped(places, inwards), stepped(shown, inwards)
    return places, shown
