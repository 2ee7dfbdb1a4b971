"""`pytorch` for real, and `pytorch-cuda` over the fake driver and on meta tensors."""

import importlib.util
import json
import weakref
from collections import Counter
from contextlib import closing

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("cuda.bindings.driver")

import fake_pytorch  # noqa: E402
from drawn_photos import scene, shirt  # noqa: E402
from networks import SIZE  # noqa: E402
from outfit_networks import narrow_pasta, save_pipeline  # noqa: E402
from PIL import Image  # noqa: E402
from small_bundles import save_graph, single_stage  # noqa: E402
from support import lacking  # noqa: E402

from metafit import TryOn  # noqa: E402
from metafit.bundle import Bundle  # noqa: E402
from metafit.bundle.manifest import TensorSpec  # noqa: E402
from metafit.bundle.measures import psnr  # noqa: E402
from metafit.cli import bench, export, run  # noqa: E402
from metafit.engines.targets import choose_backend  # noqa: E402
from metafit.errors import BackendError, CheckpointError  # noqa: E402
from metafit.graphs import ops  # noqa: E402
from metafit.runtime.gpu import pytorch_cuda  # noqa: E402
from metafit.runtime.session import Session, open_backend  # noqa: E402

pytestmark = pytest.mark.usefixtures("quick_traces")


def small(folder, nodes="y = Neg(x)", constants="", backend="pytorch-cuda"):
    text = f"g (float[batch,2,3,3] x) => (float[batch,2,3,3] y) {constants} {{ {nodes} }}"
    x, y = (TensorSpec(name, "float32", (2, 3, 3)) for name in "xy")
    return single_stage(save_graph(folder / "only.onnx", text), [x], [y], backend=backend)


def test_the_commands_on_pytorch_cuda(
    fake, monkeypatch, bundle, checkpoint_of, tmp_path, capsys, caplog
):
    built, picture = tmp_path / "bundle", tmp_path / "picture.png"
    with monkeypatch.context() as patch:
        fake_pytorch.over_the_driver(fake, patch)
        options = ["--backend=pytorch-cuda", "--max-batch=2", "--size={}x{}".format(*SIZE)]
        assert export.main(["build", str(checkpoint_of("pfafn")), *options, f"-o{built}"]) == 0
        photos = {"person": scene(), "garment": shirt()}
        for name, photo in photos.items():
            Image.fromarray(np.asarray(photo)).save(tmp_path / f"{name}.png")
        given = [f"--{name}={tmp_path / name}.png" for name in photos]
        assert run.main([f"--engine={built}", *given, f"-o{picture}"]) == 0
        capsys.readouterr()
        assert bench.main([f"--engine={built}", "--batch=2", "--runs=1", "--json=-"]) == 0
    setting = json.loads(capsys.readouterr().out)["setting"]
    assert (setting["precision"], setting["torch"]) == ("fp16", torch.__version__)
    assert Bundle.open(built).manifest.executed_at_build
    assert fake.launched
    assert "without a CUDA graph" not in caplog.text
    with TryOn.load(bundle) as exact:
        expected = np.asarray(exact(*photos.values()))
    assert psnr(np.asarray(Image.open(picture)), expected, peak=255) > 50

    launches = fake_pytorch.capture_on_meta(Bundle.open(built), 2, monkeypatch)
    counts = {"layer": 161, "correlation": 5, "warp": 2, "compose_warp": 9}
    assert Counter(launches) == {(operation, 7): count for operation, count in counts.items()}


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda x: x * float(x.max()), "meta"),
        (lambda x: x + torch.ones(1).to(x.device), "crosses"),
        (lambda x: x[:, [1, 0]], "upload"),
        (lambda x: x + torch.tensor([1.0], device=x.device), "upload"),
    ],
)
def test_meta_tensors_show_what_a_capture_cannot_hold(slip, message, tmp_path, monkeypatch):
    bundle = small(tmp_path)
    fake_pytorch.capture_on_meta(bundle, 1, monkeypatch)
    monkeypatch.setitem(ops._OPS, "Neg", slip)
    with pytest.raises((AssertionError, BackendError), match=message):
        fake_pytorch.capture_on_meta(bundle, 1, monkeypatch)


