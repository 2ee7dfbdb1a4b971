"""`fit="auto"` with a stand-in for the pose networks: framing, refusals and the composite."""

import dataclasses

import cv2
import numpy as np
import pytest
from drawn_photos import scene, shirt, shirt_mask
from PIL import Image

from metafit import EncodingCache, TryOn
from metafit.errors import InputError
from metafit.images.affine import Affine
from metafit.pipelines.faults import FAULTS
from metafit.pipelines.tops.composite import composite
from metafit.pipelines.tops.garment import place_garment
from metafit.pipelines.tops.person import fault_of, find_person, frame_person
from metafit.pipelines.tops.pose import Body, Joint, PoseFinder

SIZE = (256, 192)
USUAL = {
    Joint.NOSE: (96, 38, 96, 38),
    Joint.LEFT_EAR: (112, 34, 80, 34),
    Joint.LEFT_MOUTH: (102, 50, 90, 50),
    Joint.LEFT_SHOULDER: (136, 85, 56, 85),
    Joint.LEFT_ELBOW: (150, 145, 42, 145),
    Joint.LEFT_WRIST: (155, 200, 37, 200),
    Joint.LEFT_HIP: (118, 204, 72, 204),
}


def body(scale=1.0, corner=(0, 0), **moved):
    """As the networks were trained, in a frame of this scale and corner."""
    joints, mask = np.zeros((39, 2), np.float32), np.zeros(SIZE, np.float32)
    for joint, places in USUAL.items():
        joints[joint : joint + 2] = np.reshape(moved.get(joint.name, places), (2, 2))
    mask[10:, 35:157] = 1
    to_photo = Affine.scaling(scale, corner)
    return Body(joints * scale + np.float32(corner), np.ones(39), 0.9, mask, to_photo)


@pytest.mark.parametrize("seed", range(6))
def test_the_frame_is_found_at_any_scale_and_place(seed):
    rng = np.random.default_rng(seed)
    scale, corner = rng.uniform(0.5, 5), rng.uniform(-20, 300, 2)
    framed = frame_person(np.zeros((1500, 1200, 3), np.uint8), body(scale, corner), SIZE)
    assert framed.to_photo.box(SIZE) == pytest.approx((*corner, 192 * scale, 256 * scale), abs=1)
    assert framed.framed.shape == (*SIZE, 3)
    assert (framed.face[38, 96], framed.face[85, 96], framed.figure[150, 10]) == (1, 0, 0)


@pytest.mark.parametrize(
    ("bodies", "words"),
    [
        ([body(), body(0.9, (300, 0))], "more than one person"),
        ([body(), body(0.4, (300, 0))], None),
        ([body(corner=(0, -60))], None),  # cut off at the chin
        ([body(corner=(0, -110))], "not all in it"),
        ([body(corner=(0, 250))], "not all in it"),
        ([body(LEFT_HIP=(210, 150, 170, 170))], "bent over"),
        ([body(LEFT_SHOULDER=(106, 85, 86, 85))], "from the side"),
        ([body(LEFT_SHOULDER=(56, 85, 136, 85))], "from behind"),
        ([body(0.1)], "too small"),
    ],
)
def test_what_cannot_work_is_named(bodies, words):
    fault = fault_of(bodies, (400, 600))
    assert fault is None if words is None else words in FAULTS[fault]


@pytest.mark.parametrize(
    ("columns", "colour", "found"),
    [
        ((80, 112), (225, 175, 150), True),
        ((80, 112), (90, 58, 42), True),
        ((80, 112), (70, 90, 160), False),  # a collar
        ((93, 99), (225, 175, 150), False),  # a wooden hanger
        ((10, 42), (225, 175, 150), False),  # a raised arm
        ((0, 192), (225, 175, 150), False),  # a wall
    ],
)
def test_a_body_without_a_face_needs_a_neck_that_fits_it(columns, colour, found, monkeypatch):
    headless, photo = body(corner=(0, -60)), np.full((196, 192, 3), 240, np.uint8)
    photo[:20, slice(*columns)] = colour
    monkeypatch.setattr(PoseFinder, "_search", lambda *_: [])
    monkeypatch.setattr(PoseFinder, "_body", lambda *_: headless)
    assert find_person(photo, PoseFinder(None, None)) is (headless if found else None)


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
    return photo, composite(person, cloth, made, corners), on_cloth >= 128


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


class Finder:
    def __init__(self, *bodies):
        self.bodies, self.looks = list(bodies), 0

    def find(self, photo):
        self.looks += 1
        return self.bodies if photo.shape[0] > photo.shape[1] * 1.4 else []

    def look_again(self, photo):
        return []

    below_necks = look_again


@pytest.fixture
def model(bundle):
    """It finds a person in any tall photo."""
    with TryOn.load(bundle) as model:
        model.pipeline.finder = Finder(body(1.5, (50, 40)))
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
    assert model.pipeline.finder.looks == 0
    assert model(photo, shirt(), shirt_mask()).size == photo.size


def test_swapped_photos_are_refused(model):
    with pytest.raises(InputError, match=r"person photo: nobody was found.*swapped"):
        model.prepare_person(shirt())
    worn = Image.new("RGB", (shirt().width, 2 * shirt().height), "white")
    worn.paste(shirt())
    with pytest.raises(InputError, match=r"garment photo: it shows a person"):
        model.prepare_garment(worn)
