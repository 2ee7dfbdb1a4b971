"""The C++ plugins: compiled, loaded and built into engines, but not executed."""

import ctypes
import itertools
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from plugin_calls import ENQUEUES, OPTIONS
from small_graphs import PLUGIN, between_convolutions, built_layers, flow_level, one_layer, save
from support import lacking

from metafit.errors import BuildError, InputError
from metafit.plugins import plan
from metafit.plugins.native import build_native_plugins
from metafit.plugins.native.build import SOURCES, _headers, kernel_table
from metafit.plugins.tensorrt import trust
from metafit.plugins.tensorrt.ops import OPS
from metafit.plugins.tensors import DeviceTensor, supported_types

PLAN_PROBE = """
#include "plan.h"
using namespace metafit;
extern "C" const char* plan(int operation, const int* numbers, int processors, int64_t* launch) {
  Operand tensors[3];
  for (Operand& tensor : tensors) {
    const int* n = numbers + 7 * (&tensor - tensors);
    tensor = {reinterpret_cast<void*>(intptr_t{n[0]}), n[1], n[2], n[3], n[4], n[5], n[6] != 0};
  }
  const auto& [a, b, result] = tensors;
  const Kernel& kernel = kKernels[choose(Operation(operation), a, b, result, processors)];
  launch[0] = kernel.blocks(result), launch[1] = kernel.threads, launch[2] = kernel.shared_bytes;
  return kernel.name.data();
}
"""


