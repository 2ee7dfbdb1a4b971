"""What surrounds a garment, and what is printed on it. Pictures are float32 RGB in [0, 1]."""

import cv2
import numpy as np
from numpy.random import Generator

from tools.drawing import canvas
from tools.drawing.canvas import (
    COLUMNS,
    HEIGHT,
    ROWS,
    SIZE,
    WIDTH,
    Array,
    blur,
    fill,
    flat,
    mix,
    noise,
    points,
    stroke,
    tinted,
)
from tools.drawing.fabric import cloth_colour, folds
from tools.drawing.head import skin_colour


def rectangle(left: float, top: float, right: float, bottom: float) -> Array:
    return points([left, right, right, left], [top, top, bottom, bottom])


def studio(rng: Generator) -> Array:
    """White, off-white or of any colour, and even or graded."""
    choice = rng.random()
    if choice < 0.36:
        return flat(np.full(3, rng.choice([1, 1, 0.996, 0.992])))
    colour = np.minimum(rng.uniform(0.86, 0.99) + rng.normal(0, rng.choice([0.002, 0.02]), 3), 1)
    if rng.random() < 0.5:
        colour = rng.random(3) if rng.random() < 0.5 else np.full(3, rng.uniform(0, 1) ** 0.6)
    if choice < 0.72:
        return flat(colour)
    x, y = COLUMNS / WIDTH - rng.uniform(0.3, 0.7), ROWS / HEIGHT - rng.uniform(0.2, 0.7)
    slope = rng.normal(0, rng.choice([0.04, 0.2]), 2).tolist()
    shade = slope[0] * x + slope[1] * y - rng.exponential(0.2) * (x * x + y * y)
    shade += rng.uniform(0, 0.02) * noise(rng, 90, rng.choice([30, 90]))
    return flat(colour) + tinted(colour + rng.normal(0, 0.15, 3) * rng.integers(2), shade)


def surface(rng: Generator, patch: Array) -> Array:
    """A floor or a wall made of a patch of a photo's backdrop, perhaps tiled or unevenly lit."""
    zoom = rng.uniform(0.7, 2.2)
    matrix = np.c_[canvas.rotation(rng.choice([0, np.pi / 2, rng.uniform(0, 3)])) * zoom, [0, 0]]
    picture = cv2.warpAffine(patch, matrix, SIZE, borderMode=cv2.BORDER_REFLECT)
    picture = picture * np.float32(1 / 255)
    shade = 1 + rng.uniform(0, 0.12) * noise(rng, 110, 110)
    if rng.random() < 0.2:
        pitch, angle = rng.uniform(25, 110), rng.choice([0, rng.uniform(0, 1.5)])
        lines = [points([-400, 400], at) for at in np.arange(-400, 400, pitch)]
        lines += [line[:, ::-1] for line in lines] * int(rng.integers(2))
        shade *= 1 - rng.uniform(-0.2, 0.7) * stroke(*(x @ canvas.rotation(angle) for x in lines))
    elif rng.random() < 0.2:
        shade *= folds(rng, rng.uniform(0.03, 0.15))
    return canvas.shaded(picture, shade)


def half_plane(rng: Generator) -> Array:
    angle = rng.integers(4) * np.pi / 2 + rng.normal(0, 0.08)
    corners = rectangle(-400, rng.uniform(0, 110), 400, 400) @ canvas.rotation(angle)
    return fill(np.add(corners, [WIDTH / 2, HEIGHT / 2]))


def _hanger_arms(rng: Generator, apex: Array, neck: Array, span: float) -> Array:
    """A wire triangle, a bent bar, or a shop's moulded hanger that swells towards its hook."""
    reach, drop = rng.uniform(0.22, 0.33) * span, rng.uniform(0.08, 0.16) * span
    across = np.linspace(-1, 1, 21)
    slope = np.abs(across) ** rng.choice([1, 1, 0.6, 1.5])
    upper = points(neck[0] + reach * across, apex[1] + (neck[1] + drop - apex[1]) * slope)
    if rng.random() < 0.5:
        wire = np.r_[upper, upper[:1]] if rng.random() < 0.6 else upper
        return stroke(wire, width=int(rng.choice([1, 2, 2, 3, 5, 7])))
    swell = np.exp(-((across / rng.uniform(0.12, 0.4)) ** 4)) * rng.uniform(0, 0.07) * span
    lower = points(upper[:, 0], upper[:, 1] + rng.uniform(0.04, 0.13) * span)
    return fill(np.r_[upper - points(0, swell), lower[::-1]])


