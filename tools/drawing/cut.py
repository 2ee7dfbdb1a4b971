"""A top's pattern, and where its pieces lie when shown alone or worn.

The torso piece runs from -1 to 1 across, and in body units downwards. A sleeve runs from -1 to 1
across, and in body units along the arm.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from tools.drawing.body import ELBOW, WRIST, Arm, Body
from tools.drawing.canvas import Array, points


@dataclass(frozen=True)
class Cut:
    length: float
    sleeve: float
    sleeve_ease: float
    shoulder: float
    armhole: float
    neck_width: float
    neck_depth: float
    neck_roundness: float
    collar: float
    drop: float
    hem_curve: float

    def neckline(self, depth: float, roundness: float) -> Array:
        across = np.sin(np.linspace(-np.pi / 2, np.pi / 2, 13))
        dip = (1 - np.abs(across) ** roundness) ** min(1, 1.4 / roundness)
        top = self._shoulder_height(self.neck_width) - self.collar
        return points(across * self.neck_width, top + depth * dip)

    def front_neckline(self) -> Array:
        return self.neckline(self.neck_depth, self.neck_roundness)

    def outline(self, neckline: Array) -> Array:
        tip = self._shoulder_height(self.shoulder)
        curve = np.linspace(0, 1, 6)
        right = np.r_[
            points([self.neck_width + 0.02], self._shoulder_height(self.neck_width)),
            points(
                self.shoulder + (1 - self.shoulder) * curve**3, tip + (self.armhole - tip) * curve
            ),
            points(1, np.linspace(self.armhole, self.length - self.hem_curve, 9)[1:]),
        ]
        across = np.linspace(1, -1, 11)[1:-1]
        hem = points(across, self.length - self.hem_curve * across**2)
        return np.r_[neckline, right, hem, right[::-1] * [-1, 1]]

    def sleeve_outline(self, start: float = -0.25) -> Array:
        start = max(start, self.drop - 0.5)
        along = start + (self.sleeve - start) * np.linspace(0, 1, 18) ** 1.5
        return np.r_[points(1, along), points(-1, along[::-1])]

    def on_arm(self, arm: Arm, at: Array) -> Array:
        along = at[:, 1]
        ease = self.sleeve_ease * np.clip(along + 0.1, 0, 1) + 0.02
        radius = arm.radius(np.minimum(along, WRIST))
        return arm.place(along, at[:, 0] * (radius + ease))

    def _shoulder_height(self, across: float) -> float:
        return max(0.45 * (across - 0.33), self.drop)


def random_sleeve(rng: Generator) -> float:
    ranges = [(0, 0), (0.15, 0.5), (0.5, 1.0), (1.0, ELBOW), (ELBOW, 2.3), (2.55, 2.95)]
    return rng.uniform(*ranges[rng.choice(6, p=[0.2, 0.16, 0.27, 0.07, 0.08, 0.22])])


def random_cut(rng: Generator, sleeve: float) -> Cut:
    neck_width = 0.36 + min(rng.exponential(0.11), 0.35)
    cut = Cut(
        length=float(np.clip(rng.normal(3.4, 0.27), 2.6, 4.1)),
        sleeve=sleeve,
        sleeve_ease=min(rng.exponential(0.04), 0.16),
        shoulder=0.96 if sleeve else min(neck_width + rng.choice([0.04, 0.2, 0.45]), 0.96),
        armhole=rng.uniform(1.0, 1.3),
        neck_width=neck_width,
        neck_depth=rng.uniform(0.2, 0.45) if rng.random() < 0.5 else rng.uniform(0.4, 0.95),
        neck_roundness=rng.choice([1.1, 2.0, 2.6]),
        collar=0.0,
        drop=-1.0,
        hem_curve=rng.uniform(0, 0.12) if rng.random() < 0.75 else rng.uniform(0.1, 0.4),
    )
    kind = rng.random()
    if kind < 0.08:
        return replace(cut, neck_width=0.32, neck_depth=0.1, collar=rng.uniform(0.08, 0.28))
    if kind < 0.12:
        return replace(cut, neck_width=0.9, shoulder=0.98, neck_depth=0.1, drop=0.55)
    return cut


@dataclass(frozen=True)
class Fit:
    """How any top hangs on one figure: its looseness, and the line of its hem."""

    looseness: float
    hem_wave: Array

    def on_body(self, body: Body, cut: Cut, at: Array) -> Array:
        across, down = at.T
        # The hem meets the figure's waistline. Most of the slack gathers low, as when tucked in.
        hem = body.hem + np.interp(across, np.linspace(-1, 1, len(self.hem_wave)), self.hem_wave)
        share = np.clip(down / cut.length, 0, 1)
        y = down + (hem - cut.length) * (share + share**2) / 2
        close = body.half_width(y) + 0.025
        loose = np.maximum(close, np.interp(y, [0.3, 1.1, 3.5], [0.93, 0.9, 1.02]))
        return body.pixels(points(across * (close + self.looseness * (loose - close)), y))


def random_fit(rng: Generator) -> Fit:
    return Fit(float(np.clip(rng.uniform(-0.3, 1.2), 0, 1.2)), rng.normal(0, 0.05, 5))
