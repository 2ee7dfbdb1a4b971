"""`model.stream` on filmed stand-ins, with networks whose answers shake as real ones do."""

import gc
import weakref
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import cv2
import numpy as np
import pytest
from drawn_photos import scene, shirt, shirt_mask
from stand_in_search import NETWORKS, StandInSearch, body

from metafit import TryOn
from metafit.errors import BackendError, BundleError, InputError
from metafit.pipelines.streams import following

RED, BLUE = (250, 0, 0), (0, 0, 250)
SIDEWAYS = {"LEFT_SHOULDER": (106, 85, 86, 85)}
WALL = np.asarray(scene(3, (400, 300))) // 4 + 100
BODIES, RUNS = {}, Counter()  # by a frame's checksum; by what ran


def figure(seed, level):
    """A figure in the usual frame, as RGBA. Grey blotches give optical flow something to follow."""
    blotches = np.random.default_rng(seed).integers(level, level + 70, (32, 24), np.uint8)
    grey = cv2.resize(blotches, (192, 256))
    return np.dstack([grey, grey, grey, np.uint8(255 * body().mask)])


CUSTOMER, OTHER = figure(0, 40), figure(1, 170)


def filmed(x=100.0, scale=1.0, *, seed=0, other=None, hand=None, **pose):
    """A noisy frame of the customer at `x`, perhaps behind someone else or a green hand."""
    rng, frame, bodies = np.random.default_rng(seed), WALL.copy(), []
    for looks, left in ((CUSTOMER, x), (OTHER, other)):
        if left is not None:
            placed = cv2.warpAffine(
                looks, np.float32([[scale, 0, left], [0, scale, 20]]), (400, 300)
            )
            cv2.copyTo(placed[..., :3].copy(), np.uint8(placed[..., 3] == 255), frame)
            bodies.append(body(scale * rng.normal(1, 0.005), rng.normal((left, 20), 1.5), **pose))
    if hand:
        cv2.circle(frame, (hand, 170), 16, (0, 220, 0), cv2.FILLED)
    frame += rng.integers(0, 4, frame.shape, np.uint8)
    BODIES[zlib.crc32(frame)] = bodies
    return frame


class FilmSearch(StandInSearch):
    def __init__(self, networks, frame):
        super().__init__(frame, BODIES.get(zlib.crc32(frame), []), networks=networks)

    def by_faces(self, view=None):
        RUNS["detector"] += 1
        return super().by_faces(view)

    def by_crop(self, hips, above, face=0):
        """Answer as the real network does: with whoever is in front there."""
        near = [b for b in self.bodies if abs(b.joints[33] - hips).max() < 45]
        return near[-1] if near else replace(body(), presence=0)


def shaky_network(items, wanted):
    """Lay the garment on the torso, give or take a pixel, and behind anything green."""
    RUNS["network"] += 1
    [picture] = items[0][0].tensors.values()
    shake = np.random.default_rng(zlib.crc32(picture)).normal(0, 0.015, (2, 1, 1))
    y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in picture.shape[:2]), indexing="ij")
    flow = np.float32(shake + np.stack([1.2 * x, 1.6 * y - 0.25]))
    on_mask = np.float32(abs(flow).max(0, keepdims=True) < 0.8)
    blend = on_mask * (picture[..., 1] < picture[..., 0] + 60.0)
    return [{"picture": picture, "flow": flow, "warped_mask": on_mask, "blend_mask": blend}]


@pytest.fixture(scope="module")
def loaded(bundle):
    with TryOn.load(bundle) as model:
        model.pipeline.finder = NETWORKS
        yield model


@pytest.fixture(scope="module")
def tops(loaded):
    return [loaded.encode_garment(shirt(colour, scale=2), shirt_mask(2)) for colour in (RED, BLUE)]


@pytest.fixture
def model(loaded, tops, monkeypatch):
    RUNS.clear()
    monkeypatch.setattr(following, "Search", FilmSearch)
    monkeypatch.setattr(loaded.session, "run", shaky_network)
    monkeypatch.setattr(loaded.pipeline, "layers", without_shading(loaded.pipeline.layers))
    return loaded


def without_shading(layers):
    """The stand-in's picture lacks the top, so its shading would bleach the cloth."""

    def plain(*arguments):
        made = layers(*arguments)
        return made._replace(shading=0 * made.shading)

    return plain


def play(model, top, frames, times=None):
    """Give the results, the opacities and the problems' codes."""
    with model.stream(top) as dress:
        steps = zip(frames, times or [n / 30 for n in range(len(frames))], strict=True)
        seen = [(dress(*x), dress.opacity, dress.problem and dress.problem.code) for x in steps]
    return map(list, zip(*seen, strict=True))


