"""The Python plugins, in engines that TensorRT-RTX builds and by direct calls. No kernel runs."""

import re
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import ANY, Mock

import numpy as np
import onnx_ir as ir
import pytest
from plugin_calls import ENQUEUES, OPTIONS
from small_graphs import PLUGIN, built_layers, one_layer, save

from metafit.errors import BackendError, BuildError
from metafit.plugins.tensorrt import library
from metafit.plugins.tensorrt.ops import OPS
from metafit.plugins.tensors import DeviceTensor, supported_types


@pytest.mark.parametrize("dtype", ["float16", "float"])
@pytest.mark.parametrize("op", OPS)
def test_one_layer_engine(builder, tmp_path, caplog, op, dtype):
    file = one_layer(tmp_path, op, dtype)
    with built_layers(caplog) as layers:
        engine = builder().build(file)
    assert [kind for kind, _ in layers].count("custom_layer") == 1
    assert op.encode() in engine
    [listed] = (text.partition("Outputs")[2] for kind, text in layers if kind == "custom_layer")
    declared = [str(list(output.shape)).replace(" ", "") for output in ir.load(file).graph.outputs]
    assert re.findall(r"Dimensions: (\[.*?\])", listed) == declared


def test_a_stored_graph_without_the_corners_attribute_builds_as_aligned(builder, tmp_path, caplog):
    def stored_corners(file):
        """After a field's name come its type and length."""
        return set(re.findall(rb"align_corners\0.{8}(.)", builder().build(file), re.DOTALL))

    old = Path(__file__).parents[1] / "runtime/format_1/warp.onnx"
    assert not any("align_corners" in node.attributes for node in ir.load(old).graph)
    assert stored_corners(old) == {b"\1"}
    assert stored_corners(one_layer(tmp_path, "Warp")) == {b"\0"}
    assert not caplog.records


def test_an_engine_stores_the_attribute(builder, tmp_path):
    engine = builder().build(one_layer(tmp_path, "Correlation"))
    assert struct.pack("f", 0.25) in engine[engine.rindex(b"negative_slope") :][:32]


@pytest.mark.parametrize(
    ("signature", "op", "message"),
    [
        ("float16[1,8,4,4] a, float16[1,2,4,4] b", "Warp", "Warp takes types"),
        ("float[1,8,4] a, float[1,8,4] b", "Correlation", "shape N × C × H × W"),
        ("float[1,8,4,4] a, float[1,9,4,4] b", "Correlation", r"but got \(1, 8, 4, 4\) and"),
    ],
)
def test_a_misfit_node_fails_with_the_plugins_reason(builder, tmp_path, signature, op, message):
    text = f"g ({signature}) => (float[1,?,?,?] c) {{ c = metafit.{op}<{PLUGIN}>(a, b) }}"
    with pytest.raises(BuildError, match=message) as caught:
        builder().build(save(tmp_path, text))
    assert len(str(caught.value).splitlines()) <= 2


@pytest.fixture
def kernels(trt, monkeypatch):
    kernels = Mock(spec=["load", "launch"])
    monkeypatch.setattr("metafit.plugins.tensorrt.plugin.current_device", lambda: None)
    monkeypatch.setattr("metafit.plugins.tensorrt.plugin.launcher", lambda device: kernels)
    return kernels


def reloaded(trt, op, **values):
    """A plugin as a runtime gets it: made, serialised, made again and attached to a context."""
    creator = trt.get_plugin_registry().get_creator(op, "1", "metafit")
    given = [SimpleNamespace(name=name, data=np.array([value])) for name, value in values.items()]
    built = creator.create_plugin("node", given, trt.TensorRTPhase.BUILD).clone()
    loaded = creator.create_plugin(
        "node", built.get_fields_to_serialize(), trt.TensorRTPhase.RUNTIME
    )
    return loaded.attach_to_context(None)


def description(trt, shape, dtype, layout):
    tensor = trt.PluginTensorDesc()
    tensor.dims, tensor.type = trt.Dims(shape), getattr(trt, dtype)
    tensor.format = getattr(trt.TensorFormat, layout)
    return tensor


