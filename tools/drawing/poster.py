"""A large full-length figure in a room, and large tops with fine prints, for showing a result."""

from collections.abc import Iterator
from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

from tools.drawing.body import FINGERTIPS, Arm, Body, bend_arm
from tools.drawing.canvas import Array, oval, points, rotation
from tools.drawing.cut import Cut, Fit

_SKIN, _HAIR, _DENIM = (222, 170, 138), (74, 48, 34), (58, 78, 118)
_WALL = (226, 220, 208)
_TEE = Cut(3.3, 0.85, 0.05, 0.96, 1.15, 0.42, 0.34, 2.0, 0.0, -1.0, 0.06)


class _Sheet:
    """Painted in body units, each shape with rounded shading."""

    def __init__(
        self,
        size: tuple[int, int],
        origin: ArrayLike,
        unit: float,
        ground: ArrayLike,
        lean: float = 0.0,
    ) -> None:
        self.pixels = np.full((*size[::-1], 3), ground, np.float32)
        self._origin, self._unit, self._axes = np.asarray(origin), unit, unit * rotation(lean)

    def paint(
        self, colour: ArrayLike, *outlines: Array, round_by: float = 0.0, soft: float = 0.0
    ) -> None:
        alpha = np.zeros(self.pixels.shape[:2], np.uint8)
        for outline in outlines:
            corners = np.rint(16 * (outline @ self._axes + self._origin)).astype(np.int32)
            cv2.fillPoly(alpha, [corners], 255, cv2.LINE_AA, 4)
        cover = self._blurred(alpha / np.float32(255), soft)
        shade = 0.72 + 0.28 * self._blurred(cover, round_by) if round_by else np.ones_like(cover)
        self.pixels += cover[..., None] * (
            shade[..., None] * np.asarray(colour, np.float32) - self.pixels
        )

    def picture(self) -> Image.Image:
        return Image.fromarray(self.pixels.clip(0, 255).astype(np.uint8))

    def _blurred(self, plane: Array, radius: float) -> Array:
        return cv2.stackBlur(plane, (2 * round(radius * self._unit) + 1,) * 2) if radius else plane


def _box(left: float, top: float, right: float, bottom: float) -> Array:
    return points([left, right, right, left], [top, top, bottom, bottom])


def _ellipse(x: float, y: float, across: float, down: float) -> Array:
    angles = np.linspace(0, 2 * np.pi, 64)
    return points(x + across * np.cos(angles), y + down * np.sin(angles))


def _both(right: Array) -> tuple[Array, Array]:
    return right, right * [-1, 1]


def _arms(spread: float) -> list[Arm]:
    angles = np.array([spread, spread - 0.1])
    return [
        Arm(side, bend_arm(points(0.78 * side, 0.5), side, angles), 1, False) for side in (-1, 1)
    ]


def _head(sheet: _Sheet) -> None:
    sheet.paint(_SKIN, _ellipse(0, -0.84, 0.43, 0.57), round_by=0.16)
    sheet.paint((222, 148, 126), *_both(_ellipse(0.25, -0.7, 0.07, 0.05)), soft=0.09)
    sheet.paint(
        (186, 132, 106),
        *_both(_ellipse(0.17, -0.93, 0.1, 0.05)),
        _ellipse(0, -0.69, 0.07, 0.025),
        _box(0.03, -0.9, 0.05, -0.7),
        soft=0.04,
    )
    sheet.paint((245, 240, 236), *_both(_ellipse(0.17, -0.91, 0.075, 0.032)))
    sheet.paint((48, 32, 26), *_both(_ellipse(0.17, -0.912, 0.034, 0.036)))
    sheet.paint(
        _HAIR,
        *_both(_ellipse(0.19, -1.04, 0.095, 0.013)),
        *_both(_ellipse(0.17, -0.942, 0.08, 0.008)),
        soft=0.01,
    )
    for colour, thickness in (((176, 88, 86), 0.036), ((110, 52, 52), 0.006)):
        x, y = _ellipse(0, -0.525, 0.14, thickness).T
        sheet.paint(colour, points(x, y - 2.2 * x**2))
    fringe = points(
        [-0.05, -0.03, 0.2, 0.38, 0.44, 0.5, 0.45, 0.25],
        [-1.5, -1.3, -1.2, -1.02, -0.7, -0.9, -1.25, -1.45],
    )
    sheet.paint(_HAIR, *_both(fringe), soft=0.015)


def person() -> Image.Image:
    sheet = _Sheet((1000, 1500), (520, 270), 118, _WALL)
    _room(sheet)
    _figure(sheet, _arms(0.2))
    return sheet.picture()


