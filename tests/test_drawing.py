from dataclasses import asdict

import numpy as np
import pytest

from tools.drawing.canvas import COLUMNS, ROWS, look_up
from tools.drawing.sample import draw_sample
from tools.training import warp


@pytest.fixture(scope="module")
def samples():
    return [draw_sample(7, number) for number in range(24)]


def warped(picture, flow):
    return look_up(picture, (flow + np.dstack([COLUMNS, ROWS])).astype(np.float32))


def test_a_seed_fixes_the_drawing(samples):
    np.testing.assert_equal(asdict(draw_sample(7, 0)), asdict(samples[0]))
    assert len({sample.person.tobytes() for sample in samples}) == len(samples)


def test_the_flow_takes_the_worn_top_to_the_garment(samples):
    for sample in samples:
        assert np.isfinite(sample.flow).all()
        assert (warped(sample.mask, sample.flow)[sample.worn == 255] > 127).mean() > 0.9


def test_the_flow_lines_up_the_print(samples):
    def mismatch(shift):
        errors = []
        for sample in samples:
            error = warped(sample.garment, sample.flow + shift).astype(float) - sample.target
            errors.append(error[(sample.torso == 255) & (sample.uncovered == 0)].var())
        return np.mean(errors)

    aligned = mismatch([0, 0])
    for shift in ([2, 0], [-2, 0], [0, 2], [0, -2]):
        assert aligned < mismatch(shift)
    assert aligned < mismatch([5, 5]) / 3


def test_only_the_top_changes(samples):
    for sample in samples:
        changed = np.abs(sample.person.astype(int) - sample.target).max(2) > 20
        assert changed.any()
        assert changed[:8].mean() < 0.1


@pytest.mark.parametrize("seed", range(6))
def test_mirroring_and_shifting_keep_the_flow_true(seed):
    *_, answers, shape = warp._varied(np.random.default_rng(seed), warp._example(7, 0, seed))
    rows, columns = np.indices(answers.shape[:2], np.float32)
    landed = look_up(shape, answers[..., :2] / 2 + np.dstack([columns, rows]))[..., 0]
    assert landed[answers[..., 3] == 1].mean() > 0.985