def hang(rng: Generator, backdrop: Array, neck: Array, span: float) -> Array:
    """Draw a hanger that will show only above the neck at `neck`, or its hook alone."""
    colour = [[0.05] * 3, [0.9] * 3, [0.72, 0.52, 0.3], rng.random(3)][rng.integers(4)]
    body = tinted(colour, 1 + rng.uniform(0, 0.15) * noise(rng, 25, 6))
    apex = neck - [0, rng.uniform(-0.03, 0.11) * span]
    top = apex - [rng.normal(0, 2), rng.uniform(0.1, 0.4) * span if rng.random() < 0.85 else 200]
    radius = rng.uniform(0.03, 0.08) * span
    curl = canvas.oval(np.add(top, [rng.integers(2) * radius, 0]), radius, radius)
    curl = curl[np.r_[10:20, 0:3]] if rng.random() < 0.5 else curl[np.r_[5:-1:-1, 19:9:-1]]
    hook = np.r_[[apex + np.array([0, 0.3 * span]), apex], curl[:: rng.choice([1, 1, 4])]]
    if rng.random() < 0.3:
        rail = points([-9, WIDTH + 9], top[1] - radius / 2 + rng.normal(0, 3, 2))
        backdrop = mix(backdrop, flat([rng.random()] * 3), stroke(rail, width=rng.integers(2, 8)))
    alone = rng.random() < 0.3
    metal = body if rng.random() < 0.5 else flat([rng.uniform(0, 0.8) ** 2] * 3)
    width = int(rng.choice([1, 1, 2, 2, 3, 5]))
    backdrop = mix(backdrop, metal, stroke(hook[int(not alone) :], width=width))
    return backdrop if alone else mix(backdrop, body, _hanger_arms(rng, apex, neck, span))


def stripes(rng: Generator) -> Array:
    angle = rng.choice([0, 0, np.pi / 2, rng.uniform(0, np.pi)])
    period = float(np.exp(rng.uniform(np.log(5), np.log(60))))
    phase = (ROWS * float(np.cos(angle)) + COLUMNS * float(np.sin(angle))) / period
    wave = np.sin(
        2 * np.pi * (phase + rng.random()) + rng.uniform(0, 6) / period * noise(rng, 70, 70)
    )
    return np.clip((wave + rng.uniform(-0.7, 0.7)) * period / 6 + 0.5, 0, 1)


def lettering(rng: Generator, corner: Array, scale: float) -> Array:
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    word = "".join(map(chr, rng.integers(65, 91, rng.integers(3, 8))))
    font, weight = int(rng.integers(5)), int(rng.integers(1, 2 + 3 * scale))
    cv2.putText(mask, word, corner.astype(int).tolist(), font, scale, 255, weight, cv2.LINE_AA)
    return mask * np.float32(1 / 255)


def rail_of_panels(rng: Generator, backdrop: Array) -> Array:
    """Clothes on a rail, seen from their sides."""
    x, top, slope = rng.uniform(-20, 20), rng.uniform(15, 70), rng.normal(0, 0.2)
    rail = stroke(points([0, WIDTH], [top, top + slope * WIDTH]), width=int(rng.integers(2, 12)))
    picture, wood = mix(backdrop, flat(rng.random(3)), rail), flat(rng.random(3))
    width, drop = rng.uniform(14, 55), rng.uniform(15, 60)
    while x < WIDTH - 15:
        y, middle = top + slope * x + drop, x + width / 2
        hanger = fill(points([x, middle, x + width], [y, y - width / 3, y]))
        picture = mix(picture, wood, np.maximum(hanger, stroke(points(middle, [y - drop, y]))))
        cloth = tinted(cloth_colour(rng), folds(rng, 0.1 * (rng.random() < 0.5)))
        picture = mix(picture, cloth, fill(rectangle(x, y, x + width, y + rng.uniform(110, 240))))
        x += width * rng.uniform(0.7, 1.15)
    return picture


