from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import onnxruntime
import pytest
from drawn_photos import SIZE, overlap, scene, shirt, shirt_mask
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from benchmarks.masks import BACKDROPS, cases, measure, restaged, with_margins
from metafit.errors import InputError
from metafit.images import garment_mask, garment_pixels, garment_reader, masks
from metafit.images.garment_reader import WEIGHTS, Kind, Reading, network_input, read_cloth
from tools.drawing.sample import draw_sample

MASK = shirt_mask()
INSIDE = np.asarray(MASK) > 0


def refusal(photo):
    with pytest.raises(InputError, match=r"^garment photo.*--mask") as caught:
        garment_mask(photo)
    return caught.value.code


def trousers(backdrop="white"):
    photo = Image.new("RGBA", MASK.size, backdrop)
    legs = [(58, 14), (134, 14), (146, 244), (106, 244), (96, 90), (86, 244), (46, 244)]
    ImageDraw.Draw(photo).polygon(legs, "navy")
    return photo


def cut_out(photo, alpha=MASK):
    photo.putalpha(alpha)
    return photo


def side_by_side():
    photo = Image.new("RGB", (384, 256), "white")
    photo.paste(shirt())
    photo.paste(shirt("navy"), (192, 0))
    return photo


def test_the_network_is_small_and_comes_with_its_notice():
    assert WEIGHTS.stat().st_size < 8_000_000
    assert "Apache License" in WEIGHTS.with_suffix(".NOTICE").read_text()


def test_opencv_computes_what_onnx_runtime_does():
    batch = cv2.LUT(*network_input(np.asarray(shirt()))).transpose(2, 0, 1)[None].copy()
    logits, _ = onnxruntime.InferenceSession(WEIGHTS).run(None, {"photo": batch})
    found, *_ = garment_reader._look(np.asarray(shirt()))
    np.testing.assert_allclose(found, logits[0, 0], atol=0.01)


@pytest.mark.parametrize("backdrop", BACKDROPS)
@pytest.mark.parametrize("cloth", [(170, 40, 60), (20, 20, 25), (246, 246, 246)])
def test_drawn_garments_on_every_backdrop(cloth, backdrop):
    assert overlap(garment_mask(restaged(shirt(cloth), INSIDE, backdrop, 1)), MASK) > 0.96


@pytest.mark.parametrize("seed", range(3))
def test_a_busy_backdrop_is_left_out(seed):
    assert overlap(garment_mask(Image.composite(shirt(), scene(seed), MASK)), MASK) > 0.96


@pytest.mark.parametrize("seed", range(8))
def test_drawn_product_shots_are_read_and_their_wearers_refused(seed):
    sample = draw_sample(seed)
    assert overlap(garment_mask(sample.garment), sample.mask) > 0.93
    assert refusal(sample.person) == "garment_is_worn"


def test_a_white_top_keeps_its_chest_around_a_bold_print():
    photo = shirt((250, 250, 250))
    photo.paste("red", (62, 90, 130, 140))
    assert overlap(garment_mask(photo), MASK) > 0.96


def test_a_caption_is_left_out():
    photo = shirt()
    photo.paste("black", (165, 236, 185, 246))
    assert not np.asarray(garment_mask(photo))[232:].any()


@pytest.mark.xfail(strict=True, reason="its stem is taken for a strap")
def test_a_thin_black_hook_is_left_out():
    photo = shirt()
    ImageDraw.Draw(photo).line([(96, 52), (96, 14), (104, 6), (110, 14)], "black", 2)
    assert not np.asarray(garment_mask(photo))[:38].any()


def test_thin_straps_are_kept():
    photo = Image.new("RGB", MASK.size, "white")
    body = [(60, 70), (96, 98), (132, 70), (152, 100), (158, 240), (34, 240), (40, 100)]
    ImageDraw.Draw(photo).polygon(body, "maroon")
    for x in (60, 132):
        ImageDraw.Draw(photo).line([(x, 72), (x, 14)], "maroon", 2)
    assert np.asarray(garment_mask(photo))[18:70, [60, 132]].all()


def test_a_small_garment_is_outlined_as_finely_as_a_large_one():
    photo, truth = with_margins(shirt(), INSIDE, 4)
    assert overlap(garment_mask(photo), truth * 255) > 0.985


def test_a_large_photo_gets_a_mask_of_its_size_that_the_model_would_use():
    photo = shirt(backdrop="teal", scale=5).crop((0, 100, 960, 1200))
    mask = garment_mask(photo)
    assert (mask.mode, mask.size, set(np.unique(mask))) == ("L", photo.size, {0, 255})
    assert overlap(mask, shirt_mask(5).crop((0, 100, 960, 1200))) > 0.99
    found, given = (garment_pixels(photo, each, SIZE)[1] for each in (None, mask))
    assert overlap(found, given) > 0.99


def badge(draw):
    page = Image.new("RGB", MASK.size, "white")
    draw(ImageDraw.Draw(page))
    return page


HEART = [(96, 95), (78, 80), (58, 92), (62, 116), (96, 156), (130, 116), (134, 92), (114, 80)]
NO_CLOTHES = {
    "a disc": badge(lambda page: page.circle((96, 110), 35, "navy")),
    "a heart": badge(lambda page: page.polygon(HEART, "red")),
    "a pentagon": badge(lambda page: page.regular_polygon((96, 110, 40), 5, fill="red")),
    "a number": badge(lambda page: page.text((60, 50), "8", "navy", font_size=110, stroke_width=3)),
    "a print": ImageOps.expand(scene(size=(70, 60)), (61, 98), "white"),
    "a blur": shirt((150, 150, 150)).filter(ImageFilter.GaussianBlur(8)),
}


