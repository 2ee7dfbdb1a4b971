import json

import numpy as np
import pytest

from benchmarks.outfits import plain_peaks
from metafit.pipelines.annotations import skeletons

CASES = "one_person two_overlapping nobody missing_joints loose_parts head_joined_by_ear lying"
CASES += " crowd_a crowd_b crowd_c"
PHOTOS = {"000066_0": (256, 192), "016962_0": (256, 192), "odd": (251, 187), "tall": (512, 320)}


@pytest.mark.parametrize("seed", range(4))
def test_the_matrices_find_what_enlarging_and_blurring_do(seed):
    rng = np.random.default_rng(seed)
    size = tuple(rng.integers(150, 260, 2).tolist())
    maps = rng.normal(-0.3, 0.3, (57, 23, -(-round(size[1] * 184 / size[0]) // 8))).astype("f")
    peaks, _ = skeletons.assemble(maps[:19], maps[19:], size)
    assert len(peaks) > 100
    np.testing.assert_allclose(peaks, plain_peaks(maps[:19], size), atol=1e-4)


def test_one_lit_cell_is_one_joint_though_four_pixels_tie():
    heatmaps = np.zeros((19, 23, 15), "f")
    heatmaps[3, 11, 7] = 1
    assert len(skeletons.assemble(heatmaps, np.zeros((38, 23, 15), "f"), (512, 320))[0]) == 1


@pytest.mark.parametrize("case", [*CASES.split(), *PHOTOS])
def test_the_same_people_as_upstream(case, reference_data):
    folder = reference_data / "openpose/expected"
    if case in PHOTOS:
        given = dict(np.load(folder / f"{case}.npz"), size=np.array(PHOTOS[case]))
    else:
        stored = np.load(folder / "synthetic.npz")
        given = {key.partition(".")[2]: stored[key] for key in stored if key.startswith(f"{case}.")}
    maps = given["heatmaps"].astype("f"), given["fields"].astype("f"), tuple(given["size"].tolist())
    peaks, people = skeletons.assemble(*maps)
    np.testing.assert_allclose(peaks, given["peaks"], atol=1e-4)
    assert [person.peaks.tolist() for person in people] == given["people"].tolist()
    assert [person.count for person in people] == given["count"].tolist()
    np.testing.assert_allclose([person.total for person in people], given["total"], atol=1e-3)

    for file in folder.glob(f"{case}_keypoints.json"):
        ours, theirs = map(
            json.loads, (skeletons.keypoints_json(skeletons.decode(*maps)), file.read_text())
        )
        for one, other in zip(ours["people"], theirs["people"], strict=True):
            assert one.pop("pose_keypoints_2d") == pytest.approx(
                other.pop("pose_keypoints_2d"), abs=1e-4
            )
        assert ours == theirs
