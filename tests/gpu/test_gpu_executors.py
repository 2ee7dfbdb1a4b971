"""The TensorRT and ONNX Runtime back ends over the fake driver, with stages computed on the CPU."""

import dataclasses
from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import changed, lacking

from metafit import TryOn
from metafit.bundle import Bundle
from metafit.bundle.manifest import TensorSpec
from metafit.errors import BackendError, BundleError
from metafit.runtime.session import Session, open_backend

onnxruntime = pytest.importorskip("onnxruntime")

import fake_tensorrt  # noqa: E402
from small_bundles import save_graph, single_stage  # noqa: E402

X, Y = (TensorSpec(name, "float16", (3, 2, 8), channels_last=True) for name in "xy")


@pytest.fixture
def trt(fake):
    from metafit.plugins.tensorrt import register_plugins

    try:
        return register_plugins("tensorrt-rtx")
    except BackendError as error:
        lacking(f"TensorRT-RTX ({error})")


@pytest.fixture
def runtimes(trt, fake, monkeypatch):
    return fake_tensorrt.install(trt, fake, monkeypatch, channels_last={"x", "y"})


def as_engines(trt):
    libraries = {"tensorrt-rtx": trt.__version__}
    return {"backend": "tensorrt-rtx", "gpu": "sm_86, sm_89", "libraries": libraries}


def negating(folder, outputs=(Y,), max_batch=2, **fields):
    text = "g (float16[batch,3,2,8] x) => (float16[batch,3,2,8] y) { y = Neg(x) }"
    return single_stage(
        save_graph(folder / "only", text), [X], outputs, max_batch=max_batch, **fields
    )


def check_negation(backend, batches=(2, 1, 2)):
    for batch in batches:
        values = np.random.default_rng(batch).normal(size=(batch, *X.shape)).astype(np.float16)
        results = backend.run([{"x": x} for x in values], ["y"])
        assert_array_equal([result["y"] for result in results], -values)


def check_pictures(bundle, **changes):
    """Photos, encodings and device results give what the same stages give on the CPU back end."""
    rng = np.random.default_rng(0)
    people, garments = rng.integers(0, 256, (2, 3, *bundle.network.signature.size, 3), np.uint8)
    mask = np.zeros(bundle.network.signature.size, np.uint8)
    mask[20:70, 10:50] = 255
    with TryOn.load(bundle.folder, backend="onnxruntime") as cpu:
        shirts = [cpu.prepare_garment(garment, mask) for garment in garments]
        expected = np.array(cpu.batch(list(zip(people, shirts, strict=True))), int)
    bundle = changed(bundle, **changes)
    with TryOn(Session.open(bundle)) as model:
        new = model.batch(list(zip(people, shirts, strict=True)))
        reused = model.batch(list(zip(people, model.encode(shirts), strict=True)), on_device=True)
        for pictures in (new, [model.session.backend.to_host(array) for array in reused]):
            assert np.abs(pictures - expected).max() <= 1


def test_engines_give_tryons_pictures(build, trt, runtimes):
    check_pictures(Bundle.open(build("pfafn", max_batch=3)), **as_engines(trt))
    assert not any(runtime.engine_host_code_allowed for runtime in runtimes)


@pytest.mark.parametrize("rtx", [True, False])
def test_each_batch_size_has_a_context_that_runs_once_and_is_captured_once(
    trt, runtimes, tmp_path, monkeypatch, rtx
):
    monkeypatch.setattr("metafit.plugins.tensorrt.library.is_rtx", lambda: rtx)
    with closing(open_backend(negating(tmp_path, **as_engines(trt)))) as backend:
        check_negation(backend)
    states = [context.state for context in runtimes[0].deserialize_cuda_engine.engine.contexts]
    assert [(s.batch, s.profile, s.runs) for s in states] == [(1, 0, 2), (1, 0, 2), (2, 1, 2)]


def test_rtx_compiles_eagerly_and_keeps_its_kernels(trt, runtimes, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for _ in range(2):
        open_backend(negating(tmp_path, **as_engines(trt))).close()
    first, second = (runtime.deserialize_cuda_engine.engine for runtime in runtimes)
    assert first.config.dynamic_shapes_kernel_specialization_strategy.name == "EAGER"
    first.kernels.deserialize.assert_not_called()
    second.kernels.deserialize.assert_called_once_with(b"compiled kernels")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"libraries": {"tensorrt-rtx": "1.0.0"}}, r"built with tensorrt-rtx 1\.0\.0, and this is"),
        ({"gpu": "sm_890 (A GPU)"}, r"this GPU is sm_89 \(Fake GPU\)"),
        ({"outputs": [dataclasses.replace(Y, dtype="float32")]}, "not those of the manifest"),
        ({"outputs": [dataclasses.replace(Y, shape=(1, 2, 8))]}, "not those of the manifest"),
    ],
)
def test_engines_made_for_something_else_are_refused(trt, runtimes, tmp_path, changes, message):
    with pytest.raises(BundleError, match=f"{message}.*\nRebuild it with: "):
        open_backend(negating(tmp_path, **as_engines(trt) | changes))