def redness(result):
    return cv2.subtract(result[..., 0], result[..., 1]).clip(60, 240) / 180 - 1 / 3


def middle(result):
    moments = cv2.moments(redness(result))
    return np.array([moments["m10"], moments["m01"]]) / moments["m00"]


def test_a_still_person_is_steady_and_seldom_costs_a_network_run(model, tops):
    frames = [filmed(seed=n) for n in range(32)]
    results, opacities, _ = play(model, tops[0], frames)
    assert opacities == [1] * 32
    assert (RUNS["detector"], RUNS["network"]) == (1, 2)
    single = [next(play(model, tops[0], [frame]))[0] for frame in frames[:8]]
    ours, theirs = (
        [abs(middle(a) - middle(b)).max() for a, b in pairwise(x)] for x in (results, single)
    )
    assert max(ours) < 0.25 * np.mean(theirs)


def test_the_top_follows_fractions_of_a_pixel_a_zoom_and_a_sudden_step(model, tops):
    path = [(100 + 0.3 * n + 25 * (n > 7), 1 - 0.008 * n) for n in range(12)]
    results, *_ = play(model, tops[0], [filmed(*at, seed=n) for n, at in enumerate(path)])
    on_body = [(middle(r) - (x, 20)) / scale for r, (x, scale) in zip(results, path, strict=True)]
    assert abs(np.array(on_body) - on_body[0]).max() < 1
    assert RUNS["detector"] == 1


def test_the_top_leans_with_the_person(model, tops):
    turns = [cv2.getRotationMatrix2D((196, 170), 1.5 * n, 1) for n in range(6)]
    frames = [cv2.warpAffine(filmed(seed=n), turn, (400, 300)) for n, turn in enumerate(turns)]
    BODIES.update({zlib.crc32(frame): [body(1, (100, 20))] for frame in frames})
    first, *_, last = map(redness, next(play(model, tops[0], frames)))
    assert abs(cv2.warpAffine(first, turns[-1], (400, 300)) - last).sum() < 0.04 * first.sum()


def test_a_hand_stays_in_front_and_leaves_no_trail(model, tops):
    places = range(145, 223, 7)
    results, *_ = play(model, tops[0], [filmed(hand=x, seed=x) for x in places])
    assert RUNS["network"] < 0.6 * len(places)
    for x, result in list(zip(places, results, strict=True))[8:]:
        assert redness(result)[164:176, x - 6 : x + 6].mean() < 0.15
        assert redness(result)[164:176, x - 31 : x - 25].mean() > 0.85


def test_a_hand_too_quick_for_optical_flow_stays_in_front(model, tops):
    places = [170, 225] * 3
    results, *_ = play(model, tops[0], [filmed(hand=x, seed=n) for n, x in enumerate(places)])
    for x, result in zip(places, results, strict=True):
        assert redness(result)[164:176, x - 6 : x + 6].mean() < 0.15
        assert redness(result)[164:176, 389 - x : 401 - x].mean() > 0.85


def test_a_few_doubtful_frames_do_not_show(model, tops):
    frames = [filmed(seed=n, **(SIDEWAYS if 0 < n < 3 else {})) for n in range(5)]
    _, opacities, problems = play(model, tops[0], frames, [0, 0.51, 0.55, 0.8, 0.85])
    assert (opacities, problems) == ([1] * 5, [None] * 5)


def test_it_fades_when_the_person_turns_says_why_and_picks_them_up(model, tops):
    frames = [filmed(seed=n, **(SIDEWAYS if 0 < n < 15 else {})) for n in range(40)]
    results, opacities, problems = play(model, tops[0], frames, [n / 10 for n in range(40)])
    assert 0 < opacities[10] < 1
    assert (opacities[14], problems[10], problems[14]) == (0, "side_view", "side_view")
    assert np.array_equal(results[14], frames[14])
    assert (opacities[-1], problems[-1]) == (1, None)
    assert abs(np.diff(opacities)).max() < 0.5


def test_nothing_outlasts_a_cut(model, tops):
    frames = [filmed(), filmed(x=10), filmed(x=None), filmed(x=10, seed=1)]
    results, opacities, problems = play(model, tops[0], frames)
    assert middle(results[0])[0] - middle(results[1])[0] == pytest.approx(90, abs=3)
    assert np.array_equal(results[2], frames[2])
    assert (opacities, problems) == ([1, 1, 0, 1], [None, None, "no_person", None])


def test_a_bystander_changes_nothing_and_one_in_front_does_not_keep_the_top(model, tops):
    frames = [filmed(other=max(-45, 260 - 10 * n) if n else None, seed=n) for n in range(50)]
    results, opacities, problems = play(model, tops[0], frames, [n / 15 for n in range(50)])
    assert opacities[:7] == [1] * 7
    assert {"several_people", "person_unclear"} & {*problems}
    assert all(abs(middle(r)[0] - 196) < 30 for r in results if redness(r).max() > 0.5)
    assert opacities[-1] == 1


