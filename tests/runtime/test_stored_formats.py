"""What users have stored keeps opening. Add to these samples; never edit them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import narrow_network, save_checkpoint
from PIL import Image

from metafit import TryOn
from metafit.building.build import check_replaceable
from metafit.bundle import Bundle
from metafit.calibration.division import divide_photos
from metafit.calibration.ranges import Range
from metafit.calibration.ranges_file import Origin, read_ranges
from metafit.calibration.report import Sidecars
from metafit.cli.export import main
from metafit.datasets.pairs import Pair
from metafit.evaluation.samples import Photos
from metafit.models.checkpoint import load_checkpoint
from metafit.models.warping import WarpingNetwork
from metafit.pipelines.table import PaddingPipeline

BUNDLE_1 = Path(__file__).with_name("format_1")
"""A `pfafn-lite` two channels wide, with random weights, built for ONNX Runtime."""

INT8_1 = Path(__file__).with_name("format_1_int8")
"""Weights, and the INT8 bundle, the ranges and the probe's picture that 0.1.0 made of them."""

FP32_2, INT8_2 = (Path(__file__).with_name(name) for name in ("format_2", "format_2_int8"))
"""What 0.2.0 made of the same weights. The FP32 bundle takes batches of two."""

STORED = {
    "format 1, FP32": (BUNDLE_1, BUNDLE_1.with_suffix(".png")),
    "format 1, INT8": (INT8_1 / "bundle", INT8_1 / "picture.png"),
    "format 2, FP32": (FP32_2 / "bundle", FP32_2 / "picture.png"),
    "format 2, INT8": (INT8_2 / "bundle", INT8_2 / "picture.png"),
}
"""Bundles, each with the picture that a release gave for its probe's photos."""

RANGES_1 = """{
  "format": "metafit-ranges",
  "format_version": 1,
  "origin": {"checkpoint_sha256": "af1d", "size": [256, 192], "photos_sha256": "07c2"},
  "tensors": {
    "a#1:input": {"max": [-2, 9.0], "percentile": [-1, 5.5], "mse": [0, 4], "channel_means": [0.25]}
  }
}
"""


def test_a_format_1_bundle_gives_its_picture():
    probe = np.load(BUNDLE_1 / "probe.npz")
    with TryOn.load(BUNDLE_1) as model:
        person = model.encode_person(probe["person_pixels"])
        garment = model.encode_garment(probe["garment_pixels"], probe["mask_pixels"])
        trace = model.trace(person, garment)
    assert np.abs(trace.picture - (probe["tryon"].transpose(1, 2, 0) + 1) * 127.5).max() < 0.51
    assert np.allclose(trace.flow, probe["flow"], atol=1e-4)
    check_replaceable(BUNDLE_1, stages=[])


