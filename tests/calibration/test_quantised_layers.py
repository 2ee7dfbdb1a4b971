"""One convolution at a time: its weights, its grids, and what runtimes make of its graph."""

import dataclasses
import os
import subprocess
import sys

import numpy as np
import onnx_ir as ir
import pytest
import torch
from calibration_support import one_layer
from scipy.ndimage import gaussian_filter

from metafit.bundle.measures import psnr
from metafit.calibration.dialects import choose_dialect, nearest_level
from metafit.calibration.plan import Plan, quantise_weights
from metafit.calibration.qdq import quantised
from metafit.graphs.nodes import serialise
from metafit.graphs.walker import apply
from metafit.machine import is_x86
from metafit.runtime.onnxruntime_cpu import load_graph
from metafit.runtime.openvino_cpu import CompiledGraph

TARGETS = [("openvino", "int8"), ("onnxruntime", "int8"), ("tensorrt", "int8"), ("tensorrt", "fp8")]
CPU = choose_dialect("openvino", "int8")
UNIT = CPU.grid((0, 1))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def convolved(layer, x, weight, bias):
    weight = weight.swapaxes(0, 1) if layer.transposed else weight
    return apply(layer.node, [torch.tensor(array) for array in (x, weight, bias)]).numpy()


def planned(layer, x, dialect):
    y = convolved(layer, x, layer.weight, layer.bias)
    source = dialect.grid((min(x.min(), 0), x.max()))
    return Plan(
        layer,
        quantise_weights(layer, dialect, source, x.mean((0, 2, 3))),
        source=source,
        residual=None,
        result=dialect.grid((y.min(), y.max())) if dialect.results else None,
    )


def as_planned(plan, x):
    y = convolved(plan.layer, plan.source.rounded(x), plan.weights.values, plan.weights.bias)
    return plan.result.rounded(y) if plan.result else y


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("backend", "precision"), TARGETS)
def test_the_graph_computes_what_was_planned(backend, precision, transposed):
    dialect, x = choose_dialect(backend, precision), normal(1, 16, 12, 10) + 1
    model, layer = one_layer(normal(16, 16, 3 + transposed, 3 + transposed), transposed=transposed)
    plan = planned(layer, x, dialect)
    graph = quantised(model, [plan], dialect)
    load = CompiledGraph if backend == "openvino" else load_graph
    result = load(serialise(graph))({"x": x})["tryon"]
    exact, peak = convolved(layer, x, layer.weight, layer.bias), np.ptp(result)
    assert psnr(result, as_planned(plan, x), peak) > 65
    assert (40 if precision == "fp8" else 50) < psnr(result, exact, peak) < 62
    assert [node.op_type for node in model.graph] == [layer.node.op_type]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("backend", "precision"), TARGETS[1:])
def test_errors_cancel_on_smooth_features(backend, precision, transposed):
    dialect = choose_dialect(backend, precision)
    x = gaussian_filter(normal(1, 16, 48, 48), (0, 0, 2, 2))
    _, layer = one_layer(normal(16, 16, 3 + transposed, 3 + transposed), transposed=transposed)
    weights = quantise_weights(layer, dialect, UNIT, np.zeros(16, np.float32))
    scales = weights.scales.reshape(-1, 1, 1, 1)
    nearest = nearest_level(layer.weight / scales, dialect.weights) * scales

    def error(values):
        return np.mean(convolved(layer, x, values - layer.weight, 0 * layer.bias) ** 2)

    assert error(weights.values) < error(nearest) / 2


@pytest.mark.parametrize("transposed", [False, True])
def test_the_bias_takes_back_the_mean_error(transposed):
    means = 5 * normal(16)
    x = np.broadcast_to(means.reshape(1, -1, 1, 1), (1, 16, 12, 10))
    _, layer = one_layer(normal(8, 16, 3 + transposed, 3 + transposed), transposed=transposed)
    weights = quantise_weights(layer, CPU, UNIT, means)

    def drift(bias):
        error = convolved(layer, x, weights.values - layer.weight, bias - layer.bias)
        return np.abs(error[0, :, 2:-2, 2:-2].mean((1, 2))).max()

    assert drift(weights.bias) < drift(layer.bias) / 100


@pytest.mark.parametrize("seed", range(24))
def test_no_two_products_can_overflow_16_bits(seed):
    rng = np.random.default_rng(seed)
    inputs, kernel = rng.choice([8, 9, 16, 49]), rng.choice([1, 3])
    weight = normal(8, inputs, kernel, kernel, seed=seed) ** rng.choice([1, 3]) + rng.choice([0, 9])
    _, layer = one_layer(np.float32(weight * rng.choice([-1, 1e-3])))
    weights = quantise_weights(layer, CPU, UNIT, np.zeros(inputs, np.float32))
    # A kernel pairs along the channels, and with an odd width maybe on into the next tap.
    row = weights.levels.transpose(0, 2, 3, 1).reshape(8, -1).astype(int)
    step = 1 if inputs % 2 else 2
    assert 255 * np.abs(row[:, :-1:step] + row[:, 1::step]).max() < 2**15
    assert (np.abs(weights.values - layer.weight).max((1, 2, 3)) < 3 * weights.scales).all()


@pytest.mark.skipif(not is_x86(), reason="only x86 saturates")
def test_openvino_is_right_without_vnni(tmp_path):
    x = np.random.default_rng(0).uniform(0.5, 1, (1, 32, 12, 10)).astype(np.float32)
    x[0, :, 0, 0] = -0.1
    model, layer = one_layer(normal(16, 32, 3, 3))
    expected = {}
    for name, dialect in (("ours", CPU), ("full", dataclasses.replace(CPU, saturates=False))):
        plan = planned(layer, x, dialect)
        ir.save(quantised(model, [plan], dialect), tmp_path / f"{name}.onnx")
        expected[name] = as_planned(plan, x)
    np.save(tmp_path / "x.npy", x)
    script = """if True:
        import numpy as np
        from metafit.runtime.openvino_cpu import CompiledGraph
        for name in ("ours", "full"):
            np.save(name, CompiledGraph(f"{name}.onnx")({"x": np.load("x.npy")})["tryon"])
    """
    environment = os.environ | {
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    scores = {n: psnr(np.load(tmp_path / f"{n}.npy"), y, np.ptp(y)) for n, y in expected.items()}
    assert scores["ours"] > 100
    assert scores["full"] < 50  # so the kernel that ran does saturate


@pytest.mark.parametrize(("backend", "precision"), TARGETS)
def test_dead_and_faint_channels_stay_finite_and_keep_their_bias(backend, precision):
    dialect, x, weight = (
        choose_dialect(backend, precision),
        normal(1, 16, 12, 10),
        normal(16, 16, 3, 3),
    )
    weight[0], weight[1], weight[2] = 0, 1e-12 * weight[1], 1e-42
    model, layer = one_layer(weight / 16)
    plan = planned(layer, x, dialect)
    result = load_graph(serialise(quantised(model, [plan], dialect)))({"x": x})["tryon"]
    assert np.abs(result[0, :3] - layer.bias[:3, None, None]).max() < 0.02


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_scales_for_fp16_graphs_are_exact_in_it_and_never_clip(precision):
    dialect, largest = choose_dialect("tensorrt", precision), np.geomspace(1e-9, 6e4, 200)
    scales = dialect.scale(largest, dialect.weights)
    assert (scales.astype(np.float16) == scales).all()
    assert (largest / scales <= (127 if precision == "int8" else 448)).all()
    assert np.isfinite(np.float16(1 / dialect.grid((0, 1e-9)).scale))
