import numpy as np
import pytest
from drawn_photos import SIZE, encoded, overlap, scene, shirt, shirt_mask
from PIL import Image, ImageDraw, ImageFilter
from scipy import ndimage

from benchmarks.masks import BACKDROPS, cases, measure, restaged, with_margins
from metafit.errors import InputError
from metafit.images import garment_mask, garment_pixels

MASK = shirt_mask()
INSIDE = np.asarray(MASK) > 0


@pytest.mark.parametrize("backdrop", BACKDROPS)
@pytest.mark.parametrize("cloth", [(170, 40, 60), (20, 20, 25), (246, 246, 246)])
def test_drawn_garments_on_every_backdrop(cloth, backdrop):
    assert overlap(garment_mask(restaged(shirt(cloth), INSIDE, backdrop, 1)), MASK) > 0.96


@pytest.mark.parametrize(("cloth", "floor"), [(190, 0.97), (170, 0.95), (160, 0.93)])
def test_a_shadow_is_left_out_even_though_it_passes_through_the_cloths_own_grey(cloth, floor):
    # At 160 the shadow's core is the cloth's very grey, and only its ramp can be told apart.
    shadow = ndimage.gaussian_filter(np.roll(INSIDE, (10, 10), (0, 1)) * 80.0, 4)
    photo = np.where(INSIDE, cloth, 240 - shadow).astype(np.uint8)
    assert overlap(garment_mask(encoded(Image.fromarray(photo), "JPEG")), MASK) > floor


def printed(contrast, noise):
    """A red print on cloth that is `contrast` grey levels darker than the backdrop."""
    photo = np.dstack([245.0 - contrast * INSIDE] * 3)
    photo[90:150, 70:122] = 200, 30, 30
    photo += np.random.default_rng(0).normal(0, noise, photo.shape)
    return photo.round().clip(0, 255).astype(np.uint8)


def long_sleeved(neck=0):
    """Sleeves that hang to the hem, a pixel from the body at the cuff."""
    half = Image.new("L", (96, 256))
    outline = [
        (95, 40 - neck),
        (72, 40 - neck),
        (70, 36),
        (30, 50),
        (12, 236),
        (38, 236),
        (34, 160),
        (46, 90),
        (54, 160),
        (41, 222),
        (95, 222),
    ]
    ImageDraw.Draw(half).polygon(outline, 255)
    return np.hstack([half, np.fliplr(half)]) > 0


@pytest.mark.parametrize("inside", [INSIDE, long_sleeved(neck=24)], ids=["T-shirt", "turtleneck"])
@pytest.mark.parametrize("backdrop", ["original", "graded+shadow"])
def test_a_small_garment_is_outlined_as_finely_as_a_large_one(inside, backdrop):
    photo = Image.fromarray(np.where(inside[..., None], (30, 40, 90), 255).astype(np.uint8))
    photo, truth = with_margins(photo, inside, 4)
    assert overlap(garment_mask(restaged(photo, truth, backdrop, 1)), truth * 255) > 0.97


@pytest.mark.parametrize("backdrop", ["grey", "colour+shadow", "graded+shadow"])
def test_the_backdrop_between_sleeve_and_body_is_left_out(backdrop):
    inside = long_sleeved()
    inside[205:222, 30:162] = True  # the cuffs touch the body
    photo = Image.fromarray(np.where(inside[..., None], (90, 20, 30), 255).astype(np.uint8))
    found = np.asarray(garment_mask(restaged(photo, inside, backdrop, 2)))
    assert not found[140:180, [44, 147]].any()
    assert overlap(found, inside * 255) > 0.96


def test_a_pale_fold_does_not_slit_the_body():
    photo = shirt(backdrop="silver")
    photo.paste("silver", (92, 140, 99, 230))
    assert garment_mask(photo).tobytes() == MASK.tobytes()


def test_a_patch_of_light_is_no_part_of_the_garment():
    photo = shirt(backdrop=(40, 90, 60)).crop((0, -70, 192, 256))
    photo.paste((40, 90, 60), (0, 0, 192, 70))
    ImageDraw.Draw(photo).circle((96, 45), 28, (45, 97, 65))
    assert overlap(garment_mask(photo), MASK.crop((0, -70, 192, 256))) > 0.98


def test_upright_stripes_of_the_backdrops_colour_are_no_gaps():
    photo = shirt(backdrop="teal")
    for left in range(58, 132, 18):
        photo.paste("teal", (left, 100, left + 6, 215))
    assert garment_mask(photo).tobytes() == MASK.tobytes()