@pytest.mark.parametrize(
    ("logged", "error", "message"),
    [
        ("Serialization (magic tag)", BundleError, r"cannot load only \(Serialization"),
        ("Cuda Runtime (out of memory)", BackendError, "too little free memory"),
    ],
)
def test_tensorrts_reason_reaches_the_user(trt, runtimes, tmp_path, logged, error, message):
    bundle = negating(tmp_path, **as_engines(trt))
    (tmp_path / "only").write_text(logged)
    with pytest.raises(error, match=message):
        open_backend(bundle)


def test_a_refused_enqueue_is_an_error(trt, runtimes, tmp_path, monkeypatch):
    monkeypatch.setattr(fake_tensorrt.Context, "execute_async_v3", lambda *_: False)
    with pytest.raises(BackendError, match="TensorRT cannot run only"):
        open_backend(negating(tmp_path, **as_engines(trt)))


def test_host_code_runs_only_when_allowed(trt, runtimes, tmp_path, monkeypatch):
    bundle = negating(tmp_path, native_plugins=True, **as_engines(trt))
    monkeypatch.delenv("METAFIT_ALLOW_HOST_CODE", raising=False)
    with pytest.raises(BundleError, match="set METAFIT_ALLOW_HOST_CODE=1"):
        open_backend(bundle)
    runtimes[0].deserialize_cuda_engine.assert_not_called()
    monkeypatch.setenv("METAFIT_ALLOW_HOST_CODE", "1")
    open_backend(bundle).close()
    assert runtimes[1].engine_host_code_allowed


CUDA = "CUDAExecutionProvider"


@pytest.fixture
def sessions(fake, monkeypatch):
    """Sessions that are asked for CUDA run on the CPU, where the fake device's memory is."""
    real_session, made = onnxruntime.InferenceSession, []

    class Session(real_session):
        got = CUDA

        def __init__(self, graph, options, providers, **settings):
            super().__init__(graph, options, ["CPUExecutionProvider"])
            made.append((providers, settings))

        def get_providers(self):
            return [self.got]

    def on_the_cpu(bind):
        def bound(binding, name, kind, index, *rest):
            assert kind == "cuda"
            return bind(binding, name, "cpu", index, *rest)

        return bound

    for name in ("bind_input", "bind_output"):
        monkeypatch.setattr(
            onnxruntime.IOBinding, name, on_the_cpu(getattr(onnxruntime.IOBinding, name))
        )
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: [CUDA, "CPUExecutionProvider"]
    )
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    return made


def test_sessions_give_tryons_pictures_without_tf32(build, request, caplog):
    bundle = Bundle.open(build("pfafn", max_batch=3))
    sessions = request.getfixturevalue("sessions")
    check_pictures(bundle, backend="onnxruntime-cuda")
    [(provider, options)], settings = sessions[-1]
    assert (provider, options["use_tf32"], settings) == (CUDA, 0, {"enable_fallback": 0})
    assert "of generate.onnx on the CPU" in caplog.text  # As it truly does here.


def test_no_session_sees_its_shapes_change(sessions, tmp_path, monkeypatch):
    run, shapes = onnxruntime.InferenceSession.run_with_iobinding, {}

    def recorded(session, binding):
        run(session, binding)
        shapes.setdefault(session, set()).add(binding.get_outputs()[0].shape()[0])

    monkeypatch.setattr(onnxruntime.InferenceSession, "run_with_iobinding", recorded)
    with closing(open_backend(negating(tmp_path, max_batch=7, backend="onnxruntime-cuda"))) as gpu:
        check_negation(gpu, (1, 7, 3, 6, 2, 5, 4))
    assert sorted(map(sorted, shapes.values())) == [[1], [2], [4]]


def test_a_fall_back_to_the_cpu_is_an_error(sessions, tmp_path, monkeypatch):
    bundle = negating(tmp_path, backend="onnxruntime-cuda")
    with closing(open_backend(bundle)) as backend:
        check_negation(backend)
    monkeypatch.setattr(onnxruntime.InferenceSession, "got", "CPUExecutionProvider")
    with pytest.raises(BackendError, match="could not start its CUDA provider"):
        open_backend(bundle)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(BackendError, match="has no CUDA provider"):
        open_backend(bundle)
