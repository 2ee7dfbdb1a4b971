"""Plain ICC profiles take a quick way to sRGB, which must give what LittleCMS gives."""

import random
import struct

import numpy as np
import pytest
from drawn_photos import encoded, scene
from PIL import Image, ImageCms, ImageOps
from PIL.PngImagePlugin import PngInfo

from metafit.images.inputs import read_photo
from metafit.images.profiles import profile_space, through_profile
from metafit.images.spaces import SRGB

STANDARD = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
P3 = (0.51512, 0.2412, -0.00105), (0.29198, 0.69225, 0.04189), (0.1571, 0.06657, 0.78407)
ADOBE = (0.60974, 0.31111, 0.01947), (0.20528, 0.62567, 0.06087), (0.14919, 0.06322, 0.74457)
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 200, 3), np.uint8))


def profile(colorants, gamma=None):
    made = bytearray(STANDARD)

    def body(tag):
        return struct.unpack_from(">I", made, made.index(tag) + 4)[0] + 8

    for tag, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), colorants, strict=True):
        struct.pack_into(">3i", made, body(tag), *(round(x * 65536) for x in xyz))
    if gamma:
        struct.pack_into(">2i", made, body(b"rTRC"), 0, round(gamma * 65536))
    return bytes(made)


def difference(icc):
    read = read_photo(encoded(NOISE, icc_profile=icc), 300).pixels
    return np.abs(np.int16(read) - through_profile(NOISE, icc)).max()


@pytest.mark.parametrize(
    ("icc", "is_plain"),
    [(profile(P3), True), (profile(ADOBE, 563 / 256), True), (profile(P3, 2.4), False)],
    ids=["Display P3", "Adobe RGB", "an unusual curve"],
)
def test_every_profile_gives_littlecms_colours(icc, is_plain):
    assert bool(profile_space(icc)) == is_plain
    assert difference(icc) <= 2 * is_plain
    assert np.abs(np.int16(NOISE) - through_profile(NOISE, icc)).max() > 20


def test_an_srgb_profile_needs_no_conversion():
    assert profile_space(STANDARD) == SRGB


def test_a_damaged_profile_never_fails_a_photo():
    draw, small = random.Random(0), NOISE.resize((4, 4))
    for _ in range(30):
        icc = bytearray(profile(P3))
        at = draw.randrange(len(icc) - 24)
        icc[at : at + 24] = draw.choice([bytes(24), draw.randbytes(24)])
        assert read_photo(encoded(small, icc_profile=bytes(icc)), 4).pixels.shape == (4, 4, 3)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_shrinking_first_gives_the_same_upright_photo(orientation):
    stored, icc = scene().resize((210, 150)), profile(P3)
    stored.getexif()[0x0112] = orientation
    read = read_photo(encoded(stored, icc_profile=icc, exif=stored.getexif()), 120, 140)
    upright = through_profile(ImageOps.exif_transpose(stored), icc)
    upright.thumbnail((140, 140), Image.Resampling.BILINEAR)
    assert read.image.size == upright.size
    assert np.abs(np.int16(read.pixels) - upright).mean() < 2


def test_a_pngs_text_is_no_profile():
    text = PngInfo()
    text.add_text("icc_profile", "sRGB")
    assert np.array_equal(read_photo(encoded(NOISE, "PNG", pnginfo=text), 300).pixels, NOISE)
