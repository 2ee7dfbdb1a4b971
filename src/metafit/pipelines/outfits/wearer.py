"""One annotated photo: what its person keeps in another outfit, and the clothes that they give."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from metafit.images.decode import Pixels
from metafit.pipelines.annotations.skeletons import Joints, draw_joints, draw_limbs
from metafit.pipelines.outfits import patches
from metafit.pipelines.outfits.patches import CANVAS, LEGS, SLEEVES, TORSO

SIZE = (512, 320)
MARGIN = 96
"""The canvas is the photo with this many blank columns on each side."""

Kind = Literal["dress", "trousers", "skirt", "none"]

_TOPS, DRESS, TROUSERS, _SKIRT = (5, 7), 6, 9, 12
_KEPT = (1, 2, 4, 13, 18, 19)  # hat, hair, glasses, face and shoes
_SKIN = (10, 13)
_ARMS = {14: [5, 6, 7], 15: [2, 3, 4]}  # by label: shoulder, elbow and wrist
_KNEES_AND_ANKLES = [9, 10, 12, 13]


@dataclass(frozen=True, eq=False)
class Clothes:
    kind: Kind
    top: Pixels
    """A mask on the canvas, 0 or 255, and so is `bottom`."""
    bottom: Pixels


class Wearer:
    """An annotated person. Each property is computed on first use, and then kept."""

    def __init__(
        self, photo: Pixels, joints: Joints, labels: Pixels, sleeves: Pixels | None = None
    ) -> None:
        """Every array has the size `SIZE`. `sleeves` is not zero on a top's sleeves."""
        self.photo, self.labels, self._found, self._sleeves = photo, labels, joints, sleeves
        self._demoted = joints.copy()
        x, y, confidence = joints[_KNEES_AND_ANKLES].T
        near_an_edge = (x <= 0) | (y <= 0) | (x >= 270) | (y >= 462)
        self._demoted[_KNEES_AND_ANKLES, 2] = np.where(
            near_an_edge & (confidence >= 0.05), 0.01, confidence
        )
        self.joints = self._demoted + np.array([MARGIN, 0, 0])
        self.quads = patches.quadrilaterals(self.joints)

    @cached_property
    def skeleton(self) -> Pixels:
        drawing = np.zeros_like(self.photo)
        draw_limbs(drawing, self._found)
        draw_joints(drawing, self._demoted)
        return on_canvas(drawing)

    @cached_property
    def kept(self) -> Pixels:
        mask = self._labelled(*_KEPT)
        for label, arm in _ARMS.items():
            if (self.joints[arm, 2] > 0.1).all():
                shoulder, elbow, wrist = self.joints[arm, :2]
                sleeve = _around(shoulder, elbow, 35) | _around(elbow, wrist, 28)
                mask |= self._labelled(label) & ~sleeve
        return self.inside(mask)

    @cached_property
    def skin(self) -> Pixels | None:
        """The skin's colour as each channel's two middle values, 2 × 1 × 3; None if none shows."""
        seen = self.photo[self._labelled(*_SKIN)[:, MARGIN:-MARGIN] > 0]
        channels = [np.sort(levels[levels > 0], kind="stable") for levels in seen.T]
        if not all(map(len, channels)):
            return None
        middles = [levels[[(len(levels) - 1) // 2, len(levels) // 2]] for levels in channels]
        return np.stack(middles, 1)[:, np.newaxis]

    @cached_property
    def clothes(self) -> Clothes:
        areas = cv2.calcHist([self.labels], [0], None, [256], [0, 256]).ravel()
        top, bottom = [*_TOPS], [TROUSERS, _SKIRT]
        kind: Kind = "trousers" if areas[TROUSERS] > areas[_SKIRT] else "skirt"
        if kind == "skirt" and areas[DRESS] > areas[top + bottom].sum():
            top, bottom, kind = [*top, *bottom, DRESS], [], "dress"
        elif kind == "skirt" and areas[top].sum() > areas[bottom].sum():
            bottom.append(DRESS)
        else:
            top.append(DRESS)
        kind = "none" if bottom and not areas[bottom].any() else kind
        return Clothes(kind, self._labelled(*top), self._labelled(*bottom))

    @cached_property
    def top_patches(self) -> dict[int, Pixels]:
        if self._sleeves is None:
            return patches.cut(self._garment(self.clothes.top), self.quads, range(10))
        sleeves = self.clothes.top * on_canvas(np.minimum(self._sleeves, 1))
        others = (part for part in range(10) if part not in SLEEVES)
        trunk = patches.cut(self._garment(self.clothes.top - sleeves), self.quads, others)
        return trunk | patches.cut(self._garment(sleeves), self.quads, SLEEVES)

    @cached_property
    def bottom_patches(self) -> dict[int, Pixels]:
        return patches.cut(self._garment(self.clothes.bottom), self.quads, (TORSO, *LEGS))

    def inside(self, mask: Pixels) -> Pixels:
        """Put the photo on the canvas, black outside the mask."""
        return np.asarray(cv2.copyTo(on_canvas(self.photo), mask), np.uint8)

    def _garment(self, mask: Pixels) -> Pixels:
        garment = cv2.cvtColor(self.inside(mask), cv2.COLOR_RGB2RGBA)
        garment[..., 3] = mask
        return np.asarray(garment, np.uint8)

    def _labelled(self, *labels: int) -> Pixels:
        table = np.zeros(256, np.uint8)
        table[list(labels)] = 255
        return on_canvas(cv2.LUT(self.labels, table))


def on_canvas(picture: NDArray[Any]) -> Pixels:
    return np.asarray(
        cv2.copyMakeBorder(picture, 0, 0, MARGIN, MARGIN, cv2.BORDER_CONSTANT), np.uint8
    )


def _around(start: NDArray[Any], end: NDArray[Any], growth: int) -> Pixels:
    side = patches.normal(end - start) / 4
    box = polygon(np.array([start + side, start - side, end - side, end + side]))
    return np.asarray(cv2.dilate(box, np.ones((growth, growth), np.uint8)), np.uint8)


def polygon(corners: NDArray[Any]) -> Pixels:
    """Fill a polygon on the canvas as COCO's tools do, tracing it at five times the size."""
    fine = np.trunc(5 * corners + 0.5).astype(int)
    flips = np.zeros((CANVAS + 1, CANVAS), np.uint8)
    for ends in zip(fine, np.roll(fine, -1, 0), strict=True):
        axis = int(np.abs(ends[1] - ends[0]).argmax())
        start, end = sorted(ends, key=lambda corner: corner[axis])
        steps = np.arange(end[axis] - start[axis] + 1)
        across = start[1 - axis] + (end - start)[1 - axis] / max(steps[-1], 1) * steps
        x, y = np.array([start[axis] + steps, np.trunc(across + 0.5)], int)[:: -1 if axis else 1]
        columns, remainders = np.divmod(np.minimum(x[:-1], x[1:]), 5)
        crossing = (x[:-1] != x[1:]) & (remainders == 2) & (columns >= 0) & (columns < CANVAS)
        rows = (-((2 - np.minimum(y[:-1], y[1:])) // 5)).clip(0, CANVAS)
        np.bitwise_xor.at(flips, (rows[crossing], columns[crossing]), 255)
    used = flips.any(0)
    flips[:, used] = np.bitwise_xor.accumulate(flips[:, used], 0)
    return flips[:CANVAS]
