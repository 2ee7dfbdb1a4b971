"""A figure in a scene, ready to be dressed in any top."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from tools.drawing import canvas
from tools.drawing.body import FINGERTIPS, Arm, random_arms, random_body
from tools.drawing.canvas import Array, Layer, fill, noise, points, relief, shaded, stroke
from tools.drawing.cut import random_fit
from tools.drawing.fabric import draw_fabric, folds
from tools.drawing.garment import Garment, Piece
from tools.drawing.head import draw_head, skin_colour
from tools.drawing.photo import draw_backdrop


@dataclass(frozen=True)
class Rendering:
    picture: Array
    source: Array  # each pixel's (x, y) in the product shot
    worn: Array  # the top, with the parts that hair or an arm hides
    torso: Array  # the part of `worn` that no sleeve crosses
    uncovered: Array  # head, hair, neck and bare arms, where they lie over the top


class Figure:
    def __init__(self, rng: Generator) -> None:
        self._body = body = random_body(rng)
        self._arms = random_arms(rng, body)
        self._fit = random_fit(rng)
        self._light = np.array([rng.normal(0, 0.16), rng.uniform(0.05, 0.45)])
        self._folds = folds(rng, rng.uniform(0.015, 0.09))
        self._shadow = rng.uniform(0.03, 0.35)
        self._skin = skin_colour(rng)
        self._mottle = 1 + rng.uniform(0.015, 0.05) * noise(rng, 11, 16)
        self._head = draw_head(rng, body, self._skin, self._light)
        self._bare_arms = [self._bare_arm(rng, arm) for arm in self._arms]
        self._forearms = [self._forearm(arm) for arm in self._arms]
        trunk, legs = self._trunk(), self._legs(rng)
        backdrop = draw_backdrop(rng, np.maximum(trunk.alpha, legs.alpha))
        layers = [self._head.behind, *self._bare_arms, trunk, legs]
        self._undressed = canvas.flatten(backdrop, layers)
        self._trunk_alpha = np.maximum(trunk.alpha, legs.alpha)

    def wearing(self, garment: Garment) -> Rendering:
        torso = garment.torso_on(self._body, self._fit)
        layers = [self._cloth(garment, torso, 7)]
        source, worn, visible = torso.source.copy(), torso.alpha, torso.alpha
        neck = self._fit.on_body(self._body, garment.cut, garment.cut.front_neckline())
        uncovered = fill(np.r_[neck, neck[[-1, 0]] - [0, 30]]) * (1 - torso.alpha)
        for arm, bare, forearm in zip(self._arms, self._bare_arms, self._forearms, strict=True):
            skin = bare.alpha * forearm
            if garment.cut.sleeve:
                sleeve = garment.sleeve_on(self._body, arm)
                cloth = self._cloth(garment, sleeve, 3)
                hidden = np.maximum(torso.alpha, self._trunk_alpha * self._below_chest())
                shown = sleeve.alpha * np.maximum(1 - hidden, forearm)
                layers.insert(0, Layer(cloth.colour, sleeve.alpha * (1 - hidden * (1 - worn))))
                layers.append(Layer(cloth.colour, sleeve.alpha * forearm))
                np.copyto(source, sleeve.source, where=shown[..., None] > 0.5)
                worn, visible = np.maximum(worn, shown), visible * (1 - shown)
                skin, uncovered = skin * (sleeve.alpha < 0.5), uncovered * (1 - shown)
            layers.append(Layer(bare.colour, skin, self._shadow / 2))
            uncovered = np.maximum(uncovered, skin)
        head = [self._head.face, self._head.hair]
        uncovered = np.maximum.reduce([uncovered, *(layer.alpha for layer in head)])
        picture = canvas.flatten(self._undressed, layers + head)
        return Rendering(picture, source, worn, visible, uncovered)

    def _below_chest(self) -> Array:
        return self._body.origin[1] + 1.5 * self._body.unit < canvas.ROWS

    def _cloth(self, garment: Garment, piece: Piece, roundness: int) -> Layer:
        shade = relief(piece.alpha, self._light * 0.6, roundness) * self._folds
        colour = shaded(canvas.look_up(garment.cloth, piece.source), shade)
        return Layer(colour, piece.alpha, self._shadow)

    def _bare(self, alpha: Array, roundness: int, marks: Array | float = 1.0) -> Layer:
        shade = relief(alpha, self._light, roundness) * self._mottle * marks
        # Skin reddens in shadow.
        colour = np.dstack([shade, 1.18 * shade - 0.18, 1.28 * shade - 0.28])
        return Layer(colour * canvas.flat(self._skin), alpha)

    def _along(self, arm: Arm, along: Array, ease: float = 0.0) -> Array:
        radius = arm.radius(along) + ease
        outline = np.r_[arm.place(along, radius), arm.place(along, -radius)[::-1]]
        return canvas.fill_ribbon(self._body.framed(outline))

    def _bare_arm(self, rng: Generator, arm: Arm) -> Layer:
        end = FINGERTIPS if rng.random() < 0.8 else 2.95
        alpha = self._along(arm, -0.25 + (end + 0.25) * np.linspace(0, 1, 30) ** 1.3)
        gaps = [arm.place(np.array([3.1, end]), np.full(2, x)) for x in (-0.07, 0, 0.07)]
        return self._bare(alpha, 3, 1 - 0.25 * stroke(*map(self._body.framed, gaps)))

    def _forearm(self, arm: Arm) -> Array:
        """The region in which an arm lies in front of the trunk."""
        if not arm.in_front:
            return np.zeros_like(self._mottle)
        return self._along(arm, np.linspace(0.65, FINGERTIPS + 0.1, 16), ease=0.2)

    def _trunk(self) -> Layer:
        body = self._body
        down = np.linspace(0.9, body.hem, 8)
        neck = points([0.25, 0.26, 0.36, 0.8, 0.88], [-0.7, -0.15, 0.03, 0.26, 0.5])
        right = np.r_[neck, points(body.half_width(down) - 0.02, down)]
        alpha = fill(body.pixels(np.r_[right, right[::-1] * [-1, 1]]))
        bones = [body.pixels(points([0.08 * side, 0.6 * side], [0.3, 0.24])) for side in (-1, 1)]
        return self._bare(alpha, 3, 1 - 0.25 * canvas.blur(stroke(*bones), 2))

    def _legs(self, rng: Generator) -> Layer:
        body = self._body
        down = np.linspace(body.hem - 0.5, 9, 16)
        skirt = rng.random() < 0.18
        flare = rng.uniform(0, 0.2) * skirt * np.maximum(down - body.hem, 0)
        right = points(body.half_width(down) + flare, down)
        crotch = max(rng.uniform(3.9, 4.3), body.hem + 0.1)
        gap = points([rng.uniform(0, 0.4), 0, -rng.uniform(0, 0.4)], [9, 9 if skirt else crotch, 9])
        alpha = fill(body.pixels(np.r_[right, gap, right[::-1] * [-1, 1]]))
        kind = rng.random()
        if kind < 0.42:
            pale = rng.uniform(0, 1) ** 1.3
            denim = np.array([0.08, 0.11, 0.2]) + pale * np.array([0.52, 0.59, 0.62])
            wash = 1 + 0.1 * noise(rng, 16, 35) + rng.uniform(0.02, 0.08) * noise(rng, 2, 2)
            cloth = canvas.tinted(denim + rng.normal(0, 0.012, 3), wash)
        elif kind < 0.7:
            cloth = canvas.flat(rng.uniform(0.04, 0.15) + rng.normal(0, 0.006, 3))
        else:
            cloth = draw_fabric(rng, np.array([-99, -99]), plain=0.8)
        waist = body.hem + rng.uniform(-0.2, 0.25)
        seams = [points([-0.8, 0, 0.8], waist + np.array([0, 0.06, 0])), points(0, [waist, crotch])]
        seams += [
            points(np.array([0.4, 0.5, 0.85]) * x, np.array([0, 0.3, 0.4]) + waist) for x in (-1, 1)
        ]
        shade = relief(alpha, self._light, 6) * folds(rng, rng.uniform(0.03, 0.13))
        shade *= 1 + rng.uniform(-0.5, 0.4) * stroke(*map(body.pixels, seams))
        return Layer(shaded(cloth, shade), alpha, self._shadow / 2)
