"""Drawn stand-ins for photos."""

import io

import numpy as np
from PIL import Image, ImageDraw

SIZE = (256, 192)
_SHIRT = [(70, 40), (82, 52), (110, 52), (122, 40), (150, 50), (178, 104), (152, 116), (140, 96)]
_SHIRT += [(142, 226), (50, 226), (52, 96), (40, 116), (14, 104), (42, 50)]


def shirt_mask(scale=1):
    mask = Image.new("L", (192 * scale, 256 * scale))
    ImageDraw.Draw(mask).polygon([(x * scale, y * scale) for x, y in _SHIRT], 255)
    return mask


def shirt(cloth=(170, 40, 60), backdrop="white", scale=1):
    mask = shirt_mask(scale)
    return Image.composite(*(Image.new("RGB", mask.size, c) for c in (cloth, backdrop)), mask)


def scene(seed=0, size=(192, 256)):
    """Smooth colours with no symmetry, so that any turn or flip shows."""
    colours = np.random.default_rng(seed).integers(40, 216, (5, 4, 3), np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def overlap(a, b):
    a, b = (np.squeeze(np.asarray(mask)) >= 128 for mask in (a, b))
    return (a & b).sum() / (a | b).sum()
