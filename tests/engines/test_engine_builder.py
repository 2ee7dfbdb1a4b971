"""`EngineBuilder` on TensorRT-RTX. The engines are built, not executed."""

import re
from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import onnx_ir as ir
import pytest
from small_graphs import (
    PLUGIN,
    between_convolutions,
    built_layers,
    into_a_concatenation,
    one_layer,
    save,
)

from metafit.bundle import Bundle
from metafit.disk_cache import CacheFile
from metafit.errors import BackendError, BuildError, InputError
from metafit.plugins.tensorrt import library

pytestmark = pytest.mark.usefixtures("trt")


@pytest.mark.parametrize(
    ("architecture", "max_batch", "plugins"),
    [("pfafn", 1, 16), ("pfafn", 3, 16), ("pfafn-lite", 1, 11), ("pfafn-lite", 3, 11)],
)
@pytest.mark.slow
def test_every_stage_builds_in_fp16(build, caplog, architecture, max_batch, plugins):
    with built_layers(caplog):
        options = {"backend": "tensorrt-rtx", "gpu": "sm_120", "max_batch": max_batch}
        bundle = Bundle.open(build(architecture, **options))
    assert bundle.network.precision == "fp16"
    assert [stage.file.partition(".")[2] for stage in bundle.network.stages] == ["engine"] * 4
    warp = (bundle.folder / "warp.engine").read_bytes()
    assert warp.count(b"custom_layer={") == plugins * min(max_batch, 2)


def test_channels_last_maps_are_not_copied_at_plugins_or_ends(builder, tmp_path, caplog):
    with built_layers(caplog) as layers:
        builder().build(between_convolutions(tmp_path))
    assert [kind for kind, _ in layers] == ["correlation", "custom_layer", "correlation"]


def test_a_plugin_never_gets_a_view_with_gaps(builder, tmp_path, caplog, monkeypatch):
    def pixel_stride():
        with built_layers(caplog) as layers:
            builder().build(into_a_concatenation(tmp_path))
        [plugin] = [text for kind, text in layers if kind == "custom_layer"]
        return re.search(r"\[1,49,8,6\], Strides: \[\d+,1,\d+,(\d+)\]", plugin)[1]

    assert pixel_stride() == "49"
    monkeypatch.setattr("metafit.engines.tensorrt.strides._insert_copy", lambda *_: None)
    with pytest.raises(BuildError, match="Correlation plugin 'match' a tensor with gaps"):
        pixel_stride()


@pytest.mark.parametrize("seed", range(20))
def test_density_is_numpys(seed):
    from metafit.engines.tensorrt.strides import _is_dense

    rng = np.random.default_rng(seed)
    whole = np.empty(rng.integers(1, 4, 4) + np.array([1, 0, 0, 0]), np.uint8)
    view = whole[(slice(None), *(slice(rng.choice([None, None, 2])) for _ in range(3)))]
    order = (0, *rng.permutation(3) + 1)
    extents, strides = (np.take(numbers, order) for numbers in (view.shape, view.strides))
    extents[0] = rng.choice([extents[0], -1])
    listed = (",".join(map(str, numbers)) for numbers in (extents, strides))
    assert _is_dense(*listed) == view.flags.c_contiguous


def test_the_graph_edits_keep_the_numbers(tmp_path):
    """Without a list of layers, every tensor of the node gets its copy."""
    import onnxruntime

    from metafit.engines.tensorrt.layout import drop_boundary_transposes
    from metafit.engines.tensorrt.strides import copy_strided_tensors

    def run(model, x):
        session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
        return session.run(None, {"x": x})

    text = """g (float16[1,3,2,8] x) => (float16[1,3,2,8] y, float16[1,8,3,2] z) {
        a = Transpose<perm=[0,3,1,2]>(x)  b = Softmax<axis=1>(a)  [node] c = Sub(a, b)
        d = Neg(c)  y = Transpose<perm=[0,2,3,1]>(d)  z = Abs(d) }"""
    model = ir.load(save(tmp_path, text))
    x = np.random.default_rng(0).normal(size=(1, 3, 2, 8)).astype(np.float16)
    y, z = run(model, x)
    assert drop_boundary_transposes(model.graph) == {"x", "y"}
    assert copy_strided_tensors([model.graph.node("node")], "")
    assert not copy_strided_tensors([model.graph.node("node")], "")
    assert [node.op_type for node in model.graph].count("Max") == 3
    new_y, new_z = run(model, x.transpose(0, 3, 1, 2).copy())
    np.testing.assert_allclose(new_y.transpose(0, 2, 3, 1), y, atol=2e-3)
    np.testing.assert_allclose(new_z, z, atol=2e-3)


