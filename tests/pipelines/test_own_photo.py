"""`fit="auto"` with a stand-in for the pose networks: framing, refusals and the composite."""

import dataclasses

import cv2
import numpy as np
import pytest
from drawn_photos import scene, shirt, shirt_mask
from PIL import Image
from stand_in_search import NETWORKS, SIZE, StandInSearch, body

from metafit import EncodingCache, TryOn
from metafit.errors import InputError
from metafit.images.affine import Affine
from metafit.pipelines.faults import FAULTS
from metafit.pipelines.tops import pipeline
from metafit.pipelines.tops.composite import composite
from metafit.pipelines.tops.customer import fault_of
from metafit.pipelines.tops.garment import place_garment
from metafit.pipelines.tops.layers import Layers, layers_of
from metafit.pipelines.tops.person import frame_person


@pytest.mark.parametrize("seed", range(6))
def test_the_frame_is_found_at_any_scale_and_place(seed):
    rng = np.random.default_rng(seed)
    scale, corner = rng.uniform(0.5, 5), rng.uniform(-20, 300, 2)
    framed = frame_person(np.zeros((1500, 1200, 3), np.uint8), body(scale, corner), SIZE)
    assert framed.to_photo.box(SIZE) == pytest.approx((*corner, 192 * scale, 256 * scale), abs=1)
    assert framed.framed.shape == (*SIZE, 3)
    assert (framed.face[38, 96], framed.face[85, 96], framed.figure[150, 10]) == (1, 0, 0)


@pytest.mark.parametrize(
    ("pose", "words"),
    [
        (body(corner=(0, -60)), None),  # cut off at the chin
        (body(corner=(0, -110)), "not all in it"),
        (body(corner=(0, 250)), "not all in it"),
        (body(LEFT_HIP=(210, 150, 170, 170)), "bent over"),
        (body(LEFT_SHOULDER=(106, 85, 86, 85)), "from the side"),
        (body(LEFT_SHOULDER=(56, 85, 136, 85)), "from behind"),
        (body(0.1), "too small"),
    ],
)
def test_what_cannot_work_is_named(pose, words):
    fault = fault_of(pose, (400, 600))
    assert fault is None if words is None else words in FAULTS[fault]


def test_spread_sleeves_are_stretched_to_the_usual_box():
    mask = np.zeros((300, 400), np.uint8)
    mask[80:240, 50:350] = 255
    _, silhouette, _ = place_garment(np.zeros((600, 800, 3), np.uint8), mask, SIZE)
    assert cv2.boundingRect(silhouette) == pytest.approx((6, 11, 179, 210), abs=1)


def dressed(garment_photo, tint=0, corners="aligned"):
    """A plain photo of 1500 × 1200, and a network that lays the garment on as it is."""
    rng = np.random.default_rng(0)
    photo = rng.integers(118, 124, (1500, 1200, 3), np.uint8)
    person = frame_person(photo, body(5, (100, 100)), SIZE)
    mask = np.zeros(garment_photo.shape[:2], np.uint8)
    mask[98:1238, 98:1004] = 255  # two pixels of the backdrop too
    garment, silhouette, cloth = place_garment(garment_photo, mask, SIZE)
    places = np.indices(SIZE, np.float32)[::-1] - np.float32([[[0]], [[70]]])
    warped, on_mask = (cv2.remap(x, *places, cv2.INTER_NEAREST) for x in (garment, silhouette))
    sides = np.float32([[[192]], [[256]]])
    shares = places / (sides - 1) if corners == "aligned" else (places + 0.5) / sides
    made = {
        "picture": np.where(on_mask[..., None], warped, person.framed + np.uint8(tint)),
        "flow": 2 * shares - 1,
        "warped_mask": np.float32(on_mask[None] / 255),
        "blend_mask": np.float32(on_mask[None] / 255),
    }
    on_cloth = np.zeros(photo.shape[:2], np.uint8)
    on_cloth[100:1380, 100:1060] = cv2.resize(on_mask, (960, 1280))
    layers = layers_of(person, cloth, made, corners, "remove")
    return photo, composite(photo, person.to_photo, cloth, layers), on_cloth >= 128


def product(levels):
    photo = np.full((1340, 1100, 3), 255, np.uint8)
    photo[100:1236, 100:1002] = levels
    return photo


@pytest.mark.parametrize("tint", [0, 20])
def test_only_the_clothes_change_and_they_have_no_pale_rim(tint):
    photo, result, on_cloth = dressed(product(30), tint)
    near = cv2.dilate(np.uint8(on_cloth), np.ones((9, 9))) > 0
    assert np.array_equal(result[~near], photo[~near])
    assert result.max() <= photo.max() + 2
    assert np.abs(np.int16(result[600:1300, 200:950]) - 30).max() <= 3


def test_stripes_too_fine_for_the_network_are_in_the_result():
    stripes = product(np.where(np.arange(902) % 8 < 4, 40, 200)[:, np.newaxis])
    aligned, unaligned = (dressed(stripes, corners=c)[1] for c in ("aligned", "unaligned"))
    spectrum = np.abs(np.fft.rfft(aligned[900, 200:950, 0] - 120.0))
    assert 750 / spectrum.argmax() == pytest.approx(8, abs=0.3)
    assert aligned[900, 200:950].std() > 45
    assert np.abs(np.int16(aligned) - unaligned).max() <= 8


