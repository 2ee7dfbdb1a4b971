"""Keeping or removing the old clothes, and the top's edges, with a made-up network's outputs."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from stand_in_search import body
from support import changed

from metafit.bundle import Bundle
from metafit.errors import InputError
from metafit.images.affine import Affine
from metafit.models.checkpoint import load_checkpoint
from metafit.pipelines.settings import Settings
from metafit.pipelines.tops.composite import composite
from metafit.pipelines.tops.garment import place_garment
from metafit.pipelines.tops.layers import layers_of
from metafit.pipelines.tops.person import Scene, frame_person
from metafit.pipelines.tops.pipeline import TopPipeline

SIZE = (256, 192)
OLD, NEW, SKIN, WALL, SKIRT = (200, 0, 0), (0, 0, 200), (220, 170, 140), (90, 90, 90), (0, 140, 0)


def dressed(old_clothes, *, hem=200, hidden=np.s_[:0], worn=(), painted=(), pose=None):
    """The photo and the result, at the frame's scale. The old top is 2 pixels wider on the left."""
    photo = np.full((300, 192, 3), WALL, np.uint8)
    photo[80:200, 58:132], photo[200:, 50:150] = OLD, SKIRT
    for where, colour in worn:
        photo[where] = colour
    figure, arms, face = np.zeros((3, *SIZE), np.float32)
    figure[60:, 20:172], arms[90:, 130:166], face[10:60, 80:112] = 1, 1, 1
    scene = Scene(photo, Affine.scaling(1), photo[:256].copy(), figure, arms, face)
    if pose:
        scene = frame_person(photo, pose, SIZE, scene.to_photo)
    mask = np.full((225, 179), 255, np.uint8)
    _, silhouette, cloth = place_garment(np.full((225, 179, 3), NEW, np.uint8), mask, SIZE)
    y, x = np.indices(SIZE, np.float32) + 0.5
    places = np.float32([6 + (x - 60) * 179 / 72, 11 + (y - 80) * 225 / (hem - 80)]) - 0.5
    on_mask = cv2.remap(silhouette, *places, cv2.INTER_NEAREST) > 0
    blend, picture = np.float32(on_mask), scene.framed.copy()
    blend[hidden], picture[80:200, 58:60] = 0, WALL
    picture[blend > 0] = NEW
    for where, colour in painted:
        picture[where] = colour
    flow = 2 * places / np.float32([[[191]], [[255]]]) - 1
    made = {"picture": picture, "flow": flow, "blend_mask": blend[None]}
    made["warped_mask"] = np.float32(on_mask[None])
    layers = layers_of(scene, cloth, made, "aligned", old_clothes)
    return photo, composite(photo, scene.to_photo, cloth, layers)


def is_about(pixels, colour):
    return np.abs(np.int16(pixels) - colour).max() < 30


def test_keep_paints_nothing_and_remove_bares_the_arm():
    arm = np.s_[90:240, 132:156]
    options = {"worn": [(arm, OLD)], "painted": [(arm, SKIN)]}
    photo, kept = dressed("keep", **options)
    assert np.array_equal(kept[:, 140:], photo[:, 140:])
    assert is_about(kept[100:190, 65:125], NEW)
    assert is_about(dressed("remove", **options)[1][100:235, 140:152], SKIN)


def test_keep_covers_a_rim_of_the_old_top():
    assert is_about(dressed("keep")[1][100:180, 58], NEW)


@pytest.mark.parametrize(
    ("hidden", "colour", "stays"),
    [
        (np.s_[130:150, 85:105], SKIN, False),  # a hole in the middle
        (np.s_[80:120, 85:105], SKIN, False),  # a low neckline
        (np.s_[150:170, 100:132], OLD, False),  # doubt at the side, over the old top
        (np.s_[150:170, 100:132], SKIN, True),  # a forearm
        (np.s_[80:120, 60:76], (60, 40, 20), True),  # hair
    ],
)
def test_keep_leaves_only_hair_and_forearms_in_front(hidden, colour, stays):
    _, result = dressed("keep", hidden=hidden, worn=[(hidden, colour)])
    assert is_about(result[hidden][6:-6, 6:-6], colour if stays else NEW)


@pytest.mark.parametrize(("sleeve", "is_seen"), [(SKIN, True), (OLD, True), (OLD, False)])
def test_keep_leaves_a_raised_forearm_in_front_though_the_network_misses_it(sleeve, is_seen):
    forearm, hand = np.s_[137:154, 105:150], np.s_[137:154, 85:105]
    pose = body(LEFT_WRIST=(105, 145, 37, 200), LEFT_FINGERS=(90, 145, 35, 218))
    pose = replace(pose, sees_wrists=(is_seen, True))
    _, result = dressed("keep", worn=[(forearm, sleeve), (hand, SKIN)], pose=pose)
    assert is_about(result[141:150, 90:100], SKIN if is_seen else NEW)
    assert is_about(result[141:150, 110:130], sleeve if is_seen else NEW)
    assert is_about(result[np.r_[100:132, 159:190], 65:125], NEW)


@pytest.mark.parametrize("old_clothes", ["keep", "remove"])
def test_a_top_that_runs_out_of_the_frame_ends_before_its_edge(old_clothes):
    photo, result = dressed(old_clothes, hem=280)
    assert is_about(result[240, 70:120], NEW)
    assert np.array_equal(result[255:], photo[255:])


def test_remove_leaves_a_skirt_beside_an_arm_alone():
    photo, result = dressed("remove", painted=[(np.s_[195:240, 128:138], WALL)])
    assert np.array_equal(result[212:, :139], photo[212:, :139])


@pytest.mark.parametrize(
    "above", [np.s_[10:110, 148:153], np.s_[20:100, 115:185]], ids=["hook", "hood"]
)
def test_a_top_is_placed_by_its_shoulders(above):
    mask, photo = np.zeros((400, 300), np.uint8), np.zeros((400, 300, 3), np.uint8)
    mask[100:380, 60:240], mask[100:110, 130:170] = 255, 0
    plain = place_garment(photo, mask, SIZE)[1]
    mask[above] = 255
    placed = place_garment(photo, mask, SIZE)[1]
    assert 0 <= placed[:, 45].argmax() - plain[:, 45].argmax() <= 9
    assert placed[:14, 96].any() == (above[1].stop > 160)  # A hood leaves a collar.


def test_only_the_built_in_model_keeps_them_by_default(bundle, checkpoint_of):
    assert load_checkpoint().old_clothes == "keep"
    assert load_checkpoint(checkpoint_of("pfafn-lite")).old_clothes == "remove"
    plain = changed(Bundle.open(bundle), old_clothes="keep")
    posed = changed(plain)
    posed.manifest.networks.update(dict.fromkeys(TopPipeline.helper_jobs))
    chosen = [Settings(), Settings("pad"), Settings(old_clothes="remove")]
    settled = [TopPipeline.settled(settings, posed).old_clothes for settings in chosen]
    assert settled == ["keep", "remove", "remove"]
    with pytest.raises(InputError, match="needs the fit auto"):
        TopPipeline.settled(Settings("pad", old_clothes="keep"), posed)