def test_a_change_of_light_is_not_taken_for_someone_else(model, tops):
    gains = [*np.linspace(1, 1.4, 8), 1, 0.6, 0.3]
    frames = [np.uint8(filmed(seed=n) * gain) for n, gain in enumerate(gains)]
    BODIES.update({zlib.crc32(frame): [body(1, (100, 20))] for frame in frames})
    assert list(play(model, tops[0], frames))[1] == [1] * 11


def test_an_empty_room_is_seldom_searched(model, tops):
    frames = [np.roll(WALL, 9 * n, 1) for n in range(55)]
    play(model, tops[0], frames[:1])
    one_search = RUNS["detector"]
    *_, problems = play(model, tops[0], frames)
    assert (RUNS["detector"], RUNS["network"]) == (2 * one_search, 0)
    assert problems == ["no_person"] * 55


def test_the_garment_changes_at_once_unless_it_is_refused(model, tops):
    with model.stream(tops[0]) as dress:
        assert dress(filmed(), 0)[170, 196] == pytest.approx(RED, abs=20)
        dress.change(tops[1])
        with pytest.raises(InputError, match="garment photo"):
            dress.change(b"no picture")
        assert dress(filmed(), 0.01)[170, 196] == pytest.approx(BLUE, abs=20)


@pytest.mark.parametrize("times", [[5, 5, 5], [9, 3, -1], [0, 1e-9, 1e12]])
def test_any_order_of_times_will_do(model, tops, times):
    assert list(play(model, tops[0], [filmed(seed=n) for n in range(3)], times))[1] == [1, 1, 1]


def test_frames_may_be_any_array_of_any_size_and_are_not_kept(model, tops):
    frames = [filmed(100 + 2 * n, seed=n) for n in range(3)]
    expected, *_ = play(model, tops[0], frames)
    buffer = np.zeros((300, 400, 4), np.uint8)
    with model.stream(tops[0]) as dress:
        for number, frame in enumerate(frames):
            view = buffer[..., 2::-1]
            view[...] = frame
            view.flags.writeable = False
            assert np.array_equal(dress(view, number / 30), expected[number])
            assert np.array_equal(view, frame)
        assert redness(dress(cv2.resize(frames[2], (200, 150)), 0.1))[85, 100] > 0.9
        for size in ((1, 1), (3, 900), (400, 300)):
            plain = np.zeros((*size, 3), np.uint8)
            assert dress(plain, 1) is not plain
            held = weakref.ref(plain)
            del plain
            gc.collect(0)
            assert held() is None


@pytest.mark.parametrize(
    ("frame", "seconds"),
    [(WALL / 255, 0), (WALL[..., 0], 0), (WALL[:0], 0), ("a.jpg", 0), (WALL, None), (WALL, np.nan)],
)
def test_what_is_no_frame_or_time_is_refused(model, tops, frame, seconds):
    with model.stream(tops[0]) as dress, pytest.raises(InputError, match="a frame"):
        dress(frame, seconds)


def test_streams_share_a_model_and_nothing_else(loaded, tops, monkeypatch):
    monkeypatch.setattr(following, "Search", FilmSearch)
    clips = [[filmed(x + 3 * n, seed=n) for n in range(3)] for x in (40, 150)]

    def results(top, clip):
        return np.array(next(play(loaded, top, clip, [0, 1, 2])))

    loaded.encodings.clear()
    alone = list(map(results, tops, clips))
    with ThreadPoolExecutor(2) as pool:
        for one, other, clip in zip(alone, pool.map(results, tops, clips), clips, strict=True):
            assert np.abs(np.int16(one) - other).mean() < 0.01 < np.abs(np.int16(one) - clip).mean()
    assert loaded.encodings.bytes == 0


def test_a_closed_stream_or_model_says_so(model, tops, monkeypatch):
    closed, left_open = model.stream(tops[0]), model.stream(tops[0])
    closed.close()
    with pytest.raises(BackendError, match="stream is closed"):
        closed(WALL, 0)
    monkeypatch.setattr(model.session, "_backend", None)
    with left_open, pytest.raises(BackendError, match="model is closed"):
        left_open(WALL, 0)


def test_a_bundle_that_finds_nobody_refuses_video(model, monkeypatch):
    assert model.can_stream
    monkeypatch.setattr(model.pipeline, "finder", None)
    assert not model.can_stream
    with pytest.raises(BundleError, match="video needs the pose networks"):
        model.stream(shirt())