def test_a_constant_is_where_each_of_its_readers_needs_it(tmp_path, monkeypatch):
    bundle = small(tmp_path, "c = Clip(x, half) y = Add(c, half)", "<float half = {0.5}>")
    fake_pytorch.capture_on_meta(bundle, 2, monkeypatch)


def test_the_callers_settings_change_no_precision_and_stay_as_they_were(tmp_path):
    allowed = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function is torch._convolution:
                allowed.append(options["allow_tf32"])
            return function(*arguments, **options or {})

    weight = "<float[2,2,1,1] w = {1.001, 0, 0, 1.001}>"
    bundle = small(tmp_path, "y = Conv(x, w)", weight, "pytorch")
    with closing(open_backend(bundle)) as backend, torch.autocast("cpu"), Watching():
        [result] = backend.run([{"x": np.ones((2, 3, 3), np.float32)}], ["y"])
    assert (result["y"] == np.float32(1.001)).all()
    assert allowed == [False]
    assert torch.backends.cudnn.allow_tf32


def test_no_pool_is_destroyed_while_another_is_in_use(tmp_path, monkeypatch):
    fake_pytorch.FakeTorch(monkeypatch, "cpu", None)
    first, second = (pytorch_cuda._Stages(small(tmp_path), 0) for _ in range(2))
    pools = [weakref.ref(stages._pool) for stages in (first, second)]
    with pytorch_cuda._pool_in_use:  # as when the garbage collector closes a model just then
        first.close()
        assert pools[0]()
    second.close()
    assert not any(pool() for pool in pools)


def test_auto_takes_pytorch_on_a_gpu_with_nothing_else(fake, monkeypatch, tmp_path):
    import onnxruntime

    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        "importlib.util.find_spec", lambda name: None if "tensorrt" in name else find_spec(name)
    )
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    monkeypatch.setattr(torch.version, "cuda", None)
    assert choose_backend("auto", None, None) in ("openvino", "onnxruntime")
    with pytest.raises(BackendError, match="not built for CUDA"):
        open_backend(small(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert choose_backend("auto", None, None) == choose_backend("cuda", None, None)
    assert choose_backend("auto", None, None) == "pytorch-cuda"
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    assert choose_backend("auto", None, None) == "onnxruntime-cuda"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["built-in, with pose", "dmvton", "flowstyle", "outfits"])
def test_every_architecture_builds_and_runs(kind, fake, monkeypatch, checkpoint_of, tmp_path):
    """A build compares each network with the module; loading runs its probe, in a batch too."""
    if kind == "outfits":
        arguments = save_pipeline(tmp_path)
    elif kind in ("dmvton", "flowstyle"):
        arguments = [str(checkpoint_of(kind)), "--size={}x{}".format(*SIZE)]
    else:
        from metafit.models.blazepose import pose_files

        try:
            pose_files()
        except CheckpointError:
            lacking("a package index with mediapipe")
        monkeypatch.delenv("METAFIT_POSE")
        arguments = []
    with narrow_pasta():
        options = ["--backend=pytorch", "--max-batch=2", f"-o{tmp_path / 'bundle'}"]
        assert export.main(["build", *arguments, *options]) == 0
    whole = Bundle.open(tmp_path / "bundle")
    assert len(whole.manifest.networks) == {"built-in, with pose": 4, "outfits": 3}.get(kind, 1)
    for bundle in map(whole.for_job, whole.manifest.networks):
        fake_pytorch.capture_on_meta(bundle, bundle.network.max_batch, monkeypatch)
        with monkeypatch.context() as patch:
            fake_pytorch.over_the_driver(fake, patch)
            Session.open(bundle, "pytorch-cuda").close()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pfafn-lite", "dmvton", "flowstyle"])
def test_fused_layers_pass_each_architectures_build(
    kind, fake, monkeypatch, checkpoint_of, tmp_path
):
    stand_in = fake_pytorch.over_the_driver(fake, monkeypatch)
    options = ["--backend=pytorch-cuda", "--max-batch=2", "--size={}x{}".format(*SIZE)]
    assert export.main(["build", str(checkpoint_of(kind)), *options, f"-o{tmp_path / 'b'}"]) == 0
    assert "layer" in dict(stand_in.launches)
