"""The custom nodes' standard-op forms, on each CPU runtime, against PyTorch in float64."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from graphs import Draft, run

from metafit.export.functions import inline_functions
from metafit.export.rewrites.banded_nodes import band_warps
from metafit.export.stages import with_dynamic_batch
from metafit.graphs.nodes import DOMAIN, nodes_of, serialise
from metafit.graphs.walker import execute as execute_graph
from metafit.plugins.torch_ops import offset_to_flow, plain_correlation
from metafit.runtime.openvino_cpu import CompiledGraph


def on_onnxruntime(model, inputs):
    return run(model, inputs)


def on_openvino(model, inputs):
    inline_functions(model)
    return CompiledGraph(serialise(model), threads=1)(inputs)


def in_bands(model, band_numbers):
    band_warps(model, band_numbers)
    assert not nodes_of(model.graph, "Warp")
    return model


def banded_on_openvino(model, inputs):
    return on_openvino(in_bands(model, 1), inputs)


def banded_for_any_batch(model, inputs):
    """Rewritten for one picture, as a build does, and then given several."""
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.shape = ir.Shape([1, *value.shape[1:]])
    with_dynamic_batch(in_bands(model, 5000))
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.shape = ir.Shape(["any", *value.shape[1:]])  # our loader fixes `batch` at 1
    return run(model, inputs)


def in_calibration(model, inputs):
    outputs = execute_graph(model.graph, {name: torch.tensor(x) for name, x in inputs.items()})
    return {name: tensor.numpy() for name, tensor in outputs.items()}


@pytest.fixture(
    params=[
        (on_onnxruntime, 3),
        (on_openvino, 1),
        (banded_on_openvino, 1),
        (banded_for_any_batch, 3),
        (in_calibration, 2),
    ],
    ids=lambda param: param[0].__name__,
)
def runtime(request):
    return request.param


def check(execute, op_type, arrays, expected, tolerance=1e-5, **attributes):
    draft = Draft(0)
    inputs = {f"x{index}": array for index, array in enumerate(arrays)}
    values = [
        draft.input(name, *array.shape, dtype=ir.DataType.from_numpy(array.dtype))
        for name, array in inputs.items()
    ]
    like = ir.val("like", values[0].dtype, expected.shape)
    result = draft.editor.add_like(like, op_type, *values, domain=DOMAIN, **attributes)
    model = draft.model(result)
    got = execute(model, inputs)[model.graph.outputs[0].name]
    assert got.dtype == arrays[0].dtype
    np.testing.assert_allclose(got, expected.numpy(), rtol=tolerance, atol=tolerance)


def sample(source, flow, align_corners, padding="border"):
    grid = flow.permute(0, 2, 3, 1)
    return torch.nn.functional.grid_sample(source, grid, "bilinear", padding, bool(align_corners))


def corners(seed):
    """A node without the attribute is aligned."""
    return [{}, {"align_corners": 1}, {"align_corners": 0}, {"align_corners": 0}][seed]


def wide(*arrays):
    return [torch.tensor(array, dtype=torch.float64) for array in arrays]


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (8, 8), (9, 7), (16, 25)])
def test_correlation(runtime, size):
    (execute, batch), draft = runtime, Draft(size)
    a, b = draft.normal(2, batch, *draft.sizes(1), *size)
    expected = torch.nn.functional.leaky_relu(plain_correlation(*wide(a, b)), 0.25)
    check(execute, "Correlation", [a, b], expected, negative_slope=0.25)


def test_half_correlation_sums_in_fp32():
    a = np.full((1, 256, 4, 4), 30, np.float16)  # the sum is 230,400, and FP16 ends at 65,504
    check(on_onnxruntime, "Correlation", [a, a], plain_correlation(*wide(a, a)))


@pytest.mark.parametrize("padding", ["border", "zeros"])
@pytest.mark.parametrize("channels", [3, 17])
@pytest.mark.parametrize("seed", range(4))
def test_warp(runtime, padding, channels, seed):
    (execute, batch), draft = runtime, Draft(seed)
    features, flow = draft.normal(batch, channels, *draft.sizes(2)), draft.normal(batch, 2, 9, 11)
    flow[..., 0, :4] = [-1, 1, -1e6, 1e6]
    expected = sample(*wide(features, flow), corners(seed).get("align_corners", 1), padding)
    zeros = int(padding == "zeros")
    check(execute, "Warp", [features, flow], expected, zero_padding=zeros, **corners(seed))


@pytest.mark.parametrize("seed", range(4))
def test_compose_flow(runtime, seed):
    (execute, batch), draft = runtime, Draft(seed)
    arrays = draft.normal(2, batch, 2, *draft.sizes(2, low=2))
    flow, offset = wide(*arrays)
    expected = sample(flow, offset_to_flow(offset), corners(seed).get("align_corners", 1))
    check(execute, "ComposeFlow", list(arrays), expected, **corners(seed))