@pytest.mark.parametrize("seed", range(8))
def test_patches_make_the_picture_that_one_plain_warp_would(seed):
    rng = np.random.default_rng(seed)
    zoom, photo = rng.uniform(0.9, 5), np.asarray(scene(seed, (500, 600)))
    to_photo = Affine.scaling(zoom, (250, 300) - zoom * rng.uniform(70, 150, 2))
    *_, cloth = place_garment(np.asarray(scene(9)), np.asarray(shirt_mask()), SIZE)
    waves = cv2.resize(rng.normal(0, 2, (6, 5, 2)), SIZE[::-1], interpolation=cv2.INTER_CUBIC)
    places = np.float32(np.dstack(np.indices(SIZE)[::-1]) + waves)
    shown = np.float32(cv2.resize(rng.uniform(0, 3, (6, 5)), SIZE[::-1]).clip(0, 1))
    at, opacity = (to_photo.inverse().sample(x, (600, 500), extend=True) for x in (places, shown))
    warped = cv2.remap(cloth.levels[0], at, None, cv2.INTER_LINEAR)
    weight = warped[..., 3:] / 255 * opacity[..., np.newaxis]
    error = abs(
        composite(photo, to_photo, cloth, Layers(places, shown))
        - photo * (1 - weight)
        - warped[..., :3] * weight
    )
    assert error.mean() < 0.3
    assert error.max() < 12


@pytest.fixture
def model(bundle, monkeypatch):
    """It finds a person in any tall photo, and in any of the network's size but a blank one."""

    def search(_, photo):
        height, width, _ = photo.shape
        if (height, width) == model.size:
            return StandInSearch(photo, [body(height / 256)] if np.ptp(photo) else [])
        return StandInSearch(photo, [body(1.5, (50, 40))] if height > 1.4 * width else [])

    monkeypatch.setattr(pipeline, "Search", search)
    with TryOn.load(bundle) as model:
        model.pipeline.finder = NETWORKS
        yield model


def test_every_way_in_gives_the_photo_back_at_its_size(model):
    photo = scene(0, (400, 600))
    me, top = model.prepare_person(photo), model.prepare_garment(shirt(), shirt_mask())
    cache, expected = EncodingCache(model), np.asarray(model(photo, shirt(), shirt_mask()))
    assert expected.shape == (600, 400, 3)
    assert np.array_equal(expected[440:], np.asarray(photo)[440:])
    assert not np.array_equal(expected, photo)
    others = model.batch([(me, top), model.encode([me, top]), cache.encode([me, top])])
    others += [*cache.batch([(me, top)]), cache.trace(me, top).picture]
    assert all(np.array_equal(expected, other) for other in others)
    assert model.trace(me, top).frame == (66, 40, 256, 384)
    with pytest.raises(InputError, match="made on the host"):
        model.batch([(me, top)], on_device=True)
    model.settings = dataclasses.replace(model.settings, max_side=300)
    assert (model(me, top).size, model.trace(me, top).frame) == ((200, 300), (33, 20, 128, 192))


def test_a_photo_of_the_networks_size_goes_in_unchanged(model):
    photo = scene(0, model.size[::-1])
    assert np.array_equal(model.prepare_person(photo).tensors["person_pixels"], photo)
    assert model(photo, shirt(), shirt_mask()).size == photo.size
    with pytest.raises(InputError, match="nobody was found"):
        model.prepare_person(Image.new("RGB", photo.size, "white"))


def test_swapped_photos_are_refused(model):
    with pytest.raises(InputError, match=r"person photo: nobody was found.*swapped"):
        model.prepare_person(shirt())
    worn = Image.new("RGB", (shirt().width, 2 * shirt().height), "white")
    worn.paste(shirt())
    with pytest.raises(InputError, match=r"garment photo: it shows a person"):
        model.prepare_garment(worn)


def test_a_wearer_is_named_at_any_size_and_on_any_backdrop(model):
    for size in (model.size[::-1], (400, 600)):
        busy = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
        with pytest.raises(InputError, match="garment photo: it shows a person") as refusal:
            model.prepare_garment(busy)
        assert refusal.value.code == "garment_is_worn"


def test_an_unchanged_photo_is_no_result(model, monkeypatch):
    def beside_the_garment(scene, cloth, made, *options):
        return layers_of(scene, cloth, {**made, "warped_mask": 0 * made["warped_mask"]}, *options)

    monkeypatch.setattr(pipeline, "layers_of", beside_the_garment)
    with pytest.raises(InputError, match="did not land on the person"):
        model(scene(0, (400, 600)), shirt(), shirt_mask())


def test_keep_also_holds_for_a_photo_of_the_networks_size(model):
    photo = np.asarray(scene(0, model.size[::-1]))
    model.pipeline.settings = dataclasses.replace(model.settings, old_clothes="keep")
    trace = model.trace(photo, shirt(), shirt_mask())
    far = cv2.dilate(np.uint8(trace.warped_mask[0] > 0.5), np.ones((13, 13))) == 0
    assert far.any()
    assert np.array_equal(trace.picture[far], photo[far])
