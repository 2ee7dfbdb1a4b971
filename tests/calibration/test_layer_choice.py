"""Whole graphs: where the Q/DQ nodes go, which layers hurt, and the search for the floor."""

import functools
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from calibration_support import calibrated, inputs
from scipy import stats

from metafit.calibration.dialects import choose_dialect
from metafit.calibration.plan import plan_layers
from metafit.calibration.qdq import quantised
from metafit.calibration.ranking import rank
from metafit.calibration.search import NEGLIGIBLE_WORK, assured_mean, fewest_in_float
from metafit.export.pipeline import stage_graphs
from metafit.export.precision import exact_nodes
from metafit.graphs.nodes import constant, made_by, nodes_of, operands, serialise
from metafit.graphs.walker import apply, execute
from metafit.runtime.openvino_cpu import openvino

QDQ = ("QuantizeLinear", "DequantizeLinear")


@functools.cache
def everything_quantised(architecture, backend, precision="int8"):
    case, dialect = calibrated(architecture), choose_dialect(backend, precision)
    plans = plan_layers(case.layers, case.ranges, "mse", dialect)
    return plans, quantised(case.model, plans, dialect)


def test_layers_are_named_after_the_checkpoints_weights(architecture):
    case = calibrated(architecture)
    names, modules = [layer.name for layer in case.layers], dict(case.network.named_modules())
    assert len(set(names)) == len(names) > 90
    for layer in case.layers:
        assert modules[layer.name.partition("#")[0]].out_channels == len(layer.weight)
    assert not [name for name in names if name.endswith(("offset", "output"))]


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
def test_flows_grids_and_the_composite_stay_in_float(architecture, backend):
    _, model = everything_quantised(architecture, backend)
    exact = exact_nodes(model.graph)
    assert len(exact) == len(exact_nodes(calibrated(architecture).model.graph))
    feeding = {source for node in exact for source in node.predecessors()} - exact
    assert len(feeding) > 5
    assert all(constant(node.inputs[1]) is not None for node in feeding)
    readers = {reader for node in exact for reader in node.successors()}
    readers |= {then for node in readers if node.op_type == "Concat" for then in node.successors()}
    assert not [node for node in readers if node.op_type in QDQ]


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_tensorrt_gets_symmetric_nodes_float_biases_and_quantised_residuals(precision):
    plans, model = everything_quantised("pfafn", "tensorrt", precision)
    convolutions = residuals = 0
    for stage in stage_graphs(model, "tensorrt", half=True):
        onnx.checker.check_model(serialise(stage.model), full_check=True)
        assert stage.model.opset_imports[""] == 19
        assert {spec.dtype for spec in stage.outputs} <= {"float16", "float32", "uint8"}
        for node in nodes_of(stage.model.graph, *QDQ):
            assert not constant(node.inputs[2]).astype(float).any()
        for node in nodes_of(stage.model.graph, "Conv"):
            source, weight, *bias = operands(node)
            assert {value.dtype for value in operands(node)} == {ir.DataType.FLOAT16}
            if scaled := made_by(weight, "DequantizeLinear"):
                convolutions += 1
                assert made_by(source, "DequantizeLinear")
                assert constant(scaled.inputs[1]).shape == constant(bias[0]).shape
        for node in nodes_of(stage.model.graph, "Add"):
            kinds = {source.op_type for source in node.predecessors()}
            residuals += kinds == {"Conv", "DequantizeLinear"}
    assert convolutions == len(plans)
    assert residuals == sum(plan.residual is not None for plan in plans) > 3


def test_onnx_runtime_runs_every_quantised_layer_in_integers(architecture, tmp_path):
    plans, model = everything_quantised(architecture, "onnxruntime")
    kinds, options = Counter(), onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    options.log_severity_level = 3
    for stage in stage_graphs(model, "onnxruntime", half=False):
        onnxruntime.InferenceSession(serialise(stage.model), options, ["CPUExecutionProvider"])
        kinds.update(node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node)
    assert kinds["QLinearConv"] == len(plans)


def test_openvino_runs_every_quantised_layer_in_integers(architecture):
    plans, model = everything_quantised(architecture, "openvino")
    core, precisions = openvino.Core(), Counter()
    for stage in stage_graphs(model, "openvino", half=False):
        compiled = core.compile_model(
            core.read_model(serialise(stage.model)), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
        )
        for op in compiled.get_runtime_model().get_ops():
            if op.get_rt_info()["layerType"].astype(str) == "Convolution":
                precisions[op.get_rt_info()["runtimePrecision"].astype(str)] += 1
    assert precisions["u8"] == len(plans)


def test_one_backward_pass_foretells_each_layers_damage(architecture):
    case, (plans, _) = calibrated(architecture), everything_quantised(architecture, "openvino")
    samples = [inputs(0), inputs(1)]
    ranking = rank(case.model, plans, choose_dialect("openvino", "int8"), samples * 3)
    exact = [execute(case.model.graph, sample)["tryon"] for sample in samples]

    def measured(plan):
        def step(node, given):
            if node is plan.layer.node:
                weight = plan.weights.values.swapaxes(0, int(plan.layer.transposed))
                arrays = (plan.source.rounded(given[0].numpy()), weight, plan.weights.bias)
                given = list(map(torch.tensor, arrays))
                if plan.layer.transposed:
                    return torch.conv_transpose2d(*given, stride=2, padding=1)
            return apply(node, given)

        results = [execute(case.model.graph, sample, step)["tryon"] for sample in samples]
        return np.mean([(a - b).square().mean() for a, b in zip(results, exact, strict=True)])

    actual, predicted = list(map(measured, ranking.plans[::8])), ranking.damages[::8]
    assert stats.spearmanr(actual, predicted).statistic > 0.9
    assert np.median(np.abs(10 * np.log10(np.divide(actual, predicted)))) < 1.5
    assert (np.diff(np.divide(ranking.damages, ranking.shares)) <= 0).all()


@pytest.mark.parametrize("seed", range(40))
def test_the_search_lands_near_the_fewest_float_layers_in_few_trials(seed):
    rng = np.random.default_rng(seed)
    shares = rng.dirichlet(np.ones(150))
    damages = np.sort(rng.lognormal(-8, 2, 150))[::-1] * shares
    actual = damages * rng.lognormal(rng.normal(0, 1), 0.5, 150)
    scores = -10 * np.log10(np.cumsum(actual[::-1])[::-1] / 4)
    floor, tried = rng.uniform(scores[0] - 1, scores[100]), []

    def trial(count):
        tried.append(count)
        return scores[count]

    found = fewest_in_float(shares, damages, trial, floor)
    assert found in tried
    assert scores[found] >= floor
    assert shares[np.searchsorted(scores, floor) : found].sum() < 0.03 + NEGLIGIBLE_WORK
    assert len(tried) == len(set(tried)) <= 7


@pytest.mark.parametrize("ceiling", [39.9, 20, -np.inf])
def test_the_search_gives_up_only_after_a_single_quantised_layer_fails(ceiling):
    tried = []

    def trial(count):
        tried.append(count)
        return ceiling

    assert fewest_in_float([1 / 150] * 150, [1e-6] * 150, trial, 40) is None
    assert tried[-1] == 149
    assert len(tried) <= 7


@pytest.mark.parametrize("pairs", [4, 16])
def test_the_assured_mean_is_seldom_above_the_true_one(pairs):
    draws = np.random.default_rng(0).normal(40, 3, (400, pairs))
    assert 0.005 < np.mean([assured_mean(scores) > 40 for scores in draws]) < 0.05
    assert assured_mean([45, 50, -np.inf, 45]) == -np.inf
