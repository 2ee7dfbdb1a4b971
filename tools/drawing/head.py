"""Faces and hair."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from tools.drawing.body import Body
from tools.drawing.canvas import (
    Array,
    Layer,
    blur,
    fill,
    flat,
    mix,
    noise,
    oval,
    points,
    relief,
    rotation,
    stroke,
    tinted,
)

_SKIN_TONES = [(0.33, 0.2, 0.14), (0.64, 0.42, 0.3), (0.84, 0.63, 0.51), (0.94, 0.8, 0.73)]
_HAIR_TONES = [(0.07, 0.06, 0.06), (0.24, 0.15, 0.11), (0.52, 0.37, 0.26), (0.86, 0.75, 0.6)]


def _between(tones: list[tuple[float, float, float]], position: float) -> Array:
    stations = np.linspace(0, 1, len(tones))
    return np.array([np.interp(position, stations, channel) for channel in np.transpose(tones)])


def skin_colour(rng: Generator) -> Array:
    return _between(_SKIN_TONES, rng.beta(2.4, 1.1)) * rng.normal(1, 0.017, 3)


@dataclass(frozen=True)
class Head:
    behind: Layer
    face: Layer
    hair: Layer


class _Frame:
    """Head coordinates: the face is about 2 wide and 2.8 high, centred on the eyes."""

    def __init__(self, rng: Generator, body: Body) -> None:
        self.size = rng.uniform(0.4, 0.49)
        self.gaze = float(np.clip(rng.normal(0.25 * body.turn, 0.22), -0.55, 0.55))
        self._body = body
        self._rotation = rotation(rng.normal(0, 0.13))
        self._chin = np.array([rng.normal(0.3 * self.gaze, 0.05), rng.uniform(-0.3, -0.03)])

    def __call__(self, at: Array) -> Array:
        return self._body.framed((at - [0, 1.4]) @ self._rotation * self.size + self._chin)


def _face(rng: Generator, frame: _Frame, skin: Array, light: Array) -> Layer:
    outline = oval((0, 0), 1, 1.4)
    jaw = np.maximum(outline[:, 1], 0) / 1.4
    outline[:, 0] = outline[:, 0] * (1 - 0.15 * jaw) + 0.5 * frame.gaze * jaw
    alpha = fill(frame(outline))

    def features(*ovals: tuple[float, float, float, float]) -> Array:
        shapes = [oval((x + frame.gaze, y), width, height) for x, y, width, height in ovals]
        return fill(*map(frame, shapes)) * alpha

    hollows = features((-0.4, -0.03, 0.27, 0.14), (0.4, -0.03, 0.27, 0.14), (0, 0.5, 0.18, 0.06))
    shade = relief(alpha, light, 4) * (1.04 + 0.04 * noise(rng, 7, 7))
    face = tinted(skin, shade * (1 - rng.uniform(0.15, 0.4) * blur(hollows, 1)))
    whites = features((-0.4, 0, 0.15, 0.04), (0.4, 0, 0.15, 0.04))
    darks = features(
        *[(x, 0, 0.07, 0.05) for x in (-0.4, 0.4)], *[(x, -0.25, 0.22, 0.01) for x in (-0.43, 0.43)]
    )
    lips = features((0, 0.85, rng.uniform(0.22, 0.35), rng.uniform(0.04, 0.11)))
    face = mix(face, flat(skin * 0.4 + 0.5), whites)
    face = mix(face, flat(skin * rng.uniform(0.1, 0.45)), darks)
    face = mix(face, flat(skin * rng.uniform([0.8, 0.4, 0.5], [0.95, 0.7, 0.75])), lips)
    return Layer(face, alpha, rng.uniform(0.15, 0.55))


def _lock(rng: Generator, side: int, length: float, volume: float) -> Array:
    down = np.linspace(-0.7, length, 9)
    middle = side * (0.88 + volume / 2 + rng.normal(0, 0.15) * np.linspace(0, 2, 9))
    middle += rng.normal(0, 0.05, 9)
    half = np.array([0.3, 0.45, 0.6, 0.8, 1, 1, 0.9, 0.6, 0.1]) * rng.uniform(0.25, 0.6)
    return np.r_[points(middle - half, down), points(middle + half, down)[::-1]]


def draw_head(rng: Generator, body: Body, skin: Array, light: Array) -> Head:
    frame = _Frame(rng, body)
    colour = _between(_HAIR_TONES, rng.beta(0.9, 1.1)) * rng.normal(1, 0.025, 3)
    if rng.random() < 0.08:
        colour *= [1.15, 0.8, 0.65]
    curly = rng.random() < 0.13
    volume = rng.uniform(0.3, 0.9) if curly else rng.uniform(0.08, 0.3)
    length = rng.uniform(1.2, 4.2) if rng.random() < 0.62 and not curly else 0
    strands = noise(rng, 2, 2.5 if curly else rng.uniform(8, 30), rng.normal(0, 0.2))
    gloss = rng.uniform(0.06, 0.2) * strands + rng.uniform(0.08, 0.22) * noise(rng, 7, 22)
    texture = tinted(colour, 1 + gloss)

    def ragged(mask: Array) -> Array:
        soft = blur(mask, 2)
        return np.clip((soft - 0.5) * 2.2 + 0.5 + 1.1 * strands * soft * (1 - soft), 0, 1)

    behind = [oval((-0.3 * frame.gaze, -0.35), 1 + volume, 1.25 + volume)]
    parting, brow = rng.uniform(-0.5, 0.5) + frame.gaze, rng.uniform(-1.15, -0.6)
    crown = oval((0, -0.2), 1.05 + volume / 2, 1.35 + volume / 2)[10:]
    hairline = points([1, 0.75, parting, -0.75, -1], [0.1, 0.7 * brow, brow, 0.7 * brow, 0.1])
    in_front = [np.r_[crown, hairline]]
    if length:
        nape = min(length, 2.6)
        behind.append(points([-1.05, 1.05, 1.1 + volume, -1.1 - volume], [-0.5, -0.5, nape, nape]))
        in_front += [_lock(rng, side, length, volume) for side in (-1, 1) if rng.random() < 0.65]
    wisps = [frame(_lock(rng, side, length + 0.5, volume + 0.3)[:9]) for side in (-1, 1)]
    front = np.maximum(ragged(fill(*map(frame, in_front))), stroke(*wisps) * rng.uniform(0, 0.3))
    return Head(
        behind=Layer(texture * rng.uniform(0.6, 1), ragged(fill(*map(frame, behind)))),
        face=_face(rng, frame, skin, light),
        hair=Layer(texture, front, rng.uniform(0.05, 0.35)),
    )
