import io
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
from drawn_photos import SIZE, encoded, overlap, scene, shirt, shirt_mask
from PIL import Image, ImageCms

from metafit.errors import InputError
from metafit.images import PHOTO_SUFFIXES, garment_mask, garment_pixels, person_pixels

CLEAN = scene()
GREY = CLEAN.convert("L")
T = Image.Transpose
STORED_AS = {
    2: T.FLIP_LEFT_RIGHT,
    3: T.ROTATE_180,
    4: T.FLIP_TOP_BOTTOM,
    5: T.TRANSPOSE,
    6: T.ROTATE_90,
    7: T.TRANSVERSE,
    8: T.ROTATE_270,
}


def distance(source, clean=CLEAN):
    return np.abs(person_pixels(source, SIZE) - np.asarray(clean.convert("RGB"), float)).mean()


def saved(image, kind, **options):
    if kind != "HEIF":
        return encoded(image, kind, **options)
    file = io.BytesIO()
    pillow_heif.from_pillow(image).save(file, enc_params={"preset": "ultrafast"}, **options)
    return file.getvalue()


def tagged(image, kind, orientation, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(image, kind, exif=exif.tobytes(), **options)


def turned(image, kind, orientation, **options):
    return tagged(image.transpose(STORED_AS[orientation]), kind, orientation, **options)


def test_a_clean_photo_passes_unchanged_from_every_source(tmp_path):
    path = tmp_path / "named wrongly.jpg"
    path.write_bytes(encoded(CLEAN))
    for source in (path, str(path), path.read_bytes(), CLEAN, np.asarray(CLEAN)):
        assert distance(source) == 0


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP"])
def test_formats(kind):
    assert distance(saved(CLEAN, kind)) < 2


@pytest.mark.parametrize("orientation", STORED_AS)
def test_every_orientation_is_undone_exactly(orientation):
    file = turned(CLEAN, "PNG", orientation)
    assert distance(file) == distance(Image.open(io.BytesIO(file))) == 0


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "AVIF", "HEIF", "TIFF"])
def test_each_format_is_turned_once(kind):
    assert distance(turned(CLEAN, kind, 6)) < 2


def test_a_large_turned_jpeg_and_its_mask_are_upright():
    assert distance(turned(scene(size=(2301, 3067)), "JPEG", 8)) < 2
    assert garment_mask(turned(shirt(scale=12), "JPEG", 6)).size == (2304, 3072)


@pytest.mark.parametrize("orientation", STORED_AS)
@pytest.mark.parametrize("size", [(192, 256), (200, 200)])
def test_a_mask_fits_a_turned_photo_whichever_way_its_tool_saw_it(orientation, size):
    mask = shirt_mask().rotate(12).resize(size, Image.Resampling.NEAREST)
    photo = Image.composite(Image.new("RGB", size, "navy"), scene(size=size), mask)
    file, expected = turned(photo, "PNG", orientation), garment_pixels(photo, mask, SIZE)[1]
    stale = tagged(mask, "PNG", orientation)
    for form in (
        mask,
        turned(mask, "PNG", orientation),
        stale,
        mask.transpose(STORED_AS[orientation]),
    ):
        assert (garment_pixels(file, form, SIZE)[1] == expected).all()


@pytest.mark.parametrize("orientation", STORED_AS)
@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "AVIF", "HEIF", "TIFF"])
def test_a_mask_fits_a_turned_photo_in_every_format(kind, orientation):
    size = (96, 128) if orientation % 2 else (100, 100)
    mask = shirt_mask().rotate(12).resize(size, Image.Resampling.NEAREST)
    photo = Image.composite(Image.new("RGB", size, "navy"), scene(size=size), mask)
    options = {"speed": 10} if kind == "AVIF" else {}
    file, expected = (
        turned(photo, kind, orientation, **options),
        garment_pixels(photo, mask, SIZE)[1],
    )
    stored = mask.transpose(STORED_AS[orientation])
    forms = [mask, stored, *(tagged(form, kind, orientation, **options) for form in (stored, mask))]
    for form in forms:
        assert overlap(garment_pixels(file, form, SIZE)[1], expected) > 0.99
    if kind == "HEIF":  # what counts is the container's turn, which EXIF need not repeat
        assert file.count(b"\x01\x12\0\3") == 1
        untagged = file.replace(b"\x01\x12\0\3", b"\x01\x13\0\3")
        for source in (untagged, pillow_heif.HeifImageFile(io.BytesIO(file))):
            assert overlap(garment_pixels(source, stored, SIZE)[1], expected) > 0.99