def plain_shapes(rng: Generator, backdrop: Array, art: Array) -> Array:
    """Boxes, discs, badges, letters and blurs, flat or filled with `art`: no clothes at all."""
    if rng.random() < 0.15:
        grain = rng.uniform(1, 70)
        colours = cv2.merge([noise(rng, grain, grain) for _ in range(3)])
        return colours * rng.uniform(0.05, 0.3) + 0.5
    for _ in range(rng.choice([1, 1, 1, 2, 6])):
        centre, half = rng.normal([WIDTH / 2, HEIGHT / 2], 25), rng.uniform(1, [80, 110])
        corners = int(rng.integers(3, 13))
        angles = np.arange(corners) * 2 * np.pi / corners + rng.uniform(0, 7)
        star = points(np.cos(angles), np.sin(angles)) * rng.uniform(rng.random(), 1, (corners, 1))
        box, disc = rectangle(*centre - half, *centre + half), canvas.oval(centre, *half)
        shape = fill([box, disc, centre + star * half.mean()][rng.integers(3)])
        if rng.random() < 0.2:
            shape = lettering(rng, np.abs(centre - [60, 0]), rng.uniform(0.5, 5))
        backdrop = mix(backdrop, flat(rng.random(3)) if rng.random() < 0.7 else art, shape)
    return backdrop


def stick_figure(rng: Generator, backdrop: Array) -> Array:
    """A whole person, made of blocks."""
    unit, skin = rng.uniform(24, 33), flat(skin_colour(rng))
    origin = np.array([rng.normal(WIDTH / 2, 14), 1.3 * unit + rng.uniform(0, 15)])
    half, hem = rng.uniform(0.65, 1.1), rng.uniform(2.3, 3)
    parts = [
        (skin, canvas.oval((0, -0.6), rng.uniform(0.4, 0.55), 0.65)),
        (skin, rectangle(half, 0.1, half + rng.uniform(0.25, 0.4), hem + 0.2)),
        (flat(cloth_colour(rng)), rectangle(rng.uniform(0, 0.15), hem, half * 0.9, 6.3)),
        (flat(cloth_colour(rng)), rectangle(0, 0, half, hem)),
    ]
    for colour, part in parts:
        both = fill(*(part * [side, 1] * unit + origin for side in (-1, 1)))
        backdrop = mix(backdrop, colour, both)
    return backdrop


def faded(rng: Generator, cloth: Array, alpha: Array, backdrop: Array) -> Array:
    """The same garment in nearly its backdrop's colour, with faint folds."""
    grey = cv2.cvtColor(cloth, cv2.COLOR_RGB2GRAY)
    mean, deviation = (float(x[0, 0]) for x in cv2.meanStdDev(grey, mask=(alpha > 0.5).view("u1")))
    creases = np.clip((grey - mean) / (deviation + 0.004), -4, 2)
    step = np.exp(rng.uniform(np.log(2), np.log(25))) / 255
    if backdrop.max() < 0.985 and rng.random() < 0.5:
        step = -step
    shade = 1 - float(step) + creases * float(np.exp(rng.uniform(np.log(0.002), np.log(0.035))))
    if rng.random() < 0.7:
        light = np.array([rng.normal(0, 0.03), rng.uniform(0, 0.12)])
        shade *= canvas.relief(alpha, light, int(rng.integers(1, 7)))
    if step > 0 and rng.random() < 0.5:
        glare = np.clip(noise(rng, 55, 55) + rng.uniform(-0.5, 1), 0, 1)
        glare *= np.clip(blur(alpha, 3) * rng.uniform(0.5, 2) - rng.uniform(0, 0.4), 0, 1)
        shade += (1 - shade) * glare
    if rng.random() < 0.3:  # lit from above or aside, so that a shoulder vanishes
        height = ROWS + (COLUMNS - WIDTH / 2) * rng.normal(0, 0.7) - rng.uniform(0, 70)
        shade = 1 + (shade - 1) * np.clip(height / rng.uniform(20, 120), rng.uniform(-0.4, 0.3), 1)
    return tinted(backdrop + rng.normal(0, 0.003, 3) * rng.integers(2), shade)
