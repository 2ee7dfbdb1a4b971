"""The three networks' full-size engines build, and FP16 costs no more than the reference's does."""

import importlib.util
import shutil

import numpy as np
import pytest
from networks import traced
from PIL import Image
from published_outfits import photo, snr, write_seeded
from support import lacking

from metafit.bundle import Bundle
from metafit.bundle.measures import psnr
from metafit.calibration.half import with_half_sums
from metafit.cli import export
from metafit.export.pipeline import optimised
from metafit.models.checkpoint import load_checkpoint
from metafit.pipelines.annotations.labels import network_inputs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_traces")]


@pytest.fixture(scope="module")
def weights(reference_data, tmp_path_factory):
    if not importlib.util.find_spec("tensorrt_rtx"):
        lacking("tensorrt-rtx")
    yield (folder := write_seeded(reference_data, tmp_path_factory.mktemp("seeded")))
    shutil.rmtree(folder)


def built_in_fp16(file, size):
    """A function from pixels to what the graph gives, with no layer returned to FP32."""
    options = ["--backend=tensorrt-rtx", "--gpu=sm_89", "--size={}x{}".format(*size)]
    assert export.main(["build", str(file), *options, f"-o{file.parent / 'b'}"]) == 0
    assert Bundle.open(file.parent / "b").network.precision == "fp16"
    network = load_checkpoint(file).network
    model = optimised(traced(network, size))

    def run(pixels):
        made = with_half_sums(model, network.inputs(pixels), None)
        return {name: tensor[0].numpy() for name, tensor in made.items()}

    return network.signature(size), run


def test_openpose(weights, reference_data):
    _, run = built_in_fp16(weights / "body_pose_model.pth", (256, 192))
    expected = np.load(reference_data / "openpose/expected/000066_0.npz")
    made = run({"photo_pixels": expected["input"].transpose(1, 2, 0)[..., ::-1].copy()})
    scores = {name: snr(made[name], expected[name]) for name in ("fields", "heatmaps")}
    print(scores)
    assert round(scores["fields"]) >= 50
    assert round(scores["heatmaps"]) >= 47


def test_graphonomy(weights, reference_data):
    signature, run = built_in_fp16(weights / "inference.pth", (256, 192))
    scores = run(network_inputs(signature, photo(reference_data, "000066_0")))["scores"]
    stem = reference_data / "graphonomy/expected/000066_0"
    score = snr(scores[:, ::3, ::3], np.load(f"{stem}.npz")["total"])
    alike = np.mean(scores.argmax(0) == Image.open(f"{stem}.png"))
    print(score, alike)
    assert round(score) >= 49
    assert round(alike, 3) >= 0.997


def test_the_generator(weights, reference_data):
    _, run = built_in_fp16(weights / "snapshot.pkl", (512, 320))
    given, expected = (
        np.load(reference_data / f"pasta/expected/full_a_c.{end}") for end in ("npz", "trace.npz")
    )
    pixels = {
        name: given[name].transpose(1, 2, 0)
        for name in ("kept", "skeleton", "parts", "upper", "lower")
    }
    pixels["skin"], pixels["kind"] = np.tile(given["skin"], (2, 1, 1)), [[[given["kind"] / 127.5]]]
    pixels["waist"] = 255 * (np.arange(512) >= given["waist"])[:, None, None]
    for layout, floor in ((expected["layout"], 58), (np.full((512, 512), 255), 46)):
        pixels["given_layout"] = layout[..., None]
        made = run({f"{name}_pixels": np.array(x, np.uint8) for name, x in pixels.items()})
        score = psnr(made["tryon"][:, ::2, ::2], expected["image"])
        changed = np.count_nonzero(made["layout_scores"].argmax(0) != expected["layout"])
        print(score, changed)
        assert round(score) >= floor
        assert changed <= 349