@pytest.mark.parametrize("pale", [(236, 216, 196), (238, 238, 238)])
@pytest.mark.parametrize(("period", "start", "slant"), [(32, 14, 0), (44, 4, 0), (50, 0, 1)])
def test_soft_pale_stripes_are_kept_from_shoulder_to_hem(pale, period, start, slant):
    photo, (y, x) = np.array(shirt()), np.indices(SIZE)
    photo[INSIDE & ((y + slant * x + start) % period < 0.4 * period)] = pale
    soft = Image.fromarray(photo).filter(ImageFilter.GaussianBlur(0.8))
    assert overlap(garment_mask(soft), MASK) > 0.97


def test_cloth_within_the_noise_is_found_by_its_outline():
    assert overlap(garment_mask(printed(7, 6)), MASK) > 0.95


def test_a_shadow_along_the_frame_does_not_bend_the_backdrop():
    wide = MASK.crop((10, 30, 183, 240)).resize(MASK.size, Image.Resampling.NEAREST)
    inside = ndimage.binary_dilation(np.asarray(wide), np.ones((201, 1)), origin=(-100, 0))
    inside[238:] = False
    shade = 1 - 0.4 * ndimage.gaussian_filter(ndimage.shift(inside * 1.0, (8, 6), order=0), 6)
    backdrop = np.linspace((90, 150, 120), (135, 210, 170), 256)[:, None] * shade[..., None]
    photo = np.where(inside[..., None], (70, 40, 30), backdrop).astype(np.uint8)
    assert overlap(garment_mask(photo), inside * 255) > 0.97


def topped(colour):
    """A shirt under a head, or a hood, and cut off by the frame."""
    photo = shirt().crop((0, -20, 192, 220))
    photo.paste("white", (0, 0, 192, 20))
    ImageDraw.Draw(photo).ellipse((70, 6, 122, 80), colour)
    return photo


def test_a_hood_is_not_taken_for_a_head():
    hoodie = topped((170, 40, 60))
    assert overlap(garment_mask(hoodie), (np.asarray(hoodie)[..., 1] < 255) * 255) > 0.99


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


def test_cuffs_may_reach_the_corners():
    photo = shirt().crop((14, 30, 179, 236))
    for left in (0, 150):
        photo.paste((170, 40, 60), (left, 70, left + 15, 206))
    assert overlap(garment_mask(photo), (np.asarray(photo)[..., 1] < 255) * 255) > 0.97


def test_a_large_photo_gets_a_mask_of_its_size_that_the_model_would_use():
    photo = shirt(backdrop="teal", scale=5).crop((0, 100, 960, 1200))
    mask = garment_mask(photo)
    assert (mask.mode, mask.size, set(np.unique(mask))) == ("L", photo.size, {0, 255})
    assert overlap(mask, shirt_mask(5).crop((0, 100, 960, 1200))) > 0.97
    assert (
        overlap(garment_pixels(photo, None, SIZE)[1], garment_pixels(photo, mask, SIZE)[1]) > 0.99
    )


def lost(found, inside):
    return (inside & (np.asarray(found) == 0)).sum() / inside.sum()


@pytest.mark.parametrize("body", [(205, 205, 205), (30, 30, 35), (200, 120, 60)])
@pytest.mark.parametrize("sleeves", [150, 205, 240])
def test_grey_sleeves_are_not_taken_for_shadows(body, sleeves):
    inside, photo = long_sleeved(), np.full((*SIZE, 3), 255, np.uint8)
    photo[inside] = sleeves
    photo[:, 46:146][inside[:, 46:146]] = body
    soft = Image.fromarray(photo).filter(ImageFilter.GaussianBlur(0.8))
    assert lost(garment_mask(encoded(soft, "JPEG")), inside) < 0.02


def test_a_shoulder_that_fades_into_the_backdrop_is_drawn_from_the_other():
    y, x = np.indices(SIZE)
    photo = np.dstack([246 - INSIDE * np.clip((x + y - 150) / 8, 0, 12)] * 3).astype(np.uint8)
    photo[52:57, 82:110] = photo[110:150, 80:112] = 30, 90, 190
    found = garment_mask(photo)
    assert lost(found, INSIDE) < 0.04
    assert overlap(found, MASK) > 0.93


def test_a_band_of_light_on_the_backdrop_is_left_out():
    y, x = np.indices(SIZE)
    sweep = 215 - abs(x - 96) / 8 + 22 * np.exp(-(((y - 185) / 12) ** 4)) * (x < 96)
    assert overlap(garment_mask(np.where(INSIDE, 240, sweep).astype(np.uint8)), MASK) > 0.98