def test_a_stereo_photo_is_its_first_jpeg():
    first = scene(size=(1200, 1600))
    stereo = turned(first, "MPO", 6, save_all=True, append_images=[scene(1)])
    assert (person_pixels(stereo, SIZE) == person_pixels(turned(first, "JPEG", 6), SIZE)).all()
    assert ".mpo" in PHOTO_SUFFIXES


def test_broken_metadata_is_ignored():
    assert distance(encoded(CLEAN, exif=b"Exif\0\0nonsense", icc_profile=b"nonsense")) == 0


@pytest.mark.parametrize(
    ("file", "clean", "tolerance"),
    [
        (encoded(CLEAN.convert("CMYK"), "JPEG", quality=95), CLEAN, 1),
        (encoded(CLEAN, "JPEG", progressive=True), CLEAN, 2),
        (encoded(CLEAN, "MPO", save_all=True, append_images=[scene(1)]), CLEAN, 2),
        (encoded(CLEAN.convert("LAB"), "TIFF"), CLEAN, 1),
        (encoded(CLEAN.convert("RGBA")), CLEAN, 0),
        (encoded(CLEAN.quantize()), CLEAN.quantize(), 0),
        (encoded(CLEAN.quantize(), "GIF"), CLEAN.quantize(), 0),
        (encoded(GREY), GREY, 0),
        (encoded(GREY.convert("LA")), GREY, 0),
        (encoded(GREY.convert("1")), GREY.convert("1"), 0),
        (encoded(Image.fromarray(np.asarray(GREY, np.uint16) * 257)), GREY, 0),
        (encoded(GREY.convert("I"), "TIFF"), GREY, 0),
        (GREY.convert("LA").convert("La"), GREY, 0),
        *(
            (encoded(CLEAN, kind, save_all=True, append_images=[scene(1)]), CLEAN, 2)
            for kind in ("PNG", "WEBP", "AVIF", "TIFF")
        ),
    ],
    ids=lambda value: "" if isinstance(value, bytes | Image.Image) else None,
)
def test_pixel_formats(file, clean, tolerance):
    assert distance(file, clean) <= tolerance


def test_transparency_shows_white_whatever_it_hides():
    cutout = shirt(backdrop="green")
    keyed = encoded(cutout, transparency=(0, 128, 0))
    cutout.putalpha(shirt_mask())
    assert distance(encoded(cutout), shirt()) == distance(keyed, shirt()) == 0


def test_a_clear_level_in_16_bits():
    levels = np.where(np.asarray(shirt_mask()), 90 * 257, 1000).astype(np.uint16)
    file = encoded(Image.fromarray(levels), transparency=1000)
    assert distance(file, shirt((90, 90, 90))) == 0
    assert garment_mask(file).tobytes() == shirt_mask().tobytes()


def test_a_photo_that_nobody_could_see_is_refused():
    with pytest.raises(InputError, match="wholly transparent"):
        person_pixels(Image.new("RGBA", (9, 9), (50, 60, 70, 1)), SIZE)


def press_profile():
    """For a CMYK press on which any ink alone prints black."""
    corners = b"\xff\x80\x80" + b"\x00\x80\x80" * 15  # in Lab
    identity, ramp = struct.pack(">9i", *np.eye(3, dtype=int).ravel() << 16), bytes(range(256))
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + ramp * 4 + corners + ramp * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_a_cmyk_profile_is_applied(kind):
    cyan = shirt("cyan").convert("CMYK")
    assert distance(encoded(cyan, kind, icc_profile=press_profile()), shirt("black")) < 2


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "AVIF", "HEIF"])
def test_an_embedded_profile_is_applied(kind):
    standard = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = standard.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    stored = Image.merge("RGB", CLEAN.split()[::-1])
    assert distance(stored) > 20
    assert distance(saved(stored, kind, icc_profile=swapped)) < 2
    assert distance(encoded(CLEAN, icc_profile=standard)) == 0


