import numpy as np
import pytest
from drawn_photos import SIZE, encoded, overlap, scene, shirt, shirt_mask
from PIL import Image, ImageDraw, ImageFilter
from scipy import ndimage

from benchmarks.masks import BACKDROPS, cases, measure, restaged
from metafit.errors import InputError
from metafit.images import garment_mask, garment_pixels

MASK = shirt_mask()
INSIDE = np.asarray(MASK) > 0


@pytest.mark.parametrize("backdrop", BACKDROPS)
@pytest.mark.parametrize("cloth", [(170, 40, 60), (20, 20, 25), (246, 246, 246)])
def test_drawn_garments_on_every_backdrop(cloth, backdrop):
    assert overlap(garment_mask(restaged(shirt(cloth), INSIDE, backdrop, 1)), MASK) > 0.96


def test_a_shadow_is_left_out_even_though_it_passes_through_the_cloths_own_grey():
    shadow = ndimage.gaussian_filter(np.roll(INSIDE, (10, 10), (0, 1)) * 80.0, 4)
    photo = np.where(INSIDE, 190, 240 - shadow).astype(np.uint8)
    assert overlap(garment_mask(encoded(Image.fromarray(photo), "JPEG")), MASK) > 0.97


@pytest.mark.parametrize(("down", "across", "width"), [(1, 0, 3), (1, 0, 8), (0, 1, 3), (1, 1, 8)])
def test_stripes_of_the_backdrops_colour_are_kept(down, across, width):
    y, x = np.indices(SIZE)
    photo = np.where(INSIDE & ((y * down + x * across) // width % 2 == 0), 30, 255)
    assert overlap(garment_mask(photo.astype(np.uint8)), MASK) > 0.93


def test_a_pale_half_is_joined_to_a_dark_one():
    photo = np.where(INSIDE, np.where(np.indices(SIZE)[0] < 130, 20, 235), 255).astype(np.uint8)
    assert overlap(garment_mask(photo), MASK) > 0.99


def test_a_print_of_the_backdrops_colour_is_kept_and_a_distant_logo_is_not():
    photo = shirt()
    photo.paste("white", (70, 100, 120, 160))
    photo.paste("black", (165, 232, 185, 246))
    assert garment_mask(photo).tobytes() == MASK.tobytes()


@pytest.mark.parametrize("box", [(0, 0, 192, 200), (14, 40, 179, 227), (30, 0, 192, 256)])
def test_the_garment_may_touch_the_frame(box):
    assert overlap(garment_mask(shirt(backdrop="silver").crop(box)), MASK.crop(box)) > 0.99


def test_a_large_photo_gets_a_mask_of_its_size_that_the_model_would_use():
    photo = shirt(backdrop="teal", scale=5).crop((0, 100, 960, 1200))
    mask = garment_mask(photo)
    assert (mask.mode, mask.size, set(np.unique(mask))) == ("L", photo.size, {0, 255})
    assert overlap(mask, shirt_mask(5).crop((0, 100, 960, 1200))) > 0.97
    assert (
        overlap(garment_pixels(photo, None, SIZE)[1], garment_pixels(photo, mask, SIZE)[1]) > 0.99
    )


def wall_and_floor():
    room = Image.new("RGB", MASK.size, "silver")
    room.paste("sienna", (0, 200, 192, 256))
    return Image.composite(shirt(), room, MASK)


def between_margins():
    page = Image.new("RGB", MASK.size, "white")
    page.paste(scene(size=(170, 230)), (11, 13))
    return page


def scattered():
    page = Image.new("RGB", MASK.size, "white")
    for index in range(6):
        ImageDraw.Draw(page).circle((55 + 80 * (index % 2), 50 + 75 * (index // 2)), 25, "navy")
    return page


UNUSABLE = {
    "blank": Image.new("RGB", MASK.size, "white"),
    "graded": Image.linear_gradient("L"),
    "noise": np.random.default_rng(0).integers(0, 256, (*SIZE, 3), np.uint8),
    "blur": shirt((150, 150, 150)).filter(ImageFilter.GaussianBlur(8)),
    "wall and floor": wall_and_floor(),
    "between margins": between_margins(),
    "scattered": scattered(),
    **{f"busy {seed}": Image.composite(shirt(), scene(seed), MASK) for seed in range(3)},
}


@pytest.mark.parametrize("name", UNUSABLE)
def test_it_asks_for_a_mask_rather_than_guess(name):
    with pytest.raises(InputError, match=r"^garment photo: .*--mask"):
        garment_mask(UNUSABLE[name])


@pytest.mark.parametrize(("backdrop", "floor"), [("original", 0.975), ("graded+shadow", 0.95)])
def test_real_garments(reference_data, backdrop, floor):
    held_out = list(cases(reference_data / "viton", backdrop))[1::2]
    assert np.mean([measure(*case)[0] for case in held_out]) >= floor
