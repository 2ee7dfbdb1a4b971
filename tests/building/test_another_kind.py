"""A network of another kind goes through everything, and nothing outside this file knows of it.

It has one input, a rank-2 feature between its stages, and labels for a result.
"""

import importlib.util
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from drawn_photos import scene
from networks import SIZE
from PIL import Image
from support import edit_manifest, lacking
from torch import nn
from torch.nn import functional

from metafit import TryOn
from metafit.building.build import build_bundle
from metafit.building.options import BuildOptions
from metafit.bundle import Bundle
from metafit.bundle.measures import agreement
from metafit.bundle.signature import Cut, Input, Output, Signature
from metafit.cli import bench, export, run
from metafit.errors import AccuracyError, BundleError
from metafit.export.trace import trace
from metafit.models import checkpoint
from metafit.models.network import Network, Training
from metafit.pipelines.table import PIPELINES, PaddingPipeline
from metafit.runtime.session import Session

pytestmark = pytest.mark.usefixtures("quick_traces")


class Parser(Network):
    architecture, job, fp32_modules = "toy-parser", "parse", ("context",)

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.PReLU(16), nn.MaxPool2d(3, 2, 1))
        self.body = nn.Sequential(
            *(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.BatchNorm2d(16), nn.ReLU6()),
            *(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()),
        )
        self.context = nn.Linear(64, 16)
        self.head = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 5, 1))

    @classmethod
    def signature(cls, size):
        return Signature(
            (Input("photo", "person", size, divisor=256, offset=-0.5),),
            (Output("scores", "labels", pixels="labels"),),
            (Cut("describe", makes=("summary",)), Cut("label")),
        )

    @classmethod
    def probe(cls, size):
        return {"photo_pixels": np.array(scene(0, size[::-1]))}

    @classmethod
    def recognises(cls, file):
        return file.has("context.")

    @classmethod
    def shaped_like(cls, state):
        return cls()

    def trained_as(self, files):
        return Training("aligned", SIZE, "usual")

    def forward(self, photo):
        x = self.body(self.stem(photo))
        x = x / torch.sqrt((x * x).mean(1, keepdim=True) + 1e-8)
        quarters = functional.avg_pool2d(x, [side // 2 for side in x.shape[2:]])
        summary = self.context(quarters.view(len(x), -1))
        x = x * (x > 0.5).float() + summary.view(len(x), -1, 1, 1)
        x = functional.interpolate(x, photo.shape[2:], mode="bilinear", align_corners=True)
        return {"scores": self.head(x), "summary": summary}


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    network = Parser().eval().requires_grad_(False)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    scores = network.answer(network.probe(SIZE))["scores"]
    network.head[2].bias -= torch.tensor(scores.mean((1, 2)))  # so that every label shows
    return network


@pytest.fixture(scope="module")
def weights(network, tmp_path_factory):
    file = tmp_path_factory.mktemp("toy") / "toy.safetensors"
    safetensors.torch.save_file(network.state_dict(), file)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint, "ARCHITECTURES", [*checkpoint.ARCHITECTURES, Parser])
        yield file


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number in range(24):
        file = folder / ("test_img", "test_clothes")[number % 2] / f"{number // 2}.png"
        file.parent.mkdir(exist_ok=True)
        scene(number + 1, SIZE[::-1]).save(file)
    (folder / "pairs.txt").write_text("".join(f"{n}.png {n}.png\n" for n in range(12)))
    return [f"--dataroot={folder}", f"--pairs={folder / 'pairs.txt'}"]


@pytest.mark.parametrize(
    ("backend", "precision", "least"),
    [("openvino", "fp32", 99.9), ("onnxruntime", "fp16", 99), ("openvino", "int8", 95)],
)
def test_build_probe_run_verify_and_benchmark(
    backend, precision, least, network, weights, photos, tmp_path, capsys
):
    folder = tmp_path / "bundle"
    options = [f"--backend={backend}", f"--precision={precision}", "--max-batch=2", *photos]
    assert export.main(["build", str(weights), *options, f"-o{folder}"]) == 0
    assert "% of labels alike" in capsys.readouterr().out

    pixels = {"photo_pixels": np.array(scene(99, SIZE[::-1]))}
    session = Session.open(Bundle.open(folder))
    made = session(pixels, ["labels", "scores"])
    session.close()
    expected = network.answer(pixels)["scores"]
    assert session.network.tensors["summary"].shape == (16,)
    assert len(np.unique(expected.argmax(0))) >= 4
    assert np.array_equal(made["labels"][..., 0], made["scores"].argmax(0))
    assert agreement(made["scores"], expected) >= least

    assert export.main(["verify", str(folder), f"--checkpoint={weights}", *photos]) == 0
    capsys.readouterr()
    compare = ["--compare", str(weights)] if precision == "fp32" else []
    assert bench.main([f"--engine={folder}", "--batch=2", "--runs=1", "--json=-", *compare]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert all(row["labels_alike_percent"] >= least for row in printed.get("entries", [printed]))
    assert not printed.get("not_run")
    assert export.main(["triton", str(folder), f"-o{tmp_path / 'models'}"]) == 0
    assert 'name: "labels"' in (tmp_path / "models/parse/config.pbtxt").read_text()
    with pytest.raises(BundleError, match="holds toy-parser, which takes no garment"):
        TryOn.load(folder)
    if precision == "int8":
        report = json.loads((tmp_path / "bundle.report.json").read_text())
        assert report["quantised_layers"] >= 1
        assert report["assured_labels_alike_percent"] >= report["min_labels_alike_percent"] == 97


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.slow
def test_its_engines_build(precision, weights, photos, tmp_path):
    if not importlib.util.find_spec("tensorrt_rtx"):
        lacking("tensorrt-rtx")
    options = ["--backend=tensorrt-rtx", "--gpu=sm_89", f"--precision={precision}", "--max-batch=2"]
    assert export.main(["build", str(weights), *options, *photos, f"-o{tmp_path / 'b'}"]) == 0
    files = set(Bundle.open(tmp_path / "b").manifest.files)
    assert files == {"describe.engine", "label.engine", "probe.npz"}


class ToyPipeline(PaddingPipeline):
    endings = ("_parts.png",)

    def finish(self, photos, made):
        return made["labels"] * np.uint8(50)


def test_one_entry_in_the_table_lets_the_commands_run_it(network, weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_bundle(BuildOptions(Path("bundle"), (weights,), target="cpu"))
    (photo := scene(3, SIZE[::-1])).save("me.png")
    command = ["--engine=bundle", "--person=me.png", "-oout/"]
    assert run.main(command) == 1

    monkeypatch.setitem(PIPELINES, "parse", ToyPipeline)
    assert run.main(command) == 0
    expected = network.answer({"photo_pixels": np.array(photo)})["scores"].argmax(0)
    assert np.mean(np.array(Image.open("out/me_parts.png")) == 50 * expected) > 0.999
    assert bench.main(["--engine=bundle", "--runs=1", "--photos", "me.png", "--json=t.json"]) == 0
    assert "finishing the result" in json.loads(Path("t.json").read_text())["steps"]


def test_its_onnx_file_takes_a_batch_in_fp16_and_says_what_it_takes(weights, tmp_path):
    file = tmp_path / "toy.onnx"
    assert (
        export.main(["onnx", str(weights), "--precision=fp16", "--dynamic-batch", f"-o{file}"]) == 0
    )
    model = onnx.shape_inference.infer_shapes(onnx.load(file), check_type=True, strict_mode=True)
    notes = {entry.key: entry.value for entry in model.metadata_props}
    assert notes["input.photo"] == "RGB, as level / 256 -0.5, of the person photo; NCHW"
    types = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    assert types["context.weight"] == model.graph.output[0].type.tensor_type.elem_type == 1
    assert onnx.TensorProto.FLOAT16 in types.values()


def test_labels_are_judged_as_labels(weights, tmp_path):
    """Scores that are all far off can give the right labels, and close ones the wrong labels."""
    folder = tmp_path / "bundle"
    build_bundle(BuildOptions(folder, (weights,), target="cpu"))
    probe = dict(np.load(folder / "probe.npz"))

    def opened_with(scores):
        np.savez(folder / "probe.npz", **probe | {"scores": scores})
        edit_manifest(folder)
        return Session.open(Bundle.open(folder))

    opened_with(3 * probe["scores"] + 1).close()
    with pytest.raises(AccuracyError, match=r"under 99\.9% of labels alike"):
        opened_with(probe["scores"] + np.float32([0.05, 0, 0, 0, 0]).reshape(5, 1, 1))


def test_the_manuals_example_builds(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/adding-a-network.md").read_text()
    exec(page.split("```python")[1].split("```")[0], example := {})
    monkeypatch.setattr(checkpoint, "ARCHITECTURES", [example["Segmenter"]])
    torch.save(example["Segmenter"](8).state_dict(), tmp_path / "weights.pt")
    assert export.main(["build", str(tmp_path / "weights.pt"), f"-o{tmp_path / 'bundle'}"]) == 0


def test_a_bundle_holds_several_networks(network, weights, checkpoint_of, tmp_path):
    lite = checkpoint_of("pfafn-lite")
    options = BuildOptions(tmp_path / "both", (lite,), target="cpu", size=SIZE)
    build_bundle(options, companions=[checkpoint.load_checkpoint(weights)])
    bundle = Bundle.open(options.output)
    assert list(bundle.manifest.networks) == ["tryon", "parse"]
    assert {"warp.onnx", "parse_label.onnx", "parse_probe.npz"} < set(bundle.manifest.files)
    TryOn.load(options.output).close()
    session = Session.open(bundle.for_job("parse"))
    assert session.probe_score >= 99.9
    session.close()

    (options.output / "parse_label.onnx").write_bytes(b"")
    with pytest.raises(BundleError, match=r"parse_label\.onnx is damaged"):
        TryOn.load(options.output)
    build_bundle(options)  # and its files are the bundle's own to replace
    assert not list(options.output.glob("parse*"))


class Choosing(Parser):
    """Its condition depends on one photo alone, so it is part of that photo's encoding."""

    @classmethod
    def signature(cls, size):
        inputs = Input("photo", "person", size), Input("other", "garment", size)
        cuts = Cut("garment", photo="garment"), Cut("choose")
        return Signature(inputs, (Output("chosen", "picture"),), cuts)

    @classmethod
    def probe(cls, size):
        return super().probe(size) | {"other_pixels": np.array(scene(1, size[::-1]))}

    def forward(self, photo, other):
        return {"chosen": torch.where(other > 0, photo, other)}


class ChoosingPipeline(PaddingPipeline):
    def finish(self, photos, made):
        return np.rint(127.5 * (np.moveaxis(made["chosen"], 0, -1) + 1)).astype(np.uint8)


def test_a_condition_passes_between_stages(weights, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "ARCHITECTURES", [Choosing])
    monkeypatch.setattr("metafit.building.build.trace", trace)  # its weights are the parser's
    bundle = build_bundle(BuildOptions(tmp_path / "bundle", (weights,), target="cpu")).bundle
    assert bundle.network.encoding_bytes("garment") == (1 + 4) * 3 * SIZE[0] * SIZE[1]
    assert export.main(["verify", str(bundle.folder)]) == 0
    assert export.main(["triton", str(bundle.folder), f"-o{tmp_path / 'models'}"]) == 0

    # With a person and a garment, one entry in the table makes it a try-on.
    monkeypatch.setitem(PIPELINES, "parse", ChoosingPipeline)
    monkeypatch.chdir(tmp_path)
    scene(2).save("me.png"), Image.new("RGB", (30, 40), (9, 60, 99)).save("dark.png")
    assert run.main(["--engine=bundle", "--person=me.png", "--garment=dark.png", "-oout/"]) == 0
    assert Image.open("out/me__dark.png").getcolors()[0][1] == (9, 60, 99)
    assert bench.main(["--engine=bundle", "--runs=1", "--photos", "me.png", "dark.png"]) == 0
