"""A client that follows docs/clients.md, with NumPy and OpenCV alone, gets metafit's picture."""

import re
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from drawn_photos import overlap, shirt_mask
from stand_in_search import SIZE, body

from metafit.models.checkpoint import load_checkpoint
from metafit.pipelines.protocol import Prepared
from metafit.pipelines.settings import Settings
from metafit.pipelines.tops.garment import place_garment
from metafit.pipelines.tops.person import frame_person
from metafit.pipelines.tops.pipeline import TopPipeline
from metafit.pipelines.tops.pose import Joint

PAGE = (Path(__file__).parents[2] / "docs/clients.md").read_text()
PROSE, CODE = PAGE.removesuffix("```\n").split("```python\n")


def client(code=CODE):
    exec(code, names := {})
    return names


def joints(pose):
    return pose.both(Joint.LEFT_SHOULDER), pose.both(Joint.LEFT_HIP)


def waves(height, width, period):
    """Colours in which a shift of a fraction of `period` shows."""
    y, x = np.indices((height, width)) * 2 * np.pi / period
    return np.uint8(128 + 90 * np.dstack([np.sin(x), np.sin(y), np.sin(0.3 * (x + y))]))


def mean_error(a, b):
    return np.abs(np.float32(a) - b).mean()


def test_the_text_has_the_numbers_of_the_code():
    def numbers(text):
        return set(re.findall(r"\d+(?:\.\d+)?", text))

    assert numbers(PROSE) == numbers(CODE) - {"8", "32", "128", "255"}  # types and levels


@pytest.mark.parametrize("seed", range(4))
def test_the_frame(seed):
    rng = np.random.default_rng(seed)
    moved = {"LEFT_SHOULDER": (136, 85, 56, 85), "LEFT_HIP": (118, 204, 72, 204)}
    moved = {joint: rng.normal(places, 8) for joint, places in moved.items()}
    pose = body(scale := rng.uniform(0.8, 4), rng.uniform(-40, 200, 2), **moved)
    photo = waves(900, 700, 24 * scale)
    scene = frame_person(photo, pose, SIZE)
    person, corner, zoom = client()["frame_person"](photo, *joints(pose))
    assert [*corner, zoom] == pytest.approx(
        [*scene.to_photo.shift, scene.to_photo.zoom[0]], abs=0.01
    )
    assert mean_error(person, scene.framed) < 1


@pytest.mark.parametrize("size", [(800, 600), (900, 400), (500, 700), (300, 1000)])
def test_the_garments_box(size):
    photo, mask = waves(*size, 120), np.asarray(shirt_mask(4).resize(size[::-1]))
    garment, silhouette, _ = place_garment(photo, mask, SIZE)
    placed, _ = client()["place_garment"](photo, mask)
    box = cv2.boundingRect(np.uint8(placed[..., 3] >= 128))
    assert box == pytest.approx(cv2.boundingRect(silhouette), abs=1)
    assert overlap(placed[..., 3], silhouette) > 0.98
    assert np.median(np.abs(np.int16(placed[..., :3]) - garment)[silhouette[..., 0] > 0]) < 3


@cache
def built_in():
    return load_checkpoint().network


def pictures(old_clothes, corners, code=CODE):
    """Give the photo, metafit's result and the client's, with the built-in model."""
    network, pose = built_in(), body(3, (40, 30))
    network.corners = corners
    figure = cv2.resize(network.probe(SIZE)["person_pixels"], None, fx=3, fy=3)
    photo = cv2.copyMakeBorder(figure, 30, 0, 40, 24, cv2.BORDER_REPLICATE)
    # Its box lands on whole pixels of the frame, so that no rounding hides a fault.
    shirt = shirt_mask(4).crop(shirt_mask(4).getbbox()).resize((3 * 168, 3 * 225), 0)
    garment, mask = waves(768, 576, 60), np.pad(shirt, ((50, 43), (30, 42)))

    scene, (*placed, cloth) = frame_person(photo, pose, SIZE), place_garment(garment, mask, SIZE)
    names = ("person_pixels", "garment_pixels", "mask_pixels")
    made = network.answer(dict(zip(names, (scene.framed, *placed), strict=True)))
    made["picture"] = np.uint8(np.rint(127.5 * (made["tryon"].transpose(1, 2, 0) + 1)).clip(0, 255))
    pipeline = TopPipeline(network.signature(SIZE), corners, Settings(old_clothes=old_clothes), {})
    ours = pipeline.finish([Prepared({}, "person", scene), Prepared({}, "garment", cloth)], made)

    def run(inputs):
        made = network(**{name: torch.from_numpy(x.copy()) for name, x in inputs.items()})
        return {x.name: made[x.name].numpy() for x in network.signature(SIZE).outputs}

    options = {"remove": old_clothes == "remove", "aligned": corners == "aligned"}
    return photo, ours, client(code)["try_on"](run, photo, *joints(pose), garment, mask, **options)


def agreement(photo, ours, theirs):
    """Give the overlap of what the two changed, and their median difference there, in levels."""
    a, b = (np.abs(np.int16(x) - photo).max(2) > 20 for x in (ours, theirs))
    assert a.mean() > 0.1
    return (a & b).sum() / (a | b).sum(), np.median(np.abs(np.int16(ours) - theirs).max(2)[a & b])


@pytest.mark.parametrize(("old_clothes", "corners"), [("keep", "unaligned"), ("remove", "aligned")])
def test_the_picture(old_clothes, corners):
    shared, levels = agreement(*pictures(old_clothes, corners))
    assert shared > 0.9
    assert levels < 4


def test_half_a_pixel_amiss_would_show():
    wrong = CODE.replace("(FRAME - 1) + 0.5", "(FRAME - 1)")
    assert agreement(*pictures("keep", "aligned", wrong))[1] > 4