def swaying(frames: int) -> Iterator[Image.Image]:
    """The same figure from the knees up, moving from side to side in a loop."""
    size, origin, unit = (400, 480), np.array([208, 122]), 56
    _room(room := _Sheet(size, origin, unit, _WALL))
    for phase in np.linspace(0, 2 * np.pi, frames, endpoint=False):
        side, lift = np.sin(phase), 0.5 - 0.5 * np.cos(2 * phase)
        neck = origin + np.array([42 * side, 6 * lift])
        sheet = _Sheet(size, neck, unit * (1 + 0.04 * np.cos(phase)), room.pixels, 0.05 * side)
        _figure(sheet, _arms(0.17 + 0.13 * lift))
        yield sheet.picture()


def _room(sheet: _Sheet) -> None:
    sheet.paint((176, 140, 104), _box(-5, 8.4, 5, 11))
    sheet.paint((244, 242, 236), _box(-5, 8.05, 5, 8.4), _box(-3.8, -1.1, -2.1, 1.2))
    sheet.paint((132, 164, 170), _box(-3.65, -0.95, -2.25, 1.05), round_by=0.3)
    leaves = [oval((3 + 0.5 * np.sin(3 * n), 5.2 + 0.27 * n), 0.42, 0.2) for n in range(9)]
    sheet.paint((84, 124, 88), *leaves, _box(2.97, 5.2, 3.03, 8), round_by=0.1)
    sheet.paint((188, 116, 84), points([2.45, 3.55, 3.4, 2.6], [7.7, 7.7, 8.9, 8.9]), round_by=0.3)
    sheet.paint((140, 110, 82), _ellipse(0, 9.6, 1.3, 0.2), soft=0.2)


def _figure(sheet: _Sheet, arms: list[Arm]) -> None:
    body = Body(np.zeros(2), 1, 0, 0, 0, 0, np.array([0.93, 0.8, 0.72, 0.87, 0.9, 0.7]), 3.05)
    along = np.linspace(-0.25, FINGERTIPS, 60)
    sheet.paint(_HAIR, _ellipse(0, -0.78, 0.56, 0.74), round_by=0.2)
    limbs = [
        np.r_[arm.place(along, arm.radius(along)), arm.place(along, -arm.radius(along))[::-1]]
        for arm in arms
    ]
    neck = points([-0.01, 0.23, 0.25, 0.38, 0.8, -0.01], [-0.6, -0.6, -0.1, 0.06, 0.28, 1])
    sheet.paint(_SKIN, *limbs, *_both(neck), round_by=0.14)
    sheet.paint((240, 240, 236), *_both(_ellipse(0.42, 9.42, 0.27, 0.22)), round_by=0.1)
    leg = points(
        [-0.01, 0.8, 0.9, 0.86, 0.72, 0.68, 0.6, 0.22, 0.17, 0.15, 0.05, -0.01],
        [2.6, 2.6, 3.5, 4.6, 6.4, 7.5, 9.3, 9.3, 7.5, 6.4, 4.4, 4.1],
    )
    sheet.paint(_DENIM, *_both(leg), round_by=0.25)
    trunk = Fit(0.3, np.zeros(5)).on_body(body, _TEE, _TEE.outline(_TEE.front_neckline()))
    sleeves = [_TEE.on_arm(arm, _TEE.sleeve_outline()) for arm in arms]
    sheet.paint((150, 152, 156), trunk, *sleeves, round_by=0.25)
    _head(sheet)


def tops() -> list[Image.Image]:
    """One with lettering, and one with stripes that are too fine for the network's size."""
    size, pictures = (1050, 1400), []
    lettered = Image.new("RGB", size, (24, 92, 82))
    draw = ImageDraw.Draw(lettered)
    draw.circle((525, 560), 150, (240, 184, 72))
    for words, y, height in (("metafit", 790, 120), ("from a checkpoint to a picture", 890, 34)):
        draw.text((525, y), words, (250, 244, 230), ImageFont.load_default(height), "mm")
    rows = np.arange(size[1])[:, None, None]
    striped = np.where(rows // 9 % 2, [176, 36, 52], [244, 232, 220]).repeat(size[0], 1)
    for cloth, cut, spread in ((lettered, _TEE, 0.45), (striped, replace(_TEE, sleeve=1.2), 0.4)):
        sheet = _Sheet(size, (525, 170), 305, (255, 255, 255))
        sleeves = [cut.on_arm(arm, cut.sleeve_outline()) for arm in _arms(spread)]
        sheet.paint(cloth, cut.outline(cut.front_neckline()) * [0.9, 1], *sleeves, round_by=0.08)
        pictures.append(sheet.picture())
    return pictures
