"""Photos whose colour space is named by numbers, without an ICC profile."""

import io
import struct

import numpy as np
import pillow_heif
import pytest
from drawn_photos import encoded
from PIL import Image, ImageCms
from PIL.PngImagePlugin import PngInfo

from metafit.errors import InputError
from metafit.images import garment_pixels, person_pixels
from metafit.images.spaces import _primary_nclx

STORED, P3_AS_SRGB = (204, 60, 69), (222, 40, 63)
SQUARE = Image.new("RGB", (64, 64), STORED)
STANDARD = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def seen(source):
    return person_pixels(source, (64, 64))[32, 32].tolist()


def png(image=SQUARE, **chunks):
    info = PngInfo()
    for name, data in chunks.items():
        info.add(name.encode(), data)
    return encoded(image, pnginfo=info)


def marked(kind, primaries, curve, image=SQUARE):
    if kind == "PNG":
        return png(image, cICP=bytes([primaries, curve, 0, 1]))
    if kind == "AVIF":
        file = encoded(image, "AVIF", quality=100, speed=10)
        at = file.index(b"colrnclx") + 8
        return file[:at] + struct.pack(">2H", primaries, curve) + file[at + 4 :]
    codes = {"color_primaries": primaries, "transfer_characteristics": curve}
    pillow_heif.from_pillow(image).save(file := io.BytesIO(), quality=-1, chroma=444, **codes)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["PNG", "AVIF", "HEIF"])
def test_code_points_are_applied_and_hdr_is_refused(kind):
    assert seen(marked(kind, 12, 13)) == pytest.approx(P3_AS_SRGB, abs=2)
    for ordinary in ((1, 13), (1, 1), (2, 2)):
        assert seen(marked(kind, *ordinary)) == pytest.approx(STORED, abs=1)
    for curve, name in ((16, "PQ"), (18, "HLG")):
        with pytest.raises(InputError, match=rf"an HDR photo \({name}\)"):
            seen(marked(kind, 9, curve))


@pytest.mark.parametrize("kind", ["PNG", "AVIF"])
def test_a_file_opened_with_pillow_reads_the_same_each_time(kind):
    image = Image.open(io.BytesIO(file := marked(kind, 12, 13)))
    assert seen(image) == seen(image) == seen(file)


def test_bt2020_follows_the_published_matrix():
    pixels = np.random.default_rng(0).integers(0, 256, (150, 40, 3), np.uint8)
    bt2407 = [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
    light = (pixels / 255 @ np.transpose(bt2407)).clip(0, 1)
    expected = 255 * np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    made = person_pixels(marked("PNG", 9, 8, Image.fromarray(pixels)), (150, 40))
    assert np.abs(made - expected).max() < 1


def test_every_grey_of_a_p3_photo_stays_and_so_does_its_transparency():
    ramp = Image.linear_gradient("L").convert("RGBA")
    ramp.paste((9, 9, 9, 0), (0, 0, 9, 256))
    made, plain = (person_pixels(x, (256, 256)) for x in (marked("PNG", 12, 13, ramp), ramp))
    assert np.array_equal(made, plain)


def test_a_masks_levels_are_not_light():
    mask = Image.new("L", (64, 64), 100)
    mask.paste(255, (16, 16, 48, 48))
    made = [garment_pixels(SQUARE, marked("PNG", 1, n, mask), (64, 64))[1] for n in (13, 8, 16)]
    assert {np.count_nonzero(each) for each in made} == {32 * 32}


def test_a_pngs_older_chunks():
    def points(*xy):
        return struct.pack(">8I", 31270, 32900, *xy, 15000, 6000)

    p3, standard, usual = (
        points(68000, 32000, 26500, 69000),
        points(64000, 33000, 30000, 60000),
        45455,
    )
    assert seen(png(cHRM=p3)) == list(P3_AS_SRGB)
    assert seen(png(gAMA=(100_000).to_bytes(4))) == [231, 133, 142]
    for chunks in (
        {"cHRM": standard, "gAMA": usual.to_bytes(4)},
        {"tEXt": b"gamma\0bright"},
        {"cHRM": p3, "sRGB": b"\0"},
        {"cHRM": bytes(32), "gAMA": bytes(4)},
        {"cHRM": points(68000, 32000, 68000, 32000)},
    ):
        assert seen(png(**chunks)) == list(STORED)


@pytest.mark.parametrize("endian", "<>")
def test_a_cameras_adobe_rgb(endian):
    def photo(space):
        exif = Image.Exif()
        exif.endian = endian
        exif[0x8769] = {0xA001: space, 0xA005: {1: "R03"}}
        return encoded(SQUARE, "JPEG", quality=100, exif=exif.tobytes())

    assert seen(photo(0xFFFF)) == pytest.approx([236, 57, 67], abs=2)
    assert seen(photo(1)) == pytest.approx(STORED, abs=1)


def test_a_profile_that_says_hdr_is_refused():
    with pytest.raises(InputError, match="HDR"):
        seen(encoded(SQUARE, "JPEG", icc_profile=STANDARD + b"cicp\0\0\0\0\x09\x10\0\1"))


@pytest.mark.parametrize("wide", [False, True])
def test_only_the_main_pictures_code_points_count(wide):
    def box(kind, *parts):
        return (8 + len(body := b"".join(parts))).to_bytes(4) + kind + body

    def link(item, number):
        flagged = (0x8000 | number).to_bytes(2) if wide else bytes([0x80 | number])
        return item.to_bytes(4 if wide else 2) + b"\1" + flagged

    spaces = [box(b"colr", b"nclx", struct.pack(">2H", *codes)) for codes in ((9, 16), (12, 13))]
    links = box(b"ipma", bytes([wide, 0, 0, wide, 0, 0, 0, 2]), link(1, 1), link(2, 2))
    parts = box(b"pitm", bytes(5), b"\2"), box(b"iprp", box(b"ipco", *spaces), links)
    file = box(b"ftyp", b"avif") + box(b"meta", bytes(4), *parts)
    assert _primary_nclx(file) == bytes([12, 13])
    assert {_primary_nclx(file[:end]) for end in range(len(file))} == {b""}
