"""Garments without a backdrop: cut out of photos, or drawn."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import Generator

from metafit.images.garment_reader import Kind
from tools.drawing import canvas
from tools.drawing.canvas import HEIGHT, SIZE, WIDTH, Array, fill, points, stroke, to_bytes
from tools.drawing.cut import Cut, random_cut, random_sleeve
from tools.drawing.fabric import cloth_colour, draw_fabric, folds
from tools.drawing.garment import Garment


@dataclass(frozen=True)
class Cutout:
    pixels: Array  # uint8 RGBA, cropped to the cloth, whose colours run on past its edge
    kind: Kind


def cut_out(pixels: Array, alpha: Array, kind: Kind, fringe: int = 0) -> Cutout:
    """Replace the outer `fringe` pixels too, as the old backdrop would give the outline away."""
    x, y, width, height = cv2.boundingRect(alpha)
    pixels, alpha = (each[y : y + height, x : x + width] for each in (pixels, alpha))
    inner = cv2.erode(alpha, np.ones((2 * fringe + 1,) * 2, np.uint8), borderValue=(0,)) > 240
    _, nearest = cv2.distanceTransformWithLabels(
        (~inner).view(np.uint8), cv2.DIST_L1, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    return Cutout(np.dstack([pixels[inner].take(nearest - 1, axis=0), alpha]), kind)


def cloth_of(cutout: Cutout) -> Array:
    """A frame full of a garment's cloth, with its real folds and print."""
    height, width = cutout.pixels.shape[:2]
    middle = cutout.pixels[height // 12 : -height // 12, width // 6 : -width // 6, :3]
    return cv2.resize(middle, SIZE) * np.float32(1 / 255)


def _random_cut(rng: Generator, kind: Kind) -> Cut:
    sleeve = [0, rng.uniform(2.5, 3.2), random_sleeve(rng)][rng.choice(3, p=[0.33, 0.27, 0.4])]
    cut = random_cut(rng, sleeve)
    if not sleeve and rng.random() < 0.13:  # a halter neck
        neck, collar, hem = rng.uniform([0.2, 0, 0], [0.36, 0.25, 0.6])
        cut = replace(cut, neck_width=neck, shoulder=neck + 0.05, neck_depth=0.1, drop=-1)
        cut = replace(cut, collar=collar, hem_curve=hem)
    elif sleeve and rng.random() < 0.05:  # off the shoulders
        cut = replace(cut, neck_width=0.9, shoulder=0.98, neck_depth=0.03, drop=0.55, collar=0)
    if kind == Kind.DRESS:
        return replace(cut, length=rng.uniform(5, 7.5))
    if rng.random() < 0.2:
        return replace(cut, length=rng.uniform(1.8, 2.6))
    return replace(cut, length=cut.length * rng.uniform(0.82, 1.05 if cut.sleeve else 0.95))


def drawn_top(rng: Generator, kind: Kind, cloth: Array | None) -> Cutout:
    """A top or a dress as on a shop's dummy; some have straps, some a hood."""
    cut = _random_cut(rng, kind)
    garment = Garment(rng, cut)
    if rng.random() < 0.08:  # seen from the side, as maternity tops are
        while not garment.layout.belly:
            garment = Garment(rng, cut)
    if cloth is not None:
        garment.cloth = cloth
    picture, coverage = garment.product_shot(rng)
    picture = canvas.mix(garment.cloth, picture, (coverage > 0.99).astype(np.float32))
    on_torso = garment.layout.torso
    if not cut.sleeve and cut.neck_width > 0.36 and rng.random() < 0.65:
        peak, dip = rng.uniform(0.5, 1.0), rng.uniform(0, 0.45)
        inset, lean = rng.uniform(0.4, 0.9), rng.uniform(-0.28, 0.1)
        edge = points([0, inset, 1, 1.3, 1.3], [peak + dip, peak, peak + 0.35, peak + 0.35, -1])
        coverage *= 1 - fill(on_torso(np.r_[edge, edge[::-1] * [-1, 1]]))
        along = np.linspace(1, 0, 6)[:, None]
        strap = [inset + lean, 0.02] + along * [-lean, peak + 0.08]
        strap[:, :1] += rng.normal(0, 0.12) * along * (1 - along)
        back = strap + along * [-rng.uniform(0.05, 0.3), dip + 0.05]
        straps = [strap, back][: rng.integers(1, 3)]
        lines = [on_torso(each * [side, 1]) for each in straps for side in (-1, 1)]
        drawn = stroke(*lines, width=int(rng.choice([1, 1, 1, 2, 2, 3, 4, 7])))
        if drawn.sum() < 400 and rng.random() < 0.6:  # thinner than a pixel
            drawn *= rng.uniform(0.3, 0.9)
        drawn *= rng.random() < 0.93
        colour = canvas.flat(cloth_colour(rng)) if rng.random() < 0.3 else garment.cloth
        picture = canvas.mix(colour, picture, coverage)
        coverage = np.maximum(coverage, drawn)
    elif cut.sleeve and rng.random() < 0.15:
        room = np.array([[0.8, 0, 19], [0, 0.8, 50]])
        picture = cv2.warpAffine(picture, room, SIZE, borderMode=cv2.BORDER_REFLECT)
        hood = canvas.oval((0, -0.25), rng.uniform(0.45, 0.65), rng.uniform(0.5, 0.85))
        hood = on_torso(hood) * 0.8 + room[:, 2]
        opening = fill((hood - hood.mean(0)) * 0.65 + hood.mean(0))
        picture = canvas.mix(picture, garment.cloth[::-1].copy(), fill(hood))
        picture = canvas.shaded(picture, 1 - rng.uniform(0.05, 0.5) * canvas.blur(opening, 1))
        coverage = np.maximum(cv2.warpAffine(coverage, room, SIZE), fill(hood))
    return cut_out(to_bytes(picture), to_bytes(coverage), kind)


def _plain_top(rng: Generator) -> Array:
    neck, shoulder, body = rng.uniform([12, 38, 40], [28, 58, 54])
    angle, reach, width = rng.uniform([0.3, 20, 22], [1.1, 62, 36])
    cuff = np.array([shoulder, 30]) + reach * np.array([np.cos(angle), np.sin(angle)])
    inner = cuff + width * np.array([-np.sin(angle), np.cos(angle)])
    inner[0] = max(inner[0], body)
    top = rng.uniform(16, 30)
    dip = top + rng.choice([0, rng.uniform(5, 28)])
    armpit = (body, inner[1] - rng.uniform(0, 0.8) * (inner[0] - body) * np.tan(angle) * 0.8)
    hem = (body + rng.uniform(-3, 8), rng.uniform(160, 235))
    collar = [(neck * rng.uniform(0, 0.8), dip), (neck, top), (shoulder, 30)]
    return np.array([*collar, cuff, inner, armpit, hem])


def _plain_bottom(rng: Generator) -> Array:
    waist, flare = rng.uniform(28, 50), rng.uniform(-5, 30)
    if rng.random() < 0.25:
        return np.array([(waist, 10), (waist + flare + 15, rng.uniform(100, 200))])
    length = rng.choice([rng.uniform(100, 140), 245, 245])
    legs = [(waist + flare, length), (rng.uniform(4, 14) + max(flare, 0) / 2, length)]
    return np.array([(waist, 10), *legs, (0, rng.uniform(60, 95))])


def clip_art(rng: Generator, kind: Kind) -> Cutout:
    """A top or a bottom with straight sides, mostly in one flat colour."""
    right = _plain_top(rng) if kind == Kind.TOP else _plain_bottom(rng)
    outline = np.r_[right, right[::-1] * [-1, 1]]
    outline *= min(1, (WIDTH / 2 - 2) / outline[:, 0].max())
    picture = canvas.flat(cloth_colour(rng) if rng.random() < 0.6 else rng.random(3))
    if rng.random() < 0.3:
        picture = draw_fabric(rng, np.array([WIDTH / 2, HEIGHT / 3]))
        picture = canvas.shaded(picture, folds(rng, rng.uniform(0, 0.06)))
    coverage = fill(np.add(outline, [WIDTH / 2, 0]))
    if kind == Kind.TOP and rng.random() < 0.3:
        collar = stroke(np.add(outline[[-2, -1, 0, 1]], [WIDTH / 2, 0]), width=rng.integers(4, 16))
        picture = canvas.mix(picture, canvas.flat(rng.random(3)), collar)
    return cut_out(to_bytes(picture), to_bytes(coverage), kind)


def stretched(cutout: Cutout, widths: Array) -> Cutout:
    """Scale each row about the middle, by `widths` spread evenly from the top to the hem."""
    height, width = cutout.pixels.shape[:2]
    scales = np.interp(np.linspace(0, 1, height), np.linspace(0, 1, len(widths)), widths)
    scales = cv2.blur(scales[:, None], (1, height // 8 + 1)).astype(np.float32)
    x = (np.arange(width, dtype=np.float32) - width / 2) / scales + width / 2
    y = np.repeat(np.arange(height, dtype=np.float32)[:, None], width, 1)
    pixels = cv2.remap(cutout.pixels, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    pixels[..., 3] *= (x > -0.5) & (x < width - 0.5)
    return Cutout(pixels, cutout.kind)