@pytest.mark.parametrize("name", NO_CLOTHES)
def test_a_badge_a_print_or_a_blur_is_not_worn(name, request):
    if name == "a pentagon":
        request.applymarker(pytest.mark.xfail(strict=True, reason="it is taken for a top"))
    assert refusal(NO_CLOTHES[name]) in ("no_garment", "not_a_top")


UNUSABLE = {
    "blank": (Image.new("RGB", MASK.size, "white"), "no_garment"),
    "graded": (Image.linear_gradient("L"), "no_garment"),
    "noise": (np.random.default_rng(0).integers(0, 256, (*SIZE, 3), np.uint8), "no_garment"),
    "a scene": (scene(), "no_garment"),
    "one pixel": (Image.new("RGB", (1, 1)), "no_garment"),
    "a thread": (scene(size=(3000, 2)), "no_garment"),
    "sideways": (shirt().rotate(90, expand=True), "no_garment"),
    "upside down": (shirt().rotate(180), "no_garment"),
    "two": (side_by_side(), "no_garment"),
    "trousers": (trousers(), "not_a_top"),
    "cut-out trousers": (trousers((0, 0, 0, 0)), "not_a_top"),
}


@pytest.mark.parametrize("name", UNUSABLE)
def test_what_is_not_one_upright_top_is_refused(name):
    photo, code = UNUSABLE[name]
    assert refusal(photo) == code


@pytest.mark.parametrize(
    ("fill", "doubt", "words"), [(255, 0.5, "hard to tell"), (0, 0, "chest open")]
)
def test_a_doubted_mask_and_an_open_chest_are_refused(monkeypatch, fill, doubt, words):
    mask = MASK.copy()
    mask.paste(fill, (66, 90, 126, 150))
    monkeypatch.setattr(masks, "read_cloth", lambda *_: Reading(mask, Kind.TOP, doubt))
    with pytest.raises(InputError, match=words):
        garment_mask(shirt())


def test_a_given_mask_is_taken_without_asking_the_network(monkeypatch):
    monkeypatch.delattr(masks, "read_cloth")
    mask = trousers((0, 0, 0, 0)).getchannel("A")
    assert overlap(garment_pixels(trousers(), mask, SIZE)[1], mask) == 1


@pytest.mark.parametrize("cloth", ["white", "black", "grey"])
def test_a_cut_out_top_of_any_shade_keeps_its_alpha(cloth):
    assert garment_mask(cut_out(shirt(cloth))).tobytes() == MASK.tobytes()


@pytest.mark.parametrize("angle", [0, 6])
@pytest.mark.parametrize("backdrop", ["white", "silver", "teal"])
def test_backdrop_inside_a_clear_margin_is_left_out(backdrop, angle):
    photo, truth = (
        ImageOps.expand(picture, 16).rotate(angle, Image.Resampling.BILINEAR, expand=True)
        for picture in (shirt(backdrop=backdrop).convert("RGBA"), MASK)
    )
    assert overlap(garment_mask(photo), truth) > 0.96


def test_threads_get_their_own_results():
    photos = [shirt(), trousers().convert("RGB"), shirt().rotate(180), scene()]
    photos = [np.asarray(photo) for photo in photos]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read_cloth, photos * 3)) == [read_cloth(each) for each in photos] * 3


def test_real_garments_keep_their_cloth(reference_data):
    results = [measure(*case)[:2] for case in cases(reference_data / "viton", "original")]
    overlaps, losses = np.transpose(results)
    assert overlaps.mean() >= 0.99
    # The true mask of 001064 includes the backdrop between its sleeves and its waist.
    names = sorted(path.name for path in (reference_data / "viton/test_clothes").iterdir())
    assert {names[i] for i in np.flatnonzero(losses > 0.06)} <= {"001064_1.jpg"}


def test_real_sleeves_and_stripes_are_kept(reference_data):
    for path in (reference_data / "cases/masks").glob("viton_*_true.jpg"):
        truth = np.asarray(Image.open(path).convert("L")) >= 128
        assert measure(Image.open(path.with_name(path.name.replace("_true", ""))), truth)[1] < 0.04


def test_a_real_hood_is_not_taken_for_a_hat(reference_data):
    assert garment_mask(reference_data / "cases/garments/hood_up.jpg").getbbox()


def test_real_people_are_not_taken_for_garments(reference_data):
    for path in sorted((reference_data / "viton/test_img").iterdir())[::8]:
        assert refusal(path) == "garment_is_worn"


@pytest.mark.parametrize("name", ["white_on_off_white", "studio_sweep", "white_strip"])
def test_pale_cloth_in_a_studio(reference_data, name):
    folder = reference_data / "cases/masks"
    truth = Image.open(folder / "true_mask.png").convert("L")
    assert overlap(garment_mask(folder / f"{name}.png"), truth) > 0.96


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("masks/clothes_rail.png", "no_garment"),
        ("masks/full_length_person.png", "garment_is_worn"),
        ("garments/trousers.png", "not_a_top"),
        ("garments/cc0_shoes.jpg", "not_a_top"),
    ],
)
def test_real_things_that_are_no_tops_are_refused(reference_data, name, code):
    assert refusal(reference_data / "cases" / name) == code


def test_shop_photos_get_whole_masks(reference_data):
    # They have no true masks, but a lost sleeve or a patch of backdrop is on one side only.
    white = (reference_data / "cases/garments").glob("white_*")
    for path in [*(reference_data / "photos/garments").iterdir(), *white]:
        mask = garment_mask(path)
        mask = mask.crop(mask.getbbox())
        assert overlap(mask, np.fliplr(mask)) > 0.9, path.name
