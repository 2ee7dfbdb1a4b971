"""PASTA-GAN++'s steps on the host, without a network."""

import json

import numpy as np
import pytest
from outfit_networks import annotations_of, person
from PIL import Image

from metafit import Annotated
from metafit.errors import InputError
from metafit.images.placement import Placement
from metafit.pipelines.outfits import patches
from metafit.pipelines.outfits.pairing import garment_inputs
from metafit.pipelines.outfits.pipeline import OutfitPipeline
from metafit.pipelines.outfits.wearer import Wearer, polygon
from metafit.pipelines.settings import Settings


def demo_wearer(demo, name, sleeves):
    def file(pattern):
        return next(
            path for stem in (name, name[0]) if (path := demo / pattern.format(stem)).exists()
        )

    joints = json.loads(file("keypoints/{}_keypoints.json").read_text())["people"][0]
    photo, labels = (np.array(Image.open(file(p))) for p in ("image/{}.jpg", "parsing/{}.png"))
    if sleeves := sleeves and name == "c":
        blue = np.array(Image.open(file("garment_parsing/{}.png")).convert("RGB"))[..., 2]
    joints, labels = np.reshape(joints["pose_keypoints_2d"], (18, 3)), np.atleast_3d(labels)[..., 0]
    return Wearer(
        photo, joints, labels, np.isin(blue, (10, 11)).view(np.uint8) if sleeves else None
    )


def test_all_of_the_authors_preparations_bit_for_bit(reference_data):
    cases = [f for f in reference_data.glob("pasta/expected/*.npz") if "trace" not in f.name]
    assert len(cases) == 23
    for file in cases:
        (mode, *names), expected = file.stem.split("_"), np.load(file)
        me, donor = (demo_wearer(reference_data / "pasta/demo", n, names[2:]) for n in names[:2])
        made = garment_inputs(me, donor, mode) | {
            "kept_pixels": me.kept,
            "skeleton_pixels": me.skeleton,
        }
        for name in ("parts", "kept", "skeleton", "upper", "lower"):
            assert np.array_equal(made[f"{name}_pixels"].transpose(2, 0, 1), expected[name]), file
        assert np.array_equal(me.skin.mean((0, 1)), expected["skin"])
        assert made["kind_pixels"].item() * 127.5 == expected["kind"]
        assert np.count_nonzero(made["waist_pixels"] == 0) == expected["waist"]


@pytest.mark.parametrize("seed", range(8))
def test_any_joints_give_inputs_and_pasting_within_bounds_loses_nothing(seed, monkeypatch):
    rng = np.random.default_rng(seed)

    def wearer():
        joints = rng.uniform([-40, -40, 0], [360, 550, 1], (18, 3))
        joints[rng.integers(18)] = joints[rng.integers(18)]
        labels = rng.choice([5, 5, 6, 9, 12, 13, 14, 15], (4, 4)).astype(np.uint8)
        return Wearer(np.array(person(seed)), joints, labels.repeat(128, 0).repeat(80, 1))

    me, donor, mode = wearer(), wearer(), ("full", "upper", "lower")[seed % 3]
    made = garment_inputs(me, donor, mode)
    assert me.kept.shape == me.skeleton.shape == made["upper_pixels"].shape == (512, 512, 3)
    monkeypatch.setattr(patches, "_bounds", lambda _: (slice(0, 512),) * 2)
    np.testing.assert_equal(garment_inputs(me, donor, mode), made)


