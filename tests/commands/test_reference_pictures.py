"""The main job at full size, against what the authors' network gives."""

import functools
import subprocess
import sys

import numpy as np
import pytest
from networks import remembering_traces
from PIL import Image

from metafit import TryOn
from metafit.bundle.measures import flow_error, psnr
from metafit.cli import export, run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data(reference_data):
    return reference_data / "pfafn"


@pytest.fixture(scope="module")
def full_size(data, tmp_path_factory):
    """`full_size(option)` is a bundle of the seeded checkpoint, which is traced only once."""
    weights = tmp_path_factory.mktemp("weights")
    subprocess.run([sys.executable, data / "seeded_checkpoint.py", weights], check=True)

    @functools.cache
    def build(option):
        bundle = tmp_path_factory.mktemp("bundle")
        with remembering_traces():
            assert export.main(["build", str(weights), option, f"-o{bundle}"]) == 0
        return bundle

    return build


def levels_apart(picture, file):
    return np.abs(np.asarray(picture, int) - np.asarray(Image.open(file))).max()


@pytest.mark.parametrize("option", ["--target=cpu", "--backend=pytorch"])
def test_the_six_pairs(data, full_size, option, tmp_path):
    photos = [f"--dataroot={data / 'demo'}", f"--pairs={data / 'demo/demo.txt'}"]
    assert run.main([f"--engine={full_size(option)}", *photos, f"-o{tmp_path}"]) == 0
    expected = list((data / "expected").glob("*__*.png"))
    assert len(expected) == 6
    assert all(levels_apart(Image.open(tmp_path / file.name), file) <= 1 for file in expected)


@pytest.mark.parametrize("backend", [None, "onnxruntime"])
def test_the_trace_and_the_full_frame(data, full_size, backend):
    person, other = (data / f"demo/test_img/{name}_0.jpg" for name in ("000066", "016962"))
    garment, mask = (data / f"demo/test_{kind}/017575_1.jpg" for kind in ("clothes", "edge"))
    with TryOn.load(full_size("--target=cpu"), backend=backend) as model:
        trace = model.trace(person, garment, mask=mask)
        full_frame = model(person, other, mask=np.full((256, 192), 255, np.uint8))
    assert levels_apart(full_frame, data / "expected/full_frame.png") <= 1
    expected = np.load(data / "expected/000066_0__017575_1.npz")
    for name in ("tryon", "warped_garment", "warped_mask", "blend_mask"):
        assert psnr(getattr(trace, name), expected[name][0]) > 100, name
    assert flow_error(trace.flow, expected["flow"][0]) < 1e-3
