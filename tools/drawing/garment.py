"""A top as a shop shows it, and the same top on a figure."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from tools.drawing import canvas
from tools.drawing.body import Arm, Body, bend_arm
from tools.drawing.canvas import HEIGHT, WIDTH, Array, fill, mix, points, shaded, stroke
from tools.drawing.cut import Cut, Fit
from tools.drawing.fabric import cloth_colour, draw_fabric, folds


@dataclass(frozen=True)
class Piece:
    """A part of a worn top: where it shows, and each pixel's place in the product shot."""

    alpha: Array
    source: Array


@dataclass(frozen=True)
class Layout:
    """Where the pattern's pieces lie in the product shot."""

    half_widths: Array
    belly: float
    arms: list[Arm]
    scale: Array
    offset: Array

    def torso(self, at: Array) -> Array:
        across, down = at.T
        half = np.interp(down, [0.3, 1.1, 2.1, 3.5], self.half_widths)
        bulge = self.belly * np.exp(-((down - 2.3) ** 2)) * (1 + across * np.sign(self.belly)) / 2
        return np.asarray(points(across * half + bulge, down) * self.scale + self.offset)

    def sleeve(self, cut: Cut, index: int, at: Array) -> Array:
        return np.asarray(cut.on_arm(self.arms[index], at) * self.scale + self.offset)

    def outlines(self, cut: Cut, neckline: Array) -> list[Array]:
        sleeves = [self.sleeve(cut, index, cut.sleeve_outline()) for index in (0, 1) if cut.sleeve]
        return [self.torso(cut.outline(neckline)), *sleeves]


def _random_layout(rng: Generator, cut: Cut) -> Layout:
    chest = rng.uniform(0.8, 0.98)
    waist = chest + rng.uniform(-0.13, 0.05)
    half_widths = np.array([0.93, chest, waist, waist + rng.uniform(0.02, 0.26)])
    belly = rng.choice([-0.4, 0, 0.4], p=[0.07, 0.91, 0.02])
    spread = rng.uniform(0.15, 0.3) if cut.sleeve > 1.4 else rng.uniform(0.25, 0.6)
    if rng.random() < 0.05:
        spread = rng.uniform(0.4, 1.1)
    arms = []
    for side in (-1, 1):
        # Maternity tops are shown from the side, with the far sleeve hidden.
        angles = np.array([spread, spread - rng.uniform(0.1, 0.2)]) * (side * belly <= 0)
        shoulder = points(side * (0.6 if side * belly > 0 else 0.78), 0.5)
        arms.append(Arm(side, bend_arm(shoulder, side, angles, (1.04, 1.04)), 0.95, False))
    stretch = np.array([1, rng.uniform(0.95, 1.1)])
    unplaced = Layout(half_widths, belly, arms, stretch, np.zeros(2))
    corners = np.concatenate(unplaced.outlines(cut, cut.front_neckline()))
    low, extent = corners.min(0), np.ptp(corners, axis=0)
    frame = np.array([WIDTH, HEIGHT])
    margin = rng.uniform(-2, 60) if rng.random() < 0.2 else rng.uniform(9, 15)
    scale = ((frame - margin) / extent).min()
    slack = frame - extent * scale
    top = slack[1] / 2 if rng.random() < 0.55 else rng.uniform(0, 0.5) * slack[1]
    offset = np.array([slack[0] / 2, top]) - low * scale
    return Layout(half_widths, belly, arms, stretch * scale, offset)


class Garment:
    def __init__(self, rng: Generator, cut: Cut) -> None:
        self.cut = cut
        self.layout = _random_layout(rng, cut)
        chest = self.layout.torso(points([0], rng.uniform(1.0, 1.5)))[0]
        self.cloth = draw_fabric(rng, chest)
        self._neckline = self.layout.torso(cut.front_neckline())
        trim = cloth_colour(rng) if rng.random() < 0.12 else None
        if trim is not None:
            self.cloth = mix(self.cloth, canvas.flat(trim), stroke(self._neckline, width=7))

    def product_shot(self, rng: Generator) -> tuple[Array, Array]:
        """The picture and its coverage. The inside of the back shows through the neck."""
        cut, layout = self.cut, self.layout
        depth = min(cut.neck_depth, rng.uniform(0.03, 0.2))
        if not cut.sleeve and rng.random() < 0.5:
            depth = cut.neck_depth * rng.uniform(0.5, 1)
        back = cut.neckline(depth, 2)
        torso, *sleeves = layout.outlines(cut, back)
        coverage = fill(torso, *sleeves)
        inside = fill(np.r_[self._neckline, layout.torso(back)[::-1]])
        shade = folds(rng, rng.uniform(0.005, 0.05))
        shade *= canvas.relief(coverage, rng.uniform([-0.1, 0], [0.1, 0.3]), 5)
        shade *= 1 - rng.uniform(0.02, 0.15) * stroke(torso)
        shade *= 1 + rng.choice([-1, -1, 1]) * rng.uniform(0.04, 0.3) * inside
        shade *= 1 - rng.uniform(0.05, 0.4) * stroke(self._neckline, width=int(rng.integers(1, 3)))
        picture = shaded(self.cloth, shade)
        if rng.random() < 0.6:
            label = canvas.oval(layout.torso(back)[6] + [0, 8], *rng.uniform([3, 2], [9, 5]))
            picture = mix(picture, canvas.flat(cloth_colour(rng)), fill(label) * inside)
        return mix(canvas.flat(np.ones(3)), picture, coverage), coverage

    def torso_on(self, body: Body, fit: Fit) -> Piece:
        cut = self.cut
        knots = points(np.linspace(-1, 1, 5), np.linspace(0, cut.length, 7)[:, None]).reshape(-1, 2)
        source = canvas.spline_map(fit.on_body(body, cut, knots), self.layout.torso(knots))
        return Piece(fill(fit.on_body(body, cut, cut.outline(cut.front_neckline()))), source)

    def sleeve_on(self, body: Body, arm: Arm) -> Piece:
        cut = self.cut
        along = np.linspace(0, cut.sleeve, 2 + int(2 * cut.sleeve))
        knots = points([-1, 1], along[:, None]).reshape(-1, 2)
        shown = self.layout.sleeve(cut, int(arm.side > 0), knots)
        source = canvas.spline_map(body.framed(cut.on_arm(arm, knots)), shown)
        return Piece(canvas.fill_ribbon(body.framed(cut.on_arm(arm, cut.sleeve_outline()))), source)
