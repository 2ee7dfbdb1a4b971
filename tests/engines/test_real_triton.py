"""The exported repository on a real Triton, which here has the Python back end and no other."""

import io
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from calibration_support import pixels
from drawn_photos import encoded, scene, shirt, shirt_mask
from PIL import Image
from real_triton import running_triton
from support import edit_manifest

from metafit import TryOn
from metafit.bundle import Bundle
from metafit.cli import export, run
from metafit.engines.triton import write_repository

pytestmark = pytest.mark.slow

# Stands in for Triton's onnxruntime back end, so that Triton's own scheduler joins the stages.
STAGE = """
import os, pathlib, site
for folder in os.environ["PYTHONPATH"].split(":"):
    site.addsitedir(folder)
import metafit, numpy as np, onnxruntime, triton_python_backend_utils as triton

class TritonPythonModel:
    def initialize(self, _):
        self.session = onnxruntime.InferenceSession(pathlib.Path(__file__).with_name("model.onnx"))

    def execute(self, requests):
        feeds = ({x.name(): np.from_dlpack(x) for x in request.inputs()} for request in requests)
        names = [x.name for x in self.session.get_outputs()]
        made = (map(triton.Tensor.from_dlpack, names, self.session.run(names, f)) for f in feeds)
        return [triton.InferenceResponse(list(tensors)) for tensors in made]
"""


def exported(bundle, folder):
    assert export.main(["triton", str(bundle), f"-o{folder / 'models'}"]) == 0
    return folder / "models"


def test_its_picture_is_metafit_runs(bundle, tmp_path):
    files = {"person": encoded(scene(), "JPEG"), "garment": encoded(shirt())}
    files["mask"] = encoded(shirt_mask().rotate(5))
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    flags = [f"--{name}={tmp_path / name}" for name in files]
    assert run.main([f"--engine={bundle}", *flags, f"-o{tmp_path / 'out.png'}"]) == 0
    expected = np.array(Image.open(tmp_path / "out.png"))
    write_repository(Bundle.open(bundle), tmp_path / "models", instances=2)
    with running_triton(tmp_path / "models", "tryon_photos") as infer:
        assert np.array_equal(infer("tryon_photos", **files), expected)
        status, error = infer("tryon_photos", **files | {"person": b"no photo"})
        assert (status, error.partition(": not a")[0]) == (400, "unreadable_photo: person photo")
        assert infer("tryon_photos", **files | {"person": b""})[0] == 400
        file = infer("tryon_photos", **files, format=b"png")
        assert np.array_equal(Image.open(io.BytesIO(file.tobytes())), expected)
        status, error = infer("tryon_photos", **files, format=b"gif")
        assert (status, error.partition(":")[0]) == (400, "bad_field")
        assert np.array_equal(infer("tryon_photos", **files), expected)
        del files["mask"]
        assert not np.array_equal(infer("tryon_photos", **files), expected)
    exported(bundle, tmp_path)  # Running has left nothing in the way.


def test_by_default_a_customer_gets_their_own_photo_back(posed_bundle, customer, tmp_path):
    files = {"person": customer.read_bytes(), "garment": encoded(shirt())}
    with running_triton(exported(posed_bundle, tmp_path), "tryon_photos") as infer:
        picture = infer("tryon_photos", **files)
    with TryOn.load(posed_bundle) as model:
        assert np.array_equal(picture, model(*files.values()))
    assert picture.shape[1::-1] == Image.open(customer).size


def test_a_bundle_that_fails_its_probe_is_not_served(bundle, tmp_path):
    [path] = exported(bundle, tmp_path).glob("*/1/bundle/manifest.json")
    edit_manifest(path.parent, lambda m: m["networks"]["tryon"].update(probe_floor=199))
    with (
        pytest.raises(RuntimeError, match="under 199 dB"),
        running_triton(tmp_path / "models", "tryon_photos"),
    ):
        pass


def test_without_metafit_the_server_still_starts_for_the_ensemble(bundle, tmp_path):
    with running_triton(exported(bundle, tmp_path), "tryon_photos", importable=False) as infer:
        status, error = infer("tryon_photos", person=b"a", garment=b"b")
    assert (status, error.partition(":")[0]) == (
        503,
        "tryon_photos needs metafit in Triton's Python",
    )


@pytest.mark.parametrize("options", [{}, {"max_batch": 3}], ids=["single", "batched"])
def test_triton_schedules_the_ensemble(build, tmp_path, options):
    bundle = build("pfafn", **options)
    for graph in exported(bundle, tmp_path).glob("*/1/model.onnx"):
        graph.with_name("model.py").write_text(STAGE)
        config = graph.parents[1] / "config.pbtxt"
        config.write_text(re.sub('backend: ".*"', 'backend: "python"', config.read_text()))
    items = list(map(pixels, range(6)))
    with running_triton(tmp_path / "models", "tryon") as infer, ThreadPoolExecutor(6) as pool:
        pictures = list(
            pool.map(lambda item: infer("tryon", **{n: x[None] for n, x in item.items()}), items)
        )
    with TryOn.load(bundle, backend="onnxruntime") as model:
        for [picture], item in zip(pictures, items, strict=True):
            assert np.abs(np.int16(picture) - model(*item.values())).max() <= 1
