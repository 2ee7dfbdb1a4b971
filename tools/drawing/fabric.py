"""Colours, weaves and prints."""

import colorsys
import string

import cv2
import numpy as np
from numpy.random import Generator

from tools.drawing.canvas import (
    COLUMNS,
    HEIGHT,
    ROWS,
    SIZE,
    WIDTH,
    Array,
    fill,
    flat,
    mix,
    noise,
    oval,
    points,
    shaded,
)


def cloth_colour(rng: Generator) -> Array:
    kind = rng.random()
    if kind < 0.24:
        return np.abs(rng.uniform(0.04, 0.16) + rng.normal([0, 0, 0.012], 0.01))
    if kind < 0.42:
        return np.minimum(rng.uniform(0.87, 0.98) + rng.normal(0, 0.01, 3), 1)
    if kind < 0.5:
        return rng.uniform(0.25, 0.85) + rng.normal(0, 0.012, 3)
    hue = rng.choice([rng.random(), rng.normal(0.62, 0.04), rng.normal(0.98, 0.04)]) % 1
    if kind < 0.63:
        return np.array(colorsys.hsv_to_rgb(hue, rng.uniform(0.07, 0.35), rng.uniform(0.75, 0.98)))
    return np.array(colorsys.hsv_to_rgb(hue, rng.uniform(0.25, 0.95), rng.uniform(0.15, 0.9)))


def _ink(rng: Generator, ground: Array) -> Array:
    while np.abs((colour := cloth_colour(rng)) - ground).max() < 0.25:
        pass
    return flat(colour)


def _stripes(rng: Generator, angle: float) -> Array:
    period = float(np.exp(rng.uniform(1.6, 3.6)))
    along = ROWS * float(np.cos(angle)) + COLUMNS * float(np.sin(angle))
    wave = np.sin(along * (2 * np.pi / period) + 0.3 * noise(rng, 50, 50)) + rng.uniform(-0.7, 0.7)
    return np.clip(wave * (period / 6) + 0.5, 0, 1)


def _dots(rng: Generator) -> Array:
    pace = rng.uniform(0.12, 0.55)
    wave = np.sin((ROWS + COLUMNS) * pace) * np.sin((ROWS - COLUMNS) * pace)
    return np.clip((wave - rng.uniform(0.5, 0.85)) * 6, 0, 1)


def _blotches(rng: Generator, size: float) -> Array:
    return np.clip((noise(rng, size, size) - rng.uniform(0.1, 1.1)) * size * 0.7, 0, 1)


def _lettering(rng: Generator, centre: Array) -> Array:
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    y = centre[1] - 15
    for _ in range(rng.integers(1, 4)):
        word = "".join(rng.choice(list(string.ascii_uppercase), rng.integers(3, 7)))
        font, weight = int(rng.integers(0, 5)), int(rng.integers(1, 4))
        scale = rng.uniform(45, 90) / cv2.getTextSize(word, font, 1, weight)[0][0]
        (width, height), _ = cv2.getTextSize(word, font, scale, weight)
        y += height + 3
        corner = (int(centre[0] - width / 2), int(y))
        cv2.putText(mask, word, corner, font, scale, 255, weight, cv2.LINE_AA)
    return mask * np.float32(1 / 255)


def _emblem(rng: Generator, centre: Array) -> Array:
    width, height = rng.uniform(12, 42, 2)
    corners = points([-width, width, width, -width], [-height, -height, height, height])
    star = oval((0, 0), width, height) * np.tile([[1], [rng.uniform(0.3, 1)]], (10, 1))
    return fill([corners, star][rng.integers(2)] + centre + [0, 10])


def draw_fabric(rng: Generator, chest: Array, plain: float = 0.42) -> Array:
    """A frame full of cloth, with any motif at `chest`. `plain` is the chance of no print."""
    ground = cloth_colour(rng)
    cloth = flat(ground)
    kind = "plain"
    if rng.random() > plain:
        kinds = ["stripes"] * 3 + ["text", "emblem", "floral"] * 2 + ["check", "dots", "panel"]
        kind = str(rng.choice(kinds))
    if kind == "stripes":
        angle = rng.choice([0, np.pi / 2, rng.uniform(-1, 1)], p=[0.75, 0.15, 0.1])
        cloth = mix(cloth, _ink(rng, ground), _stripes(rng, angle))
    elif kind == "check":
        cloth = mix(cloth, _ink(rng, ground), (_stripes(rng, 0) + _stripes(rng, np.pi / 2)) / 2)
    elif kind == "dots":
        cloth = mix(cloth, _ink(rng, ground), _dots(rng))
    elif kind == "floral":
        size = float(np.exp(rng.uniform(0.9, 2.7)))
        for _ in range(rng.integers(1, 4)):
            cloth = mix(cloth, _ink(rng, ground), _blotches(rng, size))
    elif kind == "panel":
        band = np.abs(ROWS - rng.uniform(0, 150) + COLUMNS * rng.normal(0, 0.15))
        cloth = mix(cloth, _ink(rng, ground), np.clip(rng.uniform(10, 50) - band, 0, 1))
    elif kind == "emblem":
        art = cv2.resize(rng.random((rng.integers(6, 40), 20, 3), np.float32), SIZE)
        art = mix(_ink(rng, ground), art, _blotches(rng, rng.uniform(4, 25)))
        cloth = mix(cloth, art, _emblem(rng, chest))
    if kind == "text" or (kind != "plain" and rng.random() < 0.12):
        cloth = mix(cloth, _ink(rng, ground), _lettering(rng, chest))
    weave = noise(rng, rng.uniform(1.5, 4), rng.uniform(1.5, 4))
    return shaded(cloth, 1 + weave * min(rng.exponential(0.015), 0.08))


def folds(rng: Generator, strength: float) -> Array:
    """Shading with a mean of 1: a drape, and patches of creases."""
    drape = noise(rng, rng.uniform(7, 22), rng.uniform(35, 100), rng.normal(0, 0.25))
    creases = noise(rng, rng.uniform(3, 7), rng.uniform(14, 40), rng.uniform(-1.6, 1.6))
    return 1 + strength * (0.7 * drape + creases * np.maximum(noise(rng, 35, 35), 0))
