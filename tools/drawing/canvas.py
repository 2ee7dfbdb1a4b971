"""Drawing primitives. Pictures are float32 RGB in [0, 1]; points are (x, y) in pixels."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]

HEIGHT, WIDTH = 256, 192
SIZE = (WIDTH, HEIGHT)
ROWS, COLUMNS = np.mgrid[:HEIGHT, :WIDTH].astype(np.float32)
_SUBPIXEL_BITS = 4


@dataclass(frozen=True)
class Layer:
    colour: Array
    alpha: Array
    shadow: float = 0.0


def points(x: ArrayLike, y: ArrayLike) -> Array:
    return np.stack(np.broadcast_arrays(x, y), -1).astype(np.float64)


def rotation(angle: float) -> Array:
    return np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])


def oval(centre: ArrayLike, half_width: float, half_height: float) -> Array:
    angles = np.linspace(0, 2 * np.pi, 20, endpoint=False)
    return points(half_width * np.cos(angles), half_height * np.sin(angles)) + np.asarray(centre)


def _fixed_point(outline: Array) -> Array:
    return np.rint(outline * 2**_SUBPIXEL_BITS).astype(np.int32)


def fill(*outlines: Array) -> Array:
    """The antialiased coverage of the union of some polygons."""
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    for outline in outlines:
        cv2.fillPoly(mask, [_fixed_point(outline)], 255, cv2.LINE_AA, _SUBPIXEL_BITS)
    return mask * np.float32(1 / 255)


def fill_ribbon(outline: Array) -> Array:
    """Like `fill` for an outline down one side and up the other, which may fold over itself."""
    half = len(outline) // 2
    return fill(*(outline[[i, i + 1, -i - 2, -i - 1]] for i in range(half - 1)))


def stroke(*lines: Array, width: int = 1) -> Array:
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    fixed = [_fixed_point(line) for line in lines]
    cv2.polylines(mask, fixed, False, 255, width, cv2.LINE_AA, _SUBPIXEL_BITS)
    return mask * np.float32(1 / 255)


def blur(picture: Array, radius: int) -> Array:
    return cv2.blur(picture, (2 * radius + 1, 2 * radius + 1))


def noise(rng: Generator, across: float, down: float, angle: float = 0.0) -> Array:
    """Smooth noise of about unit variance, with blobs of the given size in pixels."""
    cells = rng.standard_normal((int(HEIGHT / down) + 3, int(WIDTH / across) + 3), np.float32)
    if not angle:
        return cv2.resize(cells, SIZE, interpolation=cv2.INTER_CUBIC)
    matrix = np.c_[rotation(angle) / [[across], [down]], [1, 1]]
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(cells, matrix, SIZE, flags=flags, borderMode=cv2.BORDER_REFLECT)


def tinted(colour: ArrayLike, shade: Array) -> Array:
    return cv2.merge([shade * float(channel) for channel in np.asarray(colour)])


def flat(colour: ArrayLike) -> Array:
    return tinted(colour, np.ones((HEIGHT, WIDTH), np.float32))


def shaded(picture: Array, shade: Array) -> Array:
    """Darken where `shade` is under 1. Above 1 add a sheen too, so that black shows folds."""
    sheen = 0.12 * np.maximum(shade - 1, 0)
    return picture * cv2.merge([shade] * 3) + cv2.merge([sheen] * 3)


def mix(under: Array, over: Array, alpha: Array) -> Array:
    return cv2.blendLinear(under, over, 1 - alpha, alpha)


def relief(alpha: Array, light: Array, radius: int) -> Array:
    """Shading that makes a silhouette look rounded. `light` is (sideways, rim) strength."""
    height = blur(blur(alpha, radius), radius)
    slope = cv2.Sobel(height, cv2.CV_32F, 1, 0, scale=float(light[0]) * radius / 3)
    return 1 + slope + float(light[1]) * (height - 0.95)


def flatten(picture: Array, layers: list[Layer]) -> Array:
    picture = picture.copy()
    for layer in layers:
        x, y, width, height = cv2.boundingRect((layer.alpha > 0).view(np.uint8))
        box = np.s_[max(y - 6, 0) : y + height + 6, max(x - 6, 0) : x + width + 6]
        alpha, under = layer.alpha[box], picture[box]
        if layer.shadow:
            under = under * cv2.merge([1 - layer.shadow * blur(blur(alpha, 2), 2)] * 3)
        picture[box] = mix(under, layer.colour[box], alpha)
    return picture


def spline_map(source: Array, target: Array) -> Array:
    """For every pixel, its image under the thin-plate spline that takes `source` to `target`."""

    def basis(at: Array) -> Array:
        x, y = (at[:, None, axis] - source[:, axis] for axis in (0, 1))
        squared = (x * x + y * y) / WIDTH**2
        return np.c_[squared * np.log(squared + 1e-12), np.ones(len(at)), at / WIDTH]

    count = len(source)
    system = np.zeros((count + 3, count + 3))
    system[:count] = basis(source)
    system[count:, :count] = system[:count, count:].T
    system[:count, :count] += 2e-4 * np.eye(count)
    weights = np.linalg.solve(system, np.r_[target, np.zeros((3, 2))])
    centres = points(COLUMNS[::8, ::8], ROWS[::8, ::8]).reshape(-1, 2) + 3.5
    coarse = (basis(centres) @ weights).reshape(HEIGHT // 8, WIDTH // 8, 2)
    return cv2.resize(coarse.astype(np.float32), SIZE)


def look_up(picture: Array, where: Array) -> Array:
    x, y = cv2.split(where)
    return cv2.remap(picture, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def to_bytes(picture: Array) -> Array:
    return cv2.convertScaleAbs(np.maximum(picture, 0), alpha=255)
