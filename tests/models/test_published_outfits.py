"""OpenPose, Graphonomy and PASTA-GAN++ at full size, against their authors' outputs."""

import shutil

import numpy as np
import pytest
from PIL import Image
from published_outfits import photo, snr, write_seeded

from metafit import BodyParser, JointFinder, TryOn
from metafit.cli import export
from metafit.models.checkpoint import load_checkpoint
from metafit.pipelines.annotations import joints
from metafit.pipelines.annotations.labels import network_inputs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def weights(reference_data, tmp_path_factory):
    yield (folder := write_seeded(reference_data, tmp_path_factory.mktemp("seeded")))
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def pipeline(weights):
    helpers = [f"--pose={weights}/body_pose_model.pth", f"--parser={weights}/inference.pth"]
    assert (
        export.main(
            ["build", f"{weights}/snapshot.pkl", *helpers, "--target=cpu", f"-o{weights}/b"]
        )
        == 0
    )
    return weights / "b"


def in_float64(network, pixels):
    """PyTorch's FP32 rounds differently on each processor; float64 is the same on all."""
    made = network.double()(*(tensor.double() for tensor in network.inputs(pixels).values()))
    return {name: tensor[0].numpy() for name, tensor in made.items()}


def test_openpose(weights, pipeline, reference_data):
    network = load_checkpoint(weights / "body_pose_model.pth").network
    with JointFinder.load(pipeline) as finder:
        for case in ("000066_0", "016962_0", "odd", "tall"):
            expected, pixels = (
                np.load(reference_data / f"openpose/expected/{case}.npz"),
                photo(reference_data, case),
            )
            stored = expected["input"].transpose(1, 2, 0)[..., ::-1].copy()
            [ours] = joints.network_inputs(network.signature(pixels.shape[:2]), pixels).values()
            assert np.abs(np.int16(ours) - stored).max() <= 1
            assert (ours != stored).mean() <= 0.006
            given = {"photo_pixels": stored}
            made = finder.session(given) if case == "tall" else in_float64(network, given)
            assert min(snr(made[name], expected[name]) for name in ("fields", "heatmaps")) > 100


@pytest.mark.parametrize("case", ["000066_0", "016962_0", "odd", "tall", "zero_graph"])
def test_graphonomy(case, weights, pipeline, reference_data):
    pixels, stem = photo(reference_data, case), reference_data / "graphonomy/expected" / case
    network = load_checkpoint(weights / "inference.pth").network
    for parameter in network.reasoning.parameters() if case == "zero_graph" else ():
        parameter.zero_()
    inputs, labels = (
        network_inputs(network.signature(pixels.shape[:2]), pixels),
        np.array(Image.open(f"{stem}.png")),
    )
    made = [network.answer(inputs)["scores"]]
    if not np.array_equal(made[0].argmax(0), labels) and differ_only_at_ties(made[0], labels):
        made = [in_float64(network, inputs)["scores"]]
    assert np.array_equal(made[0].argmax(0), labels)
    if case == "tall":
        with BodyParser.load(pipeline) as parser:
            made.append(parser.session(inputs)["scores"])
        assert differ_only_at_ties(made[1], labels)
    step = {"000066_0": 3, "tall": 7}.get(case, 5)
    for scores in made:
        assert snr(scores[:, ::step, ::step], np.load(f"{stem}.npz")["total"]) > 100


def differ_only_at_ties(scores, labels):
    """Where two scores agree to FP32's rounding, the processor decides between them."""
    return (scores.max(0) - np.take_along_axis(scores, labels[None], 0)).max() < 1e-4


def test_the_four_pictures(pipeline, reference_data, tmp_path):
    demo = shutil.copytree(
        reference_data / "pasta/demo", tmp_path / "demo", copy_function=shutil.copyfile
    )
    for pattern in ("image/{}.jpg", "keypoints/{}_keypoints.json"):
        (demo / pattern).parent.chmod(0o755)
        shutil.copyfile(demo / pattern.format("b"), demo / pattern.format("b-dress"))
    pictures = list(reference_data.glob("pasta/expected/*.png"))
    assert len(pictures) == 4
    with TryOn.load(pipeline, annotations=demo) as model:
        for file in pictures:
            mode, *names = file.stem.split("_")
            me, look = (demo / f"image/{name}.jpg" for name in names)
            pair = model.prepare_person(me), model.prepare_garment(look, mode=mode)
            item, layout = (
                model.pipeline.feeds(pair),
                np.load(file.with_suffix(".trace.npz"))["layout"],
            )
            [made] = model.session.run([item], ["picture", "layout", "layout_scores"])
            assert differ_only_at_ties(made["layout_scores"], layout)
            if (made["layout"][:, 96:416, 0] != layout[:, 96:416]).any():  # so break them alike
                item[1].tensors["given_layout_pixels"][..., 0] = layout
                [made] = model.session.run([item], ["picture"])
            assert np.abs(np.int16(made["picture"]) - Image.open(file)).max() <= 1, file