@pytest.mark.parametrize("strip", [(0, 251, 192, 256), (0, 0, 192, 2), (186, 0, 192, 256)])
def test_a_thin_strip_along_the_frame_is_ignored(strip):
    photo = shirt((245, 245, 245), backdrop=(232, 222, 214))
    photo.paste("white", strip)
    assert overlap(garment_mask(photo), MASK) > 0.99


def test_a_rail_of_clothes_is_refused():
    photo = Image.new("RGB", MASK.size, "gainsboro")
    for index, colour in enumerate(["navy", "olive", "maroon", "teal", "black"]):
        photo.paste("black", (18 + 39 * index, 10, 21 + 39 * index, 70))
        photo.paste(colour, (39 * index, 70, 39 * index + 39, 200 + 5 * index))
    with pytest.raises(InputError, match="several things"):
        garment_mask(photo)


def full_length(head):
    photo = Image.new("RGB", MASK.size, "white")
    photo.paste("navy", (66, 44, 126, 130))
    photo.paste("grey", (74, 130, 118, 245))
    ImageDraw.Draw(photo).ellipse((82, 8, 110, 48), head)
    return photo


def test_a_long_hooded_coat_is_not_taken_for_a_person():
    assert garment_mask(full_length("navy")).getbbox() == (66, 8, 126, 245)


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


def badge(draw):
    page = Image.new("RGB", MASK.size, "white")
    draw(ImageDraw.Draw(page))
    return page


HEART = [(96, 95), (78, 80), (58, 92), (62, 116), (96, 156), (130, 116), (134, 92), (114, 80)]
UNUSABLE = {
    "a disc": badge(lambda page: page.circle((96, 110), 35, "navy")),
    "a heart": badge(lambda page: page.polygon(HEART, "red")),
    "a thread": badge(lambda page: page.rectangle((97, 4, 98, 251), "navy")),
    "a pentagon": badge(lambda page: page.regular_polygon((96, 110, 40), 5, fill="red")),
    "a number": badge(lambda page: page.text((60, 50), "8", "navy", font_size=110, stroke_width=3)),
    "blank": Image.new("RGB", MASK.size, "white"),
    "graded": Image.linear_gradient("L"),
    "noise": np.random.default_rng(0).integers(0, 256, (*SIZE, 3), np.uint8),
    "blur": shirt((150, 150, 150)).filter(ImageFilter.GaussianBlur(8)),
    "wall and floor": wall_and_floor(),
    "between margins": between_margins(),
    "scattered": scattered(),
    "only a print": printed(0, 2),
    "barely more than a print": printed(2, 4),
    "a pale person": topped((235, 190, 165)),
    "a full-length person": full_length((225, 175, 145)),
    "a dark person": topped((85, 55, 40)),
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


def test_real_people_are_not_taken_for_garments(reference_data):
    for path in sorted((reference_data / "viton/test_img").iterdir())[::16]:
        with pytest.raises(InputError, match="a person"):
            garment_mask(path)


def test_no_real_garment_loses_its_cloth(reference_data):
    for photo, truth in cases(reference_data / "viton", "original"):
        assert lost(garment_mask(photo), truth) < 0.04
    for path in (reference_data / "cases/masks").glob("viton_*_true.jpg"):
        truth = np.asarray(Image.open(path).convert("L")) >= 128
        assert lost(garment_mask(path.with_name(path.name.replace("_true", ""))), truth) < 0.04


@pytest.mark.parametrize("name", ["white_on_off_white", "studio_sweep", "white_strip"])
def test_pale_cloth_in_a_studio(reference_data, name):
    folder = reference_data / "cases/masks"
    truth = Image.open(folder / "true_mask.png").convert("L")
    assert overlap(garment_mask(folder / f"{name}.png"), truth) > 0.96


@pytest.mark.parametrize("name", ["clothes_rail", "full_length_person"])
def test_what_is_no_garment_is_refused(reference_data, name):
    with pytest.raises(InputError, match=r"several things|a person"):
        garment_mask(reference_data / f"cases/masks/{name}.png")


def test_shop_photos_get_whole_masks(reference_data):
    # They have no true masks, but a lost sleeve or a patch of backdrop is on one side only.
    for path in (reference_data / "photos/garments").iterdir():
        mask = garment_mask(path)
        mask = mask.crop(mask.getbbox())
        assert overlap(mask, np.fliplr(mask)) > 0.9, path.name
