"""Joints and labels as other programs write them, and those that fit nobody."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

from metafit import Annotated
from metafit.errors import InputError
from metafit.pipelines.outfits.figures import given_figure, read_annotations

SIZE = 512, 320
# fmt: off
JOINTS = np.array([
    (150, 50), (150, 105), (112, 108), (96, 175), (90, 240), (188, 108), (204, 175), (210, 240),
    (130, 245), (128, 355), (126, 465), (170, 245), (172, 355), (174, 465), (142, 42), (158, 42),
    (132, 47), (168, 47),
])
# fmt: on
JOINTS = np.c_[JOINTS, np.full(18, 0.8)]
BYSTANDER = JOINTS * [0.2, 0.2, 1.2] + [250, 0, 0]
AS_ATR = np.array([0, 1, 2, 14, 3, 4, 7, 4, 9, 6, 11, 17, 5, 11, 14, 15, 12, 13, 9, 10], np.uint8)


def drawn(top=5, bottom=9):
    labels = np.zeros(SIZE, np.uint8)
    for label, path in {14: [5, 6, 7], 15: [2, 3, 4], 16: [11, 12, 13], 17: [8, 9, 10]}.items():
        cv2.polylines(labels, [JOINTS[path, :2].astype(np.int32)], False, label, 22)
    labels[100:230, 110:190], labels[230:330, 110:190], labels[75:100, 140:160] = top, bottom, 10
    cv2.circle(labels, (150, 35), 24, 2, -1)
    return cv2.circle(labels, (150, 52), 22, 13, -1)


def figure(joints=JOINTS, labels=None):
    return given_figure(Annotated(b"", joints, drawn() if labels is None else labels), SIZE, "auto")


def body_25(joints):
    return np.concatenate([joints[:8], [joints[[8, 11]].mean(0)], joints[8:], joints[[13] * 6]])


@pytest.mark.parametrize("key", ["pose_keypoints_2d", "pose_keypoints"])
@pytest.mark.parametrize("form", [np.asarray, body_25, lambda joints: joints / [320, 512, 1]])
@pytest.mark.parametrize("order", [1, -1])
def test_each_of_openposes_forms_gives_the_same_figure(key, form, order, tmp_path):
    people = [{key: form(each).ravel().tolist()} for each in (JOINTS, 0 * JOINTS, BYSTANDER)]
    for folder in ("keypoints", "parsing"):
        (tmp_path / folder).mkdir()
    (tmp_path / "keypoints/me_keypoints.json").write_text(json.dumps({"people": people[::order]}))
    with_bystander = drawn()
    with_bystander[5:95, 268:292] = 5
    Image.fromarray(with_bystander).save(tmp_path / "parsing/me.png")
    made = given_figure(read_annotations(tmp_path, "me.jpg", SIZE), SIZE, "auto")
    assert np.allclose(made.joints, JOINTS)
    assert np.array_equal(made.labels, drawn())


@pytest.mark.parametrize(
    "joints",
    [
        *(JOINTS * [zoom, zoom, 1] for zoom in (0.5, 0.75, 1.25, 2)),
        JOINTS + np.array([96, 0, 0]),
        JOINTS * [1, -1, 1] + [0, 512, 0],
        JOINTS / [160, 256, 1] - [1, 1, 0],
        BYSTANDER,
    ],
)
def test_joints_of_another_size_or_person_are_refused(joints):
    with pytest.raises(InputError, match="joints do not fit its labels") as raised:
        figure(joints)
    assert raised.value.code == "bad_annotations"


def test_another_skeleton_is_refused_with_its_count():
    with pytest.raises(InputError, match=r"18 or 25 joints.* not 51 numbers"):
        figure(JOINTS[1:])


@pytest.mark.parametrize("clothes", [(5, 9), (5, 12), (6, 6), (7, 9)])
@pytest.mark.parametrize("first_row", [0, 85])
def test_atrs_numbering_is_named_whatever_is_worn(clothes, first_row):
    labels, joints = drawn(*clothes), JOINTS * (JOINTS[:, 1:2] > first_row)
    labels[:first_row] = 0
    assert np.array_equal(figure(joints, labels).labels, labels)
    with pytest.raises(InputError, match="ATR's numbering"):
        figure(joints, AS_ATR[labels])


@pytest.mark.parametrize("seed", range(5))
def test_a_scarf_hidden_hands_and_unsteady_joints_are_ordinary(seed):
    labels = drawn()
    labels[52:100][labels[52:100] != 0], labels[220:][np.isin(labels[220:], (14, 15))] = 11, 0
    joints = JOINTS + np.random.default_rng(seed).normal(0, [4, 4, 0], (18, 3))
    assert np.allclose(figure(joints, labels).joints, joints)