@pytest.mark.parametrize("shape", [(600, 200), (200, 600), (50, 50), (2500, 1100)])
def test_only_stretching_changes_proportions(shape):
    y, x = np.indices(shape[::-1])
    disc = np.hypot(x - shape[0] / 2, y - shape[1] / 2) < min(shape) / 4
    photo = np.where(disc, np.uint8(0), np.uint8(200))

    def proportions(fit):
        pixels, mask = garment_pixels(photo, disc, SIZE, fit)
        assert (pixels[0, 0] == 200).all()
        dark = pixels[..., 0] < 100
        assert (dark != (mask[..., 0] > 0)).sum() < 0.03 * dark.sum()
        discs = dark, person_pixels(photo, SIZE, fit)[..., 0] < 100
        return [disc.any(axis=0).sum() / disc.any(axis=1).sum() for disc in discs]

    assert proportions("pad") == pytest.approx([1, 1], abs=0.05)
    assert proportions("crop") == pytest.approx([1, 1], abs=0.05)
    assert proportions("stretch") == pytest.approx([0.75 * shape[1] / shape[0]] * 2, rel=0.05)


@pytest.mark.parametrize("fit", ["pad", "crop", "stretch"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 9000), (9000, 1)])
def test_extreme_shapes(shape, fit):
    assert (person_pixels(Image.new("L", shape, 9), SIZE, fit) == 9).all()
    with pytest.raises(InputError):
        garment_pixels(Image.new("L", shape, 9), None, SIZE, fit)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"<html>404</html>", "not a readable JPEG"),
        (encoded(CLEAN, "EPS"), "not a readable JPEG"),
        (encoded(CLEAN, "JPEG").replace(b"\xc0\0\x11\x08", b"\xc1\0\x11\x0c"), "12-bit"),
        (encoded(CLEAN, "JPEG")[:2000], "cut short"),
        (encoded(CLEAN.convert("F"), "TIFF"), "floating-point"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_role_the_file_and_the_cause(tmp_path, content, cause):
    path = tmp_path / "bad.jpg"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=f"^person photo .*bad.jpg: .*{cause}"):
        person_pixels(path, SIZE)
    with pytest.raises(InputError, match=f"^mask .*bad.jpg: .*{cause}"):
        garment_pixels(CLEAN, path, SIZE)
    if content is not None:
        with pytest.raises(InputError, match=f"^garment photo: .*{cause}"):
            garment_pixels(content, CLEAN, SIZE)


@pytest.mark.parametrize(
    "source", [None, np.zeros((5, 9, 9), np.uint8), np.zeros((9, 9, 3)), np.zeros((0, 9), np.uint8)]
)
def test_other_objects_are_refused(source):
    with pytest.raises(InputError, match=r"expected|no pixels"):
        person_pixels(source, SIZE)


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF"])
def test_damage_gives_a_picture_or_an_input_error(kind):
    random, file = np.random.default_rng(0), saved(scene(size=(48, 64)), kind)
    refused = 0
    for _ in range(40):
        damaged = bytearray(file[: random.integers(20, 2 * len(file))])
        damaged[random.integers(min(len(damaged), 200))] = random.integers(256)
        try:
            assert person_pixels(bytes(damaged), (64, 48)).shape == (64, 48, 3)
        except InputError:
            refused += 1
    assert refused


def test_too_many_pixels_are_refused_from_the_header_alone():
    file = encoded(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", 20_000, 15_000) + file[24:29]
    claiming = file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]
    with pytest.raises(InputError, match="20000×15000 is over the limit of 250 megapixels"):
        person_pixels(claiming, SIZE)


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo_is_read_with_pillow_left_as_it_was():
    limit = Image.MAX_IMAGE_PIXELS
    assert (person_pixels(encoded(Image.new("L", (16320, 12240), 77), "JPEG"), SIZE) == 77).all()
    assert limit == Image.MAX_IMAGE_PIXELS < 16320 * 12240


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("progressive", [False, True])
def test_a_48_megapixel_jpeg_takes_under_300_megabytes(tmp_path, progressive):
    photo = shirt(scale=4).resize((6000, 8000), Image.Resampling.NEAREST)
    photo.save(tmp_path / "large.jpg", progressive=progressive)
    script = (
        "from metafit.images import *;"
        "person_pixels('large.jpg', (256, 192)); garment_pixels('large.jpg', None, (256, 192));"
        "garment_mask('large.jpg');"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    kibibytes = int(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    assert kibibytes * 1024 < 300e6


def test_threads_may_share_a_callers_image_and_it_is_left_whole():
    file = encoded(scene(size=(1536, 2048)), "JPEG")
    shared = Image.open(io.BytesIO(file))
    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(distance, [shared] * 4)) < 2
    assert shared.tobytes() == Image.open(io.BytesIO(file)).tobytes()