def striped_dataroot(folder):
    """The options for eight pairs whose files have the same bytes on every machine."""
    y, x, channel = np.indices((64, 64, 3))
    for number in range(8):
        for at, kind in enumerate(("img", "clothes", "edge")):
            levels = abs((x * (number + at + 1) + y * (channel + 2) + 40 * number) % 510 - 255)
            levels = 255 * (abs(x - 32) < 16 + number) if kind == "edge" else levels
            (folder / f"test_{kind}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(levels.astype(np.uint8)).save(folder / f"test_{kind}/{number}.bmp")
    (folder / "pairs.txt").write_text("".join(f"{n}.bmp {n}.bmp\n" for n in range(8)))
    return [f"--dataroot={folder}", f"--pairs={folder / 'pairs.txt'}"]


def photos_of_the_probe(bundle):
    probe = np.load(bundle / "probe.npz")
    return [probe[f"{role}_pixels"] for role in ("person", "garment", "mask")]


def picture_of_the_probe(bundle):
    with TryOn.load(bundle) as model:
        return np.int16(model(*photos_of_the_probe(bundle)))


@pytest.mark.parametrize("kind", STORED)
def test_a_stored_bundle_gives_the_pixels_that_its_release_gave(kind):
    bundle, picture = STORED[kind]
    difference = np.abs(picture_of_the_probe(bundle) - np.int16(Image.open(picture)))
    # Another processor rounds some values the other way.
    assert difference.max() <= 1
    assert difference.mean() < (0.25 if "INT8" in kind else 0.001)


@pytest.mark.parametrize("kind", STORED)
def test_a_stored_bundle_verifies(kind):
    assert main(["verify", str(STORED[kind][0])]) == 0


def test_a_format_2_bundle_still_takes_batches():
    person, garment, mask = photos_of_the_probe(FP32_2 / "bundle")
    with TryOn.load(FP32_2 / "bundle") as model:
        other, first = model.batch([(255 - person, garment, mask), (person, garment, mask)])
    stored = np.int16(Image.open(FP32_2 / "picture.png"))
    assert np.abs(np.int16(first) - stored).max() <= 1 < np.abs(np.int16(other) - stored).max()


def test_stored_ranges_rebuild_the_same_int8_pixels(tmp_path, capsys, quick_traces):
    stored = picture_of_the_probe(INT8_1 / "bundle")
    ranges = shutil.copy(INT8_1 / "bundle.ranges.json", tmp_path)
    options = ["--size=64x64", "--backend=onnxruntime", "--precision=int8", f"--ranges={ranges}"]
    options += [*striped_dataroot(tmp_path), f"-o{tmp_path / 'again'}"]
    assert main(["build", str(INT8_1 / "weights.safetensors"), *options]) == 0
    assert "using the ranges in" in capsys.readouterr().err
    assert np.array_equal(picture_of_the_probe(tmp_path / "again"), stored)


def test_a_format_1_manifest_of_engines_opens(tmp_path):
    file = shutil.copytree(BUNDLE_1, tmp_path / "bundle") / "manifest.json"
    fields = {"backend": "tensorrt", "gpu": "sm_90 (NVIDIA H100)", "precision": "fp16"}
    file.write_text(json.dumps(json.loads(file.read_text().replace("float32", "float16")) | fields))
    manifest, network = Bundle.open(file.parent).manifest, Bundle.open(file.parent).network
    assert fields.items() < (vars(manifest) | vars(network)).items()
    assert network.signature == WarpingNetwork.signature((64, 64))
    assert network.tensors["person_features_0"].dtype == "float16"


def test_format_1_ranges_are_read(tmp_path):
    sidecars = Sidecars.beside(tmp_path / "shop")
    (tmp_path / "shop.ranges.json").write_text(RANGES_1)
    sidecars.check_replaceable()
    assert read_ranges(sidecars.ranges, Origin("af1d", (256, 192), "07c2")) == {
        "a#1:input": Range(max=(-2, 9), percentile=(-1, 5.5), mse=(0, 4), channel_means=(0.25,))
    }


def test_the_photos_hash_is_the_one_in_stored_ranges(tmp_path):
    files = [tmp_path / f"{number:02}.bmp" for number in range(30)]
    for number, file in enumerate(files):
        Image.new("L", (48, 64), 200 + number).save(file)
    pairs = [Pair(*files[at : at + 3]) for at in range(0, 30, 3)]
    prepare = PaddingPipeline(WarpingNetwork.signature((64, 64)), "aligned", None, {})
    assert (
        divide_photos(Photos(pairs, prepare), "int8").calibrating_sha256[:16] == "bf9dea8a7857aeaf"
    )


def test_a_checkpoints_hash_is_the_one_in_stored_bundles_and_ranges(tmp_path):
    network = narrow_network()
    for number, (_, tensor) in enumerate(sorted(network.state_dict().items())):
        tensor.copy_(torch.tensor(number))
    assert load_checkpoint(save_checkpoint(network, tmp_path)).sha256[:16] == "ab288ad346be6db4"
