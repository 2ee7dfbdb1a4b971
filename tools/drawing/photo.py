"""Backdrops, and what a camera and a file format do to a picture."""

import cv2
import numpy as np
from numpy.random import Generator

from tools.drawing.canvas import (
    COLUMNS,
    HEIGHT,
    WIDTH,
    Array,
    blur,
    fill,
    flat,
    mix,
    noise,
    points,
    tinted,
    to_bytes,
)


def draw_backdrop(rng: Generator, figure: Array) -> Array:
    """Mostly a pale studio wall; otherwise a coloured one, or clutter."""
    kind = rng.random()
    shade = 1 + rng.uniform(0, 0.025) * noise(rng, 120, 160)
    shade += rng.normal(0, 0.04) * (COLUMNS / WIDTH - 0.5)
    if rng.random() < 0.35:
        shade -= rng.uniform(0, 0.15) * blur(np.roll(figure, rng.integers(-35, 36), 1), 9)
    if kind < 0.75:
        return tinted(rng.uniform(0.82, 0.99) + rng.normal(0, 0.006, 3), shade)
    wall = tinted(np.clip(rng.uniform(0.1, 0.9) + rng.normal(0, 0.12, 3), 0, 1), shade)
    if kind < 0.85:
        return wall
    for _ in range(rng.integers(2, 7)):
        x, y = rng.uniform(-40, WIDTH + 40, 2), rng.uniform(-40, HEIGHT + 40, 2)
        corners = points(x[[0, 1, 1, 0]], y[[0, 0, 1, 1]]) + rng.normal(0, 8, (4, 2))
        grain = 1 + rng.uniform(0, 0.2) * noise(rng, *rng.uniform(2, 20, 2))
        wall = mix(wall, tinted(rng.random() * rng.uniform(0.5, 1, 3), grain), fill(corners))
    return blur(wall, int(rng.integers(0, 3)))


class Camera:
    """One exposure's faults, which several pictures can then share."""

    def __init__(self, rng: Generator, may_pad: bool = False) -> None:
        self._gain = flat(rng.normal(1, 0.008, 3) * rng.normal(1, 0.02))
        self._softness = rng.uniform(0.2, 0.75)
        self._grain = tinted(np.ones(3), noise(rng, 1.3, 1.3) * min(rng.exponential(0.004), 0.02))
        self._quality = int(rng.integers(65, 99))
        self.inside = np.ones((HEIGHT, WIDTH), np.float32)
        self._padding = flat(np.full(3, rng.choice([1, 1, 0, rng.random()])))
        if may_pad and rng.random() < 0.1:
            band = int(rng.integers(4, 34))
            lines = self.inside if rng.random() < 0.5 else self.inside.T
            lines[:band] = lines[-band:] = 0

    def __call__(self, picture: Array) -> Array:
        exposed = cv2.GaussianBlur(picture, (3, 3), self._softness) * self._gain + self._grain
        pixels = to_bytes(mix(self._padding, exposed, self.inside))
        _, file = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, self._quality])
        return np.asarray(cv2.imdecode(file, cv2.IMREAD_COLOR))