@pytest.mark.parametrize(("op", "layout", "channels", "formats", "expected"), ENQUEUES)
def test_enqueue_only_launches_with_each_layouts_pitch(
    trt, kernels, op, layout, channels, formats, expected
):
    plugin = reloaded(trt, op, layout=layout)
    dtypes, inputs = supported_types(OPS[op].operation)[0], OPS[op].inputs
    pointers = [8 * (at + 1) for at in range(len(dtypes))]
    shapes = [(2, count, 5, 6) for count in channels]
    tensors = [description(trt, *each) for each in zip(shapes, dtypes, formats, strict=True)]
    kernels.load.assert_called_once_with(OPS[op].operation)
    plugin.enqueue(tensors[:inputs], tensors[inputs:], pointers[:inputs], pointers[inputs:], 0, 7)
    launched = [
        DeviceTensor(pointer, (2, count, 5, 6), dtype, pitch)
        for pointer, dtype, (count, pitch) in zip(pointers, dtypes, expected, strict=True)
    ]
    step = (launched.pop(2), launched.pop()) if inputs == 3 else None
    kernels.launch.assert_called_once_with(OPS[op].operation, *launched, 7, ANY, step)
    kernels.load.assert_called_once()


@pytest.mark.parametrize(("op", "values", "option"), OPTIONS)
def test_options_and_their_defaults_reach_the_kernel(trt, kernels, op, values, option):
    tensor = description(trt, (1, 2, 3, 4), "float32", "LINEAR")
    ins, outs = OPS[op].inputs, OPS[op].outputs
    reloaded(trt, op, **values).enqueue(
        [tensor] * ins, [tensor] * outs, [0] * ins, [0] * outs, 0, 0
    )
    assert kernels.launch.call_args.args[5] == option


def test_a_failed_launch_is_an_error_even_if_tensorrt_drops_it(trt, kernels):
    from metafit.plugins.tensorrt.reports import reporting

    kernels.launch.side_effect = BackendError("cuLaunchKernel failed")
    tensor = description(trt, (1, 2, 3, 4), "float32", "LINEAR")
    plugin = reloaded(trt, "ComposeFlow")
    with (
        pytest.raises(BackendError, match="a plugin failed in enqueue: cuLaunchKernel failed"),
        reporting(),
        pytest.raises(BackendError),
    ):
        plugin.enqueue([tensor] * 2, [tensor], [0, 0], [0], 0, 0)


def test_the_parser_does_not_abort_where_the_user_imported_rtx_first(trt, tmp_path):
    script = (
        "import pathlib, sys, tensorrt_rtx\n"
        "from metafit.engines.tensorrt.builder import EngineBuilder\n"
        "EngineBuilder('tensorrt-rtx', gpu='sm_86').build(pathlib.Path(sys.argv[1]))"
    )
    command = [sys.executable, "-c", script, one_layer(tmp_path, "Warp")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_plugins_dropped_after_a_build_leave_the_heap_whole(trt, tmp_path):
    script = (
        "import pathlib, sys\n"
        "from metafit.engines.tensorrt.builder import EngineBuilder\n"
        "builder = EngineBuilder('tensorrt-rtx', gpu='sm_86')\n"
        "from metafit.plugins.tensorrt.ops import OPS\n"
        "from metafit.plugins.tensorrt.plugin import Plugin\n"
        "for _ in range(3):\n"
        "    builder.build(pathlib.Path(sys.argv[1]))\n"
        "    for _ in range(40):\n"
        "        [Plugin(OPS['ComposeFlow'], {'align_corners': 1, 'layout': 0})"
        " for _ in range(100)]"
    )
    command = [sys.executable, "-c", script, one_layer(tmp_path, "ComposeFlow")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_one_library_to_a_process(trt):
    with pytest.raises(BackendError, match="already uses tensorrt-rtx"):
        library.load("tensorrt")


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (None, "install metafit's tensorrt extra"),
        (SimpleNamespace(__version__="10.3.0"), "too old"),
    ],
)
def test_a_missing_or_old_library_is_named(monkeypatch, module, message):
    monkeypatch.setattr(library, "_loaded", {})
    monkeypatch.setitem(sys.modules, "tensorrt", module)
    with pytest.raises(BackendError, match=message):
        library.load("tensorrt")
