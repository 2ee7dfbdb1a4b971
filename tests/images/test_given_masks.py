import numpy as np
import pytest
from drawn_photos import SIZE, encoded, overlap, scene, shirt, shirt_mask
from PIL import Image, ImageOps

from metafit.errors import InputError
from metafit.images import garment_mask, garment_pixels, person_pixels

MASK = shirt_mask()
ONES = np.asarray(MASK) // 255


def read(mask, photo=None):
    return garment_pixels(photo or scene(), mask, SIZE)[1][..., 0]


def with_alpha(image, alpha=MASK):
    image.putalpha(alpha)
    return image


def with_palette(*colours):
    image = Image.fromarray(ONES)
    image.putpalette(colours)
    return image


FORMS = {
    "0/1": encoded(Image.fromarray(ONES)),
    "0/1 in RGB": encoded(Image.fromarray(ONES).convert("RGB")),
    "0/1 in 16 bits": encoded(Image.fromarray(ONES.astype(np.uint16))),
    "0/255 in 16 bits": encoded(Image.fromarray(ONES.astype(np.uint16) * 255)),
    "16 bits": encoded(Image.fromarray(ONES.astype(np.uint16) * 65535)),
    "1 bit": encoded(MASK.convert("1")),
    "RGB": encoded(MASK.convert("RGB")),
    "opaque RGBA": encoded(MASK.convert("RGBA")),
    "JPEG": encoded(MASK, "JPEG"),
    "alpha over black": encoded(with_alpha(Image.new("RGB", MASK.size))),
    "alpha over white": encoded(with_alpha(Image.new("L", MASK.size, 255))),
    "translucent red": encoded(
        with_alpha(Image.new("RGB", MASK.size, "red"), Image.fromarray(ONES * 80))
    ),
    "0/1 in alpha": encoded(with_alpha(Image.new("L", MASK.size), Image.fromarray(ONES))),
    "a label": ONES * 5,
    "palette": encoded(with_palette(0, 0, 0, 128, 0, 0)),
    "palette with a clear colour": encoded(with_palette(9, 9, 9, 0, 0, 0), transparency=0),
    "red on nearly black": np.dstack([ONES * 240 + 15, 0 * ONES, 0 * ONES]),
    "booleans": ONES.astype(bool),
    "H×W×1": ONES[..., None],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_the_same_mask(form):
    assert (read(FORMS[form]) == np.asarray(MASK)).all()


def test_the_garment_starts_at_grey_level_128():
    levels = np.random.default_rng(0).integers(0, 256, SIZE, np.uint8)
    assert (read(levels) == np.where(levels >= 128, 255, 0)).all()


@pytest.mark.parametrize("size", [(97, 129), (768, 1024), (2400, 3200)])
def test_another_resolution(size):
    ones = Image.fromarray(ONES).resize(size, Image.Resampling.NEAREST)
    assert overlap(read(ones), MASK) > 0.98


def test_another_shape_is_taken_only_if_it_lines_up_with_the_garment():
    square = MASK.resize((320, 320))
    assert overlap(read(square, shirt()), MASK) > 0.99
    for mask, photo in [(square, scene()), (MASK.rotate(90, expand=True), shirt())]:
        with pytest.raises(InputError, match=r"^mask: .* another shape"):
            read(mask, photo)


@pytest.mark.parametrize("level", [1, 255])
def test_a_mask_may_cover_everything(level):
    assert read(np.full(SIZE, level, np.uint8)).all()


def test_inverted_and_empty_masks_are_named():
    close_up = MASK.crop((45, 45, 147, 181))
    assert read(close_up).mean() > 200
    for inverted in (ImageOps.invert(MASK), 1 - ONES, ImageOps.invert(MASK.crop((0, 0, 150, 200)))):
        with pytest.raises(InputError, match=r"^mask: it is inverted"):
            read(inverted)
    with pytest.raises(InputError, match=r"^mask: it is empty"):
        read(0 * ONES)


def test_a_photo_or_a_map_of_labels_is_no_mask():
    printed = shirt(backdrop="black")
    printed.paste("yellow", (70, 90, 120, 130))
    for mask in (
        printed,
        ImageOps.autocontrast(printed.convert("L")).point(lambda level: level // 2),
    ):
        with pytest.raises(InputError, match=r"^mask: it has several shades"):
            read(mask)


def test_inverted_transparency_is_named():
    with pytest.raises(InputError, match=r"^garment photo: its transparency is inverted"):
        garment_mask(with_alpha(shirt(), ImageOps.invert(MASK)))


@pytest.mark.parametrize(
    ("size", "place"), [((600, 800), (90, 400)), ((900, 400), (500, 60)), ((400, 500), (-14, -40))]
)
def test_a_garment_with_wide_margins_is_brought_closer(size, place):
    photo, mask = Image.new("RGB", size, "white"), Image.new("L", size)
    photo.paste(shirt(), place)
    mask.paste(MASK, place)
    for given in (None, mask, mask.reduce(2)):
        pixels, silhouette = garment_pixels(photo, given, SIZE)
        left, top, right, bottom = Image.fromarray(silhouette[..., 0]).getbbox()
        assert 0.9 * 192 < right - left < 0.98 * 192
        assert (bottom - top) / (right - left) == pytest.approx(187 / 165, abs=0.03)
        assert overlap(silhouette, (pixels[..., 1] < 148) * 255) > 0.97


def test_a_photo_of_the_networks_size_is_never_reframed():
    photo, mask = (
        ImageOps.pad(ImageOps.expand(picture, 60, backdrop), MASK.size, color=backdrop)
        for picture, backdrop in ((shirt(), "white"), (MASK, "black"))
    )
    for given in (mask, None):
        assert (garment_pixels(photo, given, SIZE)[0] == np.asarray(photo)).all()


def test_a_garment_that_cropping_removes_is_refused():
    mask = np.zeros((100, 400), bool)
    mask[20:80, 10:60] = True
    with pytest.raises(InputError, match="nothing of the garment is left"):
        garment_pixels(scene(size=(400, 100)), mask, SIZE, "crop")


def test_a_garments_alpha_counts_only_if_it_cuts_something_out():
    assert garment_mask(with_alpha(scene())).tobytes() == MASK.tobytes()
    clipped_corners = Image.new("L", MASK.size, 255)
    clipped_corners.paste(0, (0, 0, 2, 2))
    for alpha in (255, 254, clipped_corners):
        assert overlap(garment_mask(with_alpha(shirt(), alpha)), MASK) > 0.99
    with pytest.raises(InputError, match="wholly transparent"):
        garment_mask(with_alpha(shirt(), 0))


def test_real_photos_and_masks_pass_unchanged(reference_data):
    garments = list(reference_data.glob("**/test_clothes/*.jpg"))
    assert garments
    for path in garments:
        edge = path.parents[1] / "test_edge" / path.name
        pixels, mask = garment_pixels(path, edge, SIZE)
        assert (pixels == np.asarray(Image.open(path))).all()
        assert (pixels == person_pixels(path, SIZE)).all()
        assert ((mask[..., 0] == 255) == (np.asarray(Image.open(edge)) >= 128)).all()
        with pytest.raises(InputError, match="inverted"):
            garment_pixels(path, ImageOps.invert(Image.open(edge)), SIZE)