def test_both_languages_plan_the_same_launches(tmp_path):
    if not shutil.which("g++"):
        lacking("g++")
    (tmp_path / "kernel_table.h").write_text(kernel_table())
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-I.", f"-I{SOURCES}", "-xc++", "-"]
    subprocess.run(command, input=PLAN_PROBE, text=True, cwd=tmp_path, check=True)
    native = ctypes.CDLL(tmp_path / "a.out").plan
    native.restype = ctypes.c_char_p
    rng, chosen = np.random.default_rng(0), set()

    def tensor(shape, dtype):
        pitch = rng.choice([0, shape[1], -(-shape[1] // 8) * 8], p=[0.2, 0.3, 0.5])
        return DeviceTensor(int(rng.choice([256, 256, 256, 264])), shape, dtype, int(pitch))

    for (index, op), _ in itertools.product(enumerate(OPS.values()), range(500)):
        batch, height, width = map(int, rng.integers(1, (4, 70, 70)))
        c = int(rng.choice([3, 12, 16, 256]))
        channels = {"Correlation": (c, c, 49), "ComposeFlow": (2, 2, 2)}.get(op.name, (c, 2, c))
        types = rng.choice(supported_types(op.operation))[[0, 1, op.inputs]].tolist()
        tensors = [
            tensor((batch, n, height, width), t) for n, t in zip(channels, types, strict=True)
        ]
        numbers = [n for t in tensors for n in (t.pointer, *t.shape, t.pitch, t.dtype == "float16")]
        processors, launch = int(rng.integers(1, 150)), (ctypes.c_int64 * 3)()
        name = native(index, (ctypes.c_int * 21)(*numbers), processors, launch).decode()
        kernel = plan.choose(op.operation, *tensors, processors)
        expected = (kernel.name, kernel.blocks(tensors[2]), kernel.threads, kernel.shared_bytes)
        assert (name, *launch) == expected
        chosen.add(name)
    assert len(chosen) == kernel_table().count("  X(")


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    if not (root := os.environ.get("TENSORRT_ROOT")):
        pytest.skip("TENSORRT_ROOT is not set")
    output = tmp_path_factory.mktemp("native") / "my plugins.so"
    build_native_plugins(output, Path(root), sms=[89])
    return output


@pytest.mark.parametrize("dtype", ["float16", "float"])
@pytest.mark.parametrize("op", OPS)
def test_it_is_embedded_and_builds_as_the_python_plugin_does(
    builder, native, tmp_path, caplog, monkeypatch, op, dtype
):
    graph = one_layer(tmp_path, op, dtype, "batch")
    with built_layers(caplog) as python_layers:
        python_engine = builder(max_batch=2).build(graph)
    monkeypatch.delattr("metafit.plugins.tensorrt.plugin.Plugin")  # No Python plugin can be made.
    with built_layers(caplog) as native_layers:
        native_engine = builder(max_batch=2, native_plugins=native).build(graph)
    assert native_layers == python_layers != []
    assert native.read_bytes() in native_engine
    assert trust.is_trusted(native_engine)
    assert not trust.is_trusted(native_engine + b"changed")

    start = python_engine.index(f"{op}\0".encode())  # The serialised fields follow the name.
    end = python_engine.index(b"layout", start) + len("layout") + 12
    assert end - start < 160
    assert python_engine[start:end] in native_engine


@pytest.mark.parametrize("op", OPS)
def test_it_offers_tensorrt_the_python_plugins_formats(builder, native, tmp_path, caplog, op):
    """As on full TensorRT, where nothing asks for the format HWC."""
    listings = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("metafit.engines.tensorrt.network.avoid_copies", lambda _: {})
        for options in ({}, {"native_plugins": native}):
            with built_layers(caplog) as layers:
                builder(**options).build(one_layer(tmp_path, op))
            listings.append(layers)
    assert listings[0] == listings[1]
    assert not any("(NHWC)" in text for kind, text in listings[0] if kind == "custom_layer")


def test_it_spares_the_copies_that_the_python_plugins_do(builder, native, tmp_path, caplog):
    listings = []
    for options in ({}, {"native_plugins": native}):
        with built_layers(caplog) as layers:
            builder(**options).build(flow_level(tmp_path))
        listings.append(layers)
    assert listings[0] == listings[1] != []


@pytest.fixture(scope="module")
def probe(native, tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("probe")
    shutil.copytree(SOURCES.with_name("kernels"), tmp_path / "kernels")
    shutil.copytree(SOURCES, tmp_path / "native")
    shutil.copy(Path(__file__).with_name("enqueue_probe.cu"), tmp_path)
    (tmp_path / "kernel_table.h").write_text(kernel_table())
    headers = f"-isystem={_headers(Path(os.environ['TENSORRT_ROOT'])).resolve()}"
    command = ["nvcc", "-std=c++17", "--shared", "-Xcompiler=-fPIC", "-I.", headers]
    subprocess.run([*command, "enqueue_probe.cu"], cwd=tmp_path, check=True)
    return ctypes.CDLL(tmp_path / "a.out")


@pytest.mark.parametrize(("op", "values", "option"), OPTIONS)
def test_both_languages_hand_the_kernels_the_same_option(probe, op, values, option):
    names = (ctypes.c_char_p * len(values))(*map(str.encode, values))
    numbers = (ctypes.c_float * len(values))(*values.values())
    probe.option.restype = ctypes.c_float
    assert probe.option(list(OPS).index(op), len(values), names, numbers) == option


def test_both_languages_hand_the_kernels_the_same_tensors(trt, probe):
    for op, layout, channels, formats, expected in ENQUEUES:
        codes = [int(getattr(trt.TensorFormat, name)) for name in formats]
        launched, step = (plan.TensorArgument * 3)(), plan.StepArgument()
        given = (ctypes.c_int * 10)(*channels, *codes)
        index = list(OPS).index(op)
        assert probe.enqueue(index, layout, len(codes), given, launched, ctypes.byref(step)) == 0
        if step.offset_is_half:
            launched = [*launched[:2], step.offset, launched[2], step.flow]
        assert [(t.batch, t.channels, t.height, t.width, t.pitch) for t in launched] == [
            (2, count, 5, 6, pitch) for count, pitch in expected
        ]


def test_its_engines_have_plain_inputs_and_only_those_with_plugins_carry_it(
    builder, native, tmp_path, caplog
):
    with built_layers(caplog) as layers:
        builder(native_plugins=native).build(between_convolutions(tmp_path))
    assert "Name: x, Dimensions: [1,32,24,16]" in layers[0][1]
    plain = save(tmp_path, "g (float[1,4] x) => (float[1,4] y) { y = Relu(x) }")
    assert native.read_bytes() not in builder(native_plugins=native).build(plain)


def test_it_refuses_a_misfit_node_with_a_reason(builder, native, tmp_path):
    text = f"""g (float[1,8,4,4] a, float[1,3,4,4] b) => (float[1,8,4,4] c) {{
        c = metafit.Warp<{PLUGIN}>(a, b) }}"""
    with pytest.raises(BuildError, match="metafit::Warp: the shapes of its tensors do not fit"):
        builder(native_plugins=native).build(save(tmp_path, text))


def test_a_library_that_would_ignore_an_attribute_is_refused(builder, native, tmp_path):
    older = tmp_path / "older.so"
    older.write_bytes(native.read_bytes().replace(b"align_corners", b"something_old"))
    with pytest.raises(BuildError, match="older metafit: its Warp lacks align_corners"):
        builder(native_plugins=older).build(one_layer(tmp_path, "Warp"))


def test_a_wrong_library_fails_at_once(builder, tmp_path):
    with pytest.raises(InputError, match="there is no plugin library"):
        builder(native_plugins=tmp_path / "absent.so")
    (tmp_path / "text.so").write_text("not a library")
    with pytest.raises(InputError, match="does not hold metafit's plugins"):
        builder(native_plugins=tmp_path / "text.so")


def test_missing_headers_and_compiler_are_named(tmp_path):
    with pytest.raises(InputError, match=r"has no include/NvInferRuntime\.h"):
        build_native_plugins(tmp_path / "out.so", tmp_path)
    (tmp_path / "NvInferRuntime.h").touch()
    with pytest.raises(BuildError, match="install the CUDA toolkit"):
        build_native_plugins(tmp_path / "out.so", tmp_path, nvcc=str(tmp_path / "nvcc"))
    assert not (tmp_path / "out.so").exists()
