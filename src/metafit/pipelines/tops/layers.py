"""Deciding from the network's outputs what goes over the person's photo.

There are two layers. Lower is what the network had to paint anew, such as an arm where a sleeve
was, unless the old clothes are kept. On top is the garment's large photo, read through the flow.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from metafit.bundle.consistency import flow_places
from metafit.bundle.measures import Arrays
from metafit.bundle.signature import Corners, OldClothes
from metafit.errors import InputError
from metafit.images.decode import Pixels
from metafit.pipelines.tops.filters import (
    colour_shares,
    disc,
    extended,
    grown,
    halved,
    largest,
    ramp,
    touching,
)
from metafit.pipelines.tops.garment import Cloth
from metafit.pipelines.tops.person import Scene
from metafit.pipelines.tops.pose import Floats
from metafit.pipelines.tops.tailoring import Mask, hemmed, let_out, warped_silhouette, without_holes

NEEDED = ("picture", "flow", "warped_mask", "blend_mask")

_UNCHANGED, _CHANGED = 14, 30  # levels of difference between the photo and the network's picture


class Layers(NamedTuple):
    """What is laid over a photo, in the network's frame. With `keep`, the last three are None."""

    places: Floats
    """Which pixel of the garment each one reads."""
    shown: Floats
    """1 where cloth would show, and 0 behind hair and hands."""
    painted: Floats | None = None
    repaint: Floats | None = None
    """The opacity of `painted`."""
    shading: Floats | None = None
    """What the network added to the cloth's colours."""

    def each(self, change: Callable[..., Any], *others: "Layers") -> "Layers":
        """Change every layer. `change` also gets the same layer of each of the `others`."""
        alike = zip(self, *others, strict=True)
        changed: list[Any] = [None if same[0] is None else change(*same) for same in alike]
        return Layers(*changed)

    def cover(self, cloth: Cloth) -> Floats:
        """Give the cloth's opacity."""
        return np.asarray(warped_silhouette(cloth, self.places) * self.shown / 255, np.float32)


def layers_of(
    scene: Scene, cloth: Cloth, made: Arrays, corners: Corners, old_clothes: OldClothes
) -> Layers:
    """Decide from the network's outputs what goes over the photo. "keep" paints nothing."""
    picture = made["picture"]
    flow = np.dstack([*flow_places(made["flow"], picture.shape[:2], corners)])
    places, on_mask = flow, made["warped_mask"][0] > 0.5
    inner = ~grown(~on_mask, 1.5)
    # The blend mask hides the cloth behind hair and hands. Its edge is the garment's own.
    shown = extended(ramp(made["blend_mask"][0], 0.3, 0.7), inner)
    if on_mask[-1].any() and scene.to_photo([0, len(places)])[1] < len(scene.photo):
        places, on_mask = hemmed(cloth, places, on_mask)
    if old_clothes == "keep":
        shown = without_holes(scene, shown, on_mask)
        places, shown = let_out(scene, picture, places, on_mask, shown)
        shown *= 1 if scene.raised is None else 1 - scene.raised
    shown *= 1 - scene.face
    layers = Layers(places, shown)
    if not (on_mask & (shown > 0.01)).any():
        raise InputError("the garment did not land on the person", "garment_not_placed")
    if old_clothes == "keep":
        return layers
    plain = cv2.remap(cloth.framed, flow, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
    shading = _spread(_minus(picture, plain), inner & (shown > 0.9), 1)
    return Layers(places, shown, *_painted(scene, picture, on_mask & (shown > 0.5)), shading)


def _painted(scene: Scene, picture: Pixels, covered: Mask) -> tuple[Floats, Floats]:
    """Give the colours under and beside the garment, and how far they must replace the photo."""
    clear = ~grown(covered, 1.5)  # of the garment's blurred edge
    # A generator tints all that it touches. The tint shows where it was meant to change nothing.
    is_alike = largest(cv2.absdiff(scene.framed, picture)) < _CHANGED
    tint = _spread(_minus(scene.framed, picture), clear & is_alike & (scene.figure == 0), 5)
    painted = extended(tint + picture, clear)

    # The network puts the new hem where the old one was, so what it changes below is an error.
    rows = np.count_nonzero(covered, 1)
    hem = np.flatnonzero(rows >= 0.3 * rows.max())[-1] + len(rows) // 64
    above_hem = np.arange(len(rows))[:, np.newaxis] <= hem
    changeable = scene.figure * (above_hem | _sleeves(scene, covered, ~above_hem))
    differs = ramp(largest(cv2.blur(painted - scene.framed, (3, 3))), _UNCHANGED, _CHANGED)
    changed = cv2.morphologyEx(differs * changeable, cv2.MORPH_CLOSE, disc(3))
    beside_garment = touching((changed > 0.2) | ~clear, covered)
    repaint = cv2.blur(cv2.dilate(changed * beside_garment, disc(1)), (3, 3))
    return painted, repaint * _inside_frame(repaint.shape) * (1 - scene.face)


def _minus(picture: NDArray[Any], other: NDArray[Any]) -> Floats:
    return np.asarray(cv2.subtract(picture, other, dtype=cv2.CV_32F), np.float32)


def _spread(values: Floats, known: Mask, blur: int) -> Floats:
    """Extend and blur what is smooth anyway, such as light, at half the size."""
    small = extended(halved(values), halved(known.astype(np.float32)) == 1)
    return np.asarray(cv2.resize(cv2.blur(small, (blur, blur)), known.shape[::-1]), np.float32)


@cache
def _inside_frame(size: tuple[int, ...]) -> Floats:
    """Rise from 0 at the frame's edge to 1, so that no seam shows there."""
    rows, columns = (np.minimum(np.arange(n), np.arange(n)[::-1]) for n in size)
    return ramp(np.minimum.outer(rows, columns), 0, 6)


def _sleeves(scene: Scene, covered: Mask, below_hem: Mask) -> Mask:
    """Mark the arms' bones, and whatever near them is coloured more like the top than the skirt."""
    top = colour_shares(scene.colours, covered)
    bottom = colour_shares(scene.colours, below_hem & (scene.figure > scene.arms))
    like_top = cv2.blur((top > 2 * bottom).astype(np.float32), (5, 5)) > 0.5
    bones = cv2.erode(scene.arms, np.ones((len(top) // 14 | 1,) * 2, np.uint8))
    return np.asarray(((scene.arms > 0) & like_top) | (bones > 0))
