"""Drawn inputs for a bundle's self-check: a figure and a striped shirt."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

from metafit.bundle.signature import Size


def figure_and_shirt(size: Size) -> dict[str, NDArray[np.uint8]]:
    """Draw a person, a shirt and its mask. On noise, a trained flow would be unstable."""
    person = Image.new("RGB", (192, 256), (226, 222, 216))
    draw = ImageDraw.Draw(person)
    skin = (204, 152, 124)
    draw.rectangle((62, 196, 132, 256), (52, 66, 104))
    draw.line([(56, 84), (38, 150), (46, 214)], skin, 16, "curve")
    draw.line([(138, 84), (158, 146), (140, 204)], skin, 16, "curve")
    draw.rectangle((87, 50, 107, 76), skin)
    draw.ellipse((76, 4, 118, 52), (64, 44, 34))
    draw.ellipse((80, 14, 114, 60), skin)
    shoulders = [(84, 66), (97, 76), (110, 66), (144, 78), (156, 114), (136, 120)]
    draw.polygon([*shoulders, (134, 200), (60, 200), (58, 120), (38, 114), (50, 78)], (70, 130, 96))

    mask = Image.new("L", person.size)
    collar = [(74, 28), (96, 44), (118, 28), (156, 42), (184, 96), (152, 110), (146, 96)]
    body = [(148, 230), (44, 230), (46, 96), (40, 110), (8, 96), (36, 42)]
    ImageDraw.Draw(mask).polygon(collar + body, 255)
    stripes = Image.new("RGB", person.size, (186, 58, 62))
    for top in range(0, 256, 32):
        ImageDraw.Draw(stripes).rectangle((0, top, 192, top + 11), (236, 216, 196))
    garment = Image.composite(stripes, Image.new("RGB", person.size, "white"), mask)

    def fitted(picture: Image.Image) -> NDArray[np.uint8]:
        soft = picture.filter(ImageFilter.GaussianBlur(0.8))
        return np.array(soft.resize(size[::-1], Image.Resampling.BILINEAR))

    return {
        "person_pixels": fitted(person),
        "garment_pixels": fitted(garment),
        "mask_pixels": np.uint8(255) * (fitted(mask)[..., np.newaxis] >= 128),
    }


def textured_figure(size: Size) -> NDArray[np.uint8]:
    """Draw the person with a texture: on a flat colour, a near tie flips many labels at once."""
    rows, columns = np.mgrid[0 : 1 : size[0] * 1j, 0 : 1 : size[1] * 1j][..., np.newaxis]
    weave = np.sin(rows * [23, 37, 61] + 3 * np.cos(columns * [29, 17, 11]))
    return np.asarray(0.8 * figure_and_shirt(size)["person_pixels"] + 25 * (1 + weave), np.uint8)
