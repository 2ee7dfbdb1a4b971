"""Which drivers and GPUs a bundle is refused on, before anything of it is loaded."""

from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from support import bundle_of

from metafit.bundle.manifest import Stage
from metafit.errors import BackendError, BundleError
from metafit.runtime.session import open_backend

CUDA_13 = {"cuda-bindings": "13.0.3", "tensorrt-cu13": "11.4.0.106"}
CUDA_12 = {"cuda-bindings": "12.9.4", "tensorrt-cu12": "11.4.0.106"}


def bundle_for(backend, gpu="sm_89 (Fake GPU)", version="11.4.0.106", **fields):
    fields |= {"backend": backend, "gpu": gpu, "libraries": {backend: version}}
    return bundle_of(Path("b"), rebuild_command="build -o b", **fields)


@pytest.fixture
def machine(fake, monkeypatch):
    """`machine(driver, installed)` has an sm_89 named Fake GPU, and returns `register_plugins`."""

    def machine(driver=13000, installed=CUDA_13):
        register = Mock(return_value=SimpleNamespace(__version__="11.4.0.106"))
        monkeypatch.setattr("metafit.runtime.gpu.tensorrt.register_plugins", register)
        monkeypatch.setattr("cuda.bindings.driver.cuDriverGetVersion", lambda: (0, driver))
        for module in ("extras", "plugins.driver"):
            monkeypatch.setattr(f"metafit.{module}.installed_version", installed.get)
        return register

    return machine


def prepare(bundle):
    from metafit.runtime.gpu.tensorrt import prepare_for_engines

    return prepare_for_engines(bundle, 0)


@pytest.mark.parametrize(
    ("driver", "installed", "remedy"),
    [
        (12020, CUDA_13, r"R580 .* new virtual environment: pip install '\.\[tensorrt-cu12\]'$"),
        (12090, CUDA_13 | {"torch": "2.13.0"}, r"'\.\[export,tensorrt-cu12\]'$"),
        (12040, CUDA_13 | {"cuda-bindings": "12.9.4"}, "need CUDA 13"),
        (12040, CUDA_12 | {"cuda-bindings": "13.0.3"}, "need CUDA 13"),
        (12000, CUDA_13, "R580 or later$"),
        (11040, CUDA_12, "R535 or later$"),
    ],
)
def test_an_old_driver_is_named_before_tensorrt_is_loaded(machine, driver, installed, remedy):
    register = machine(driver, installed)
    with pytest.raises(BackendError, match=remedy):
        open_backend(bundle_for("tensorrt"))
    register.assert_not_called()


@pytest.mark.parametrize(("driver", "installed"), [(12020, CUDA_12), (13000, CUDA_12), (13000, {})])
def test_a_driver_runs_its_own_cuda_and_older_ones(machine, driver, installed):
    machine(driver, installed)
    assert prepare(bundle_for("tensorrt")).sm == 89


@pytest.mark.parametrize("model", ["NVIDIA L4", "Fake GPU Ti", "Fake"])
def test_only_rtx_engines_move_to_another_model(machine, model):
    machine()
    assert prepare(bundle_for("tensorrt-rtx", f"sm_89 ({model})")).sm == 89
    with pytest.raises(BundleError, match=r"may deadlock\.\nRebuild it with: build"):
        open_backend(bundle_for("tensorrt", f"sm_89 ({model})"))


def test_a_model_may_have_brackets_in_its_name(machine, monkeypatch):
    from metafit.plugins.driver import Device

    machine()
    orin = Device(0, "Orin (nvgpu)", 87, 16, None)
    monkeypatch.setattr("metafit.runtime.gpu.tensorrt.open_device", lambda _: orin)
    assert prepare(bundle_for("tensorrt", "sm_87 (Orin (nvgpu))")) is orin


def test_a_gpu_that_rtx_is_not_made_for_is_sent_to_tensorrt(machine, monkeypatch):
    machine()
    monkeypatch.setattr("metafit.plugins.tensorrt.library.rtx_sms", lambda: (80, 86))
    with pytest.raises(BundleError, match="build with --backend tensorrt "):
        prepare(bundle_for("tensorrt-rtx", "sm_80, sm_86"))


@pytest.mark.parametrize(
    ("installed", "package"), [(CUDA_13, "tensorrt"), (CUDA_12, "tensorrt-cu12")]
)
def test_another_version_gets_the_pin(machine, installed, package):
    machine(installed=installed)
    with pytest.raises(BundleError, match=rf"pip install '{package}==10\.16\.1\.11\.\*'"):
        prepare(bundle_for("tensorrt", version="10.16.1.11"))


@pytest.fixture
def session(machine, monkeypatch):
    """Stands in for `InferenceSession`, and fails once it has been told its settings."""
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime, "cuda_version", "13.0")
    monkeypatch.setattr(onnxruntime, "InferenceSession", Mock(side_effect=RuntimeError))
    return onnxruntime.InferenceSession


def test_onnx_runtimes_own_cuda_is_held_to_the_driver(machine, session):
    machine(12040, {"cuda-bindings": "12.9.4"})
    with pytest.raises(BackendError, match=r"need CUDA 13\.\n.*'\.\[cuda-cu12\]'"):
        open_backend(bundle_for("onnxruntime-cuda"))
    session.assert_not_called()


@pytest.mark.parametrize(("precision", "use_tf32"), [("fp32", 0), ("fp16", 1), ("int8", 1)])
def test_only_fp32_is_kept_off_the_tensor_cores(session, precision, use_tf32):
    stages = (Stage("only", "only.onnx", (), ()),)
    with pytest.raises(BackendError, match=r"cannot load only\.onnx"):
        open_backend(
            bundle_for("onnxruntime-cuda", precision=precision, stages=stages, max_batch=1)
        )
    [(_, settings)] = session.call_args.args[2]
    assert settings["use_tf32"] == use_tf32