def test_an_inlined_function_fails_the_build(builder, tmp_path):
    def graph(attributes):
        return save(
            tmp_path,
            f"""g (float[1,2,4,4] a, float[1,2,4,4] b) => (float[1,2,4,4] c) {{
                [compose] c = metafit.ComposeFlow<{attributes}>(a, b) }}
            <domain: "metafit", opset_import: ["": 18]>
            ComposeFlow (flow, offset) => (result) {{ result = Add(flow, offset) }}""",
        )

    assert b"ComposeFlow" in builder().build(graph(PLUGIN))
    with pytest.raises(BuildError, match="replaced the ComposeFlow node 'compose' by standard"):
        builder().build(graph('plugin_version="1"'))


def test_an_engine_without_the_plugin_is_refused(tmp_path):
    from metafit.engines.tensorrt.network import ParsedStage

    with pytest.raises(BuildError, match="lacks the Warp plugin"):
        ParsedStage(one_layer(tmp_path, "Warp")).check_engine(b"an engine with Correlation alone")


def test_batch_one_keeps_a_static_profile(builder, tmp_path, caplog):
    with built_layers(caplog) as layers:
        builder(max_batch=4).build(one_layer(tmp_path, "Warp", batch="batch"))
    plugins = [text for kind, text in layers if kind == "custom_layer"]
    assert [re.search(r"Dimensions: \[(-?\d+)", text)[1] for text in plugins] == ["1", "-1"]
    with pytest.raises(BuildError, match="cannot build"):
        builder(max_batch=4).build(one_layer(tmp_path, "Warp"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[odd] y = Det(x)", "cannot read graph.onnx at the Det node 'odd'"),
        ("h = Cast<to=10>(x) [sum] y = Add(x, h)", "at the Add node 'sum'"),
        (f"[new] y = metafit.Unknown<{PLUGIN}>(x)", "Plugin not found"),
    ],
)
def test_a_bad_graph_is_two_lines(builder, tmp_path, capfd, body, message):
    with pytest.raises(BuildError, match=message) as caught:
        builder().build(save(tmp_path, f"g (float[1,3,3] x) => (float[1,3,3] y) {{ {body} }}"))
    assert len(str(caught.value).splitlines()) == 2
    assert capfd.readouterr() == ("", "")


def with_gpu(monkeypatch, sm, rtx=True, driver=13000):
    from metafit.plugins.driver import Device

    device = sm and Device(0, "Some GPU", sm, 1, None)
    monkeypatch.setattr("metafit.engines.tensorrt.target._device", lambda index: device)
    monkeypatch.setattr(library, "is_rtx", lambda: rtx)
    monkeypatch.setattr("cuda.bindings.driver.cuDriverGetVersion", lambda: (0, driver))


@pytest.mark.parametrize(
    ("here", "rtx", "options", "gpu"),
    [
        (None, True, {"gpu": None}, "sm_80, sm_86, sm_89, sm_120, sm_121"),
        (None, True, {"gpu": None, "precision": "fp8"}, "sm_89, sm_120, sm_121"),
        (None, True, {"gpu": "SM75"}, "sm_75"),
        (None, True, {"gpu": "12.0"}, "sm_120"),
        (89, True, {"gpu": "86"}, "sm_86"),
        (89, True, {"gpu": "sm_89"}, "sm_89 (Some GPU)"),
        (90, True, {"gpu": None}, "sm_90 (Some GPU)"),
        (90, False, {"gpu": None, "precision": "fp8"}, "sm_90 (Some GPU)"),
        (75, False, {"gpu": None, "precision": "int8"}, "sm_75 (Some GPU)"),
    ],
)
def test_the_target(builder, monkeypatch, here, rtx, options, gpu):
    with_gpu(monkeypatch, here, rtx)
    made = builder(**options)
    assert (made.gpu, made.can_run_here) == (gpu, "Some GPU" in gpu)