@pytest.mark.parametrize("seed", range(4))
def test_a_patch_is_read_at_the_nearest_32nd_and_rounded_up_from_a_half(seed):
    rng = np.random.default_rng(seed)
    image = rng.integers(0, 256, (512, 512, 4), np.uint8)
    matrix = (
        np.eye(3)
        + rng.normal(0, [[0.5, 0.5, 30], [0.5, 0.5, 30], [1e-3, 1e-3, 0]])
        + [[0, 0, 99]] * np.c_[[1, 1, 0]]
    )
    x, y, depth = np.tensordot(matrix, [*np.indices((128, 128))[::-1], np.ones((128, 128))], 1)
    (left, across), (top, down) = (
        np.divmod(np.rint(32 * n / depth).astype(int), 32) for n in (x, y)
    )
    padded, total = np.pad(image.astype(int), [(0, 1), (0, 1), (0, 0)]), 512
    for row, weight in ((top, 32 - down), (top + 1, down)):
        for column, share in ((left, 32 - across), (left + 1, across)):
            total += padded[row.clip(-1, 512), column.clip(-1, 512)] * (weight * share)[..., None]
    assert np.array_equal(patches.cut(image, {0: matrix}, [0])[0], total // 1024)


def test_a_polygon_holds_the_pixels_whose_centres_it_does():
    expected = np.zeros((512, 512), np.uint8)
    expected[:40, 10:31] = 255
    assert np.array_equal(
        polygon(np.array([[10.2, -9], [30.8, -9], [30.8, 40], [10.2, 40]])), expected
    )


@pytest.mark.parametrize("fit", ["pad", "crop", "stretch"])
def test_pixels_labels_and_joints_are_placed_alike(fit):
    labels = np.zeros((700, 900), np.uint8)
    labels[300:360, 420:500] = 1
    placement = Placement.fitting((700, 900), (512, 320), fit)
    joints = placement.joints(np.array([[459.5, 329.5, 1], [0, 0, 0]]))
    picture = placement.picture(Image.fromarray(255 * labels).convert("RGB").reduce(2), 0)
    for moved in (picture[..., 0] > 127, placement.labels(labels)):
        assert np.argwhere(moved).mean(0)[::-1] == pytest.approx(joints[0, :2], abs=0.51)
    assert np.allclose(placement.inverse().joints(joints), [[459.5, 329.5, 1], [0, 0, 0]])


PIPELINE = OutfitPipeline(None, "aligned", Settings(), {})


def prepared(role="person", mode="full", labelled=None, moved=None, stripe=0, **drawn):
    photo = person(**drawn)
    joints, labels = annotations_of(photo)
    for old, new in (labelled or {}).items():
        labels[labels == old] = new
    labels[-10:] = stripe
    joints = moved(joints) if moved else joints
    return PIPELINE.prepare(role, Annotated(photo, joints, labels), None, mode)


def coinciding(joints):
    joints[11] = joints[8]
    return joints


DRESS = {5: 6, 9: 6}


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"face": False}, "no_face"),
        ({"moved": lambda joints: []}, "no_person"),
        ({"moved": lambda joints: joints * (np.arange(18) != 8)[:, None]}, "torso_cut_off"),
        ({"moved": coinciding}, "torso_cut_off"),
        ({"moved": lambda joints: [np.ones((18, 1)) * [9, 9, 1] + joints] * 2}, "several_people"),
        ({"moved": lambda joints: np.ones((17, 3))}, "bad_annotations"),
        ({"moved": lambda joints: joints * np.nan}, "bad_annotations"),
        ({"labelled": {5: 255}}, "bad_annotations"),
        ({"role": "garment", "mode": "upper", "top": False}, "not_in_photo"),
        ({"role": "garment", "mode": "lower", "labelled": {9: 16}}, "not_in_photo"),
        ({"role": "garment", "mode": "full", "labelled": {9: 16}}, "not_in_photo"),
        ({"role": "garment", "mode": "lower", "labelled": DRESS}, "not_in_photo"),
    ],
)
def test_each_fault_of_a_photo_is_refused(options, code):
    with pytest.raises(InputError, match=f"^{options.get('role', 'person')} photo: ") as raised:
        prepared(**options)
    assert raised.value.code == code


def test_a_pair_that_would_lack_the_garment_is_refused():
    def item(*pair):
        return PIPELINE.feeds(pair)[1].tensors

    assert item(prepared(), prepared("garment", labelled=DRESS))["kind_pixels"] == 2
    with pytest.raises(InputError, match="the person wears a dress"):
        item(prepared(labelled=DRESS), prepared("garment", "lower"))
    with pytest.raises(InputError, match="none of the garment lands"):
        item(prepared(), prepared("garment", "upper", labelled={5: 14}, stripe=5))


def test_someone_in_the_background_is_left_out():
    joints, labels = annotations_of(person())
    other, with_other = np.zeros((18, 3)), labels.copy()
    other[:4], with_other[10:60, 10:40] = [[20, 15, 1], [20, 25, 1], [12, 30, 1], [12, 50, 1]], 13
    given = Annotated(person(), [joints, other], with_other)
    assert np.array_equal(
        PIPELINE.prepare("person", given, None, "full").record.wearer.labels, labels
    )


def test_another_size_is_framed_by_the_labels_box():
    joints, labels = annotations_of(person())
    scene, large = Image.new("RGB", (1900, 1300), "white"), np.zeros((1300, 1900), np.uint8)
    scene.paste(person().resize((640, 1024)), (1100, 200))
    large[200:1224, 1100:1740] = labels.repeat(2, 0).repeat(2, 1)
    large[600:640, 20:60] = 5  # a bag
    given = Annotated(scene, joints * [2, 2, 1] + [1100, 200, 0], large)
    wearer = PIPELINE.prepare("person", given, None, "full").record.wearer
    rows, columns = np.nonzero(wearer.labels)
    assert (rows.min(), rows.max(), columns.min() + columns.max()) == (6, 505, 319)
    assert (wearer.labels == annotations_of(wearer.photo)[1]).mean() > 0.99
    assert wearer.labels[round(wearer.joints[1, 1]), round(wearer.joints[1, 0]) - 96] == 13
    assert not wearer.joints[0, 1:].any()
    large[430:780, 1280:1560] = 5  # under the joints' marks too
    with pytest.raises(InputError, match="from head to foot"):
        PIPELINE.prepare(
            "person", Annotated(np.array(scene)[:850], given.joints, large[:850]), None, "full"
        )


def test_a_speck_of_trousers_leaves_a_dress_a_dress():
    joints, labels = annotations_of(person())
    labels[np.isin(labels, (5, 9))], labels[400, 150:160] = 6, 9
    donor = PIPELINE.prepare("garment", Annotated(person(), joints, labels), None, "full")
    assert donor.record.wearer.clothes.kind == "dress"
