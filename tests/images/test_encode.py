"""The files that results are written as, read back by Pillow and by OpenCV."""

import io

import cv2
import numpy as np
import pytest
from drawn_photos import scene
from PIL import ExifTags, Image

from metafit import picture_bytes, save_picture
from metafit.errors import InputError


@pytest.mark.parametrize("seed", range(12))
def test_a_png_is_lossless_at_any_shape_and_layout(seed):
    rng = np.random.default_rng(seed)
    shape = *rng.choice([1, 2, 3, 37, 300], 2), *[(), (1,), (3,), (3,)][seed % 4]
    pixels = rng.integers(0, 256, shape, np.uint8)
    pixels = [pixels, pixels[::-1, ::2], pixels.swapaxes(0, 1)][seed % 3]
    file, expected = picture_bytes(pixels, note="a note"), np.atleast_3d(pixels)
    Image.open(io.BytesIO(file)).verify()
    by_libpng = cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_UNCHANGED)
    assert np.array_equal(np.atleast_3d(by_libpng)[..., ::-1], expected)
    assert np.array_equal(np.atleast_3d(Image.open(io.BytesIO(file))), expected)


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    ("name", "kind"), [("a.png", "PNG"), ("a.JPG", "JPEG"), ("a.webp", "WEBP")]
)
def test_a_file_has_the_pictures_colours_and_none_of_its_metadata(tmp_path, name, kind, mode):
    picture = scene().convert(mode)
    picture.info |= {"exif": b"Exif\0\0secret", "comment": b"secret", "icc_profile": b"secret"}
    save_picture(picture, tmp_path / name)
    assert b"secret" not in (tmp_path / name).read_bytes()
    with Image.open(tmp_path / name) as read:
        assert (read.format, dict(read.getexif())) == (kind, {})
        assert np.abs(np.int16(read.convert(mode)) - picture).mean() < 3


def test_a_note_is_where_viewers_look_for_it():
    assert Image.open(io.BytesIO(picture_bytes(scene(), note="hi"))).info == {"metafit": "hi"}
    for kind in ("jpeg", "webp"):
        exif = Image.open(io.BytesIO(picture_bytes(scene(), kind, note="hi"))).getexif()
        assert dict(exif) == {ExifTags.Base.ImageDescription: "metafit hi"}


@pytest.mark.parametrize("quality", [0, 101, 0.9, None, "90"])
def test_a_quality_on_another_scale_is_refused(quality):
    with pytest.raises(InputError, match="from 1 to 100"):
        picture_bytes(scene(), "jpeg", quality=quality)


@pytest.mark.parametrize(
    ("picture", "name", "cause"),
    [
        (Image.new("P", (4, 4)), "a.png", 'not "P"'),
        (np.zeros((4, 4, 3), np.float32), "a.png", "not float32"),
        (np.zeros((3, 4, 4), np.uint8), "a.png", r"\(3, 4, 4\)"),
        (np.zeros((0, 4), np.uint8), "a.png", r"\(0, 4\)"),
        (np.zeros((1, 20_000), np.uint8), "a.webp", "16,383 pixels"),
        (np.zeros((4, 4), np.uint8), "a.gif", "end its name with"),
    ],
)
def test_what_cannot_be_written_is_named(tmp_path, picture, name, cause):
    with pytest.raises(InputError, match=cause):
        save_picture(picture, tmp_path / name)
    assert not list(tmp_path.iterdir())