@pytest.mark.parametrize(
    ("here", "rtx", "options", "error", "message"),
    [
        (None, False, {"gpu": None}, BackendError, "there is none here"),
        (90, False, {"gpu": "sm_86"}, BackendError, "this one is sm_90"),
        (None, True, {"gpu": "sm_90"}, InputError, "builds for sm_75, .* not sm_90"),
        (None, True, {"gpu": "RTX 4090"}, InputError, "such as sm_86"),
        (None, True, {"gpu": "sm_86", "precision": "fp8"}, InputError, "sm_89 or newer"),
        (70, False, {"gpu": None}, InputError, "sm_75 or newer"),
        (None, True, {"gpu": "sm_75", "precision": "int8"}, InputError, "no INT8 on sm_75"),
        (75, True, {"gpu": None, "precision": "int8"}, InputError, "no INT8 on sm_75"),
    ],
)
def test_an_impossible_target_fails_at_once(
    builder, monkeypatch, here, rtx, options, error, message
):
    with_gpu(monkeypatch, here, rtx)
    with pytest.raises(error, match=message):
        builder(**options)


def test_an_old_driver_stops_only_a_build_for_its_own_gpu(builder, monkeypatch):
    with_gpu(monkeypatch, 89, driver=11080)
    with pytest.raises(BackendError, match=r"driver supports CUDA 11\.8"):
        builder(gpu=None)
    assert builder(gpu="sm_86").gpu == "sm_86"


@pytest.mark.parametrize(
    ("here", "rtx", "precision", "warning"),
    [
        (90, True, "fp16", r"not made for sm_90 .* --backend tensorrt .*pip install .*"),
        (89, True, "int8", r"int8 takes about 40% more launches than fp16 .*"),
        (89, True, "fp8", r"fp8 takes about 40% more launches than fp16 .*"),
        (89, True, "fp16", None),
        (90, False, "int8", None),
    ],
)
def test_a_poor_choice_is_named(builder, monkeypatch, caplog, here, rtx, precision, warning):
    with_gpu(monkeypatch, here, rtx)
    builder(gpu=None, precision=precision)
    assert re.search(warning, caplog.text) if warning else not caplog.text


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_steps_for_full_tensorrt_work_on_rtx_too(builder, tmp_path, monkeypatch, caplog):
    graph, launcher = one_layer(tmp_path, "Correlation"), Mock()
    builder().build(graph)  # Polygraphy keeps the library that it sees first.
    with_gpu(monkeypatch, 90, rtx=False)
    monkeypatch.setattr("metafit.plugins.driver.Device.current", lambda _: nullcontext())
    monkeypatch.setattr("metafit.engines.tensorrt.builder.launcher", launcher)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with built_layers(caplog) as layers:
        builder(gpu=None).build(graph)
    [plugin] = [text for kind, text in layers if kind == "custom_layer"]
    assert "Dimensions: [1,56,9,7]" in plugin  # HWC8
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    launcher().load.assert_called_once_with("correlation")
    assert len(list(tmp_path.glob("metafit/tensorrt/timings-*"))) == 1


def test_polygraphy_may_not_install_and_fp32_is_not_tf32(builder, trt, tmp_path, monkeypatch):
    import polygraphy.config

    from metafit.engines.tensorrt import builder as tensorrt

    configs, create = [], tensorrt.create_config
    monkeypatch.setattr(
        tensorrt, "create_config", lambda *a: configs.append(create(*a)) or configs[0]
    )
    monkeypatch.setattr(polygraphy.config, "AUTOINSTALL_DEPS", True)
    builder(precision="fp32").build(one_layer(tmp_path, "Warp", "float"))
    assert not polygraphy.config.AUTOINSTALL_DEPS
    assert not configs[0].get_flag(trt.BuilderFlag.TF32)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # RTX has the calls, but times nothing.
def test_the_timing_cache_is_kept_and_a_foreign_one_replaced(trt, tmp_path, monkeypatch):
    from metafit.engines.tensorrt.builder import timing_cache
    from metafit.plugins.tensorrt.reports import logger

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    file = CacheFile("tensorrt/timings", "sm_89", trt.__version__)
    trt_builder = trt.Builder(logger())
    kept = []
    for before in (None, None, b"another program's"):
        if before:
            file.write(before)
        with timing_cache(trt_builder.create_builder_config(), "sm_89"):
            pass
        kept.append(file.read())
    assert kept[0]
    assert kept == [kept[0]] * 3
