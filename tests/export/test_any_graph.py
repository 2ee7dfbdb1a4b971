"""The passes on small networks that are nothing like PF-AFN."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from graphs import Draft, assert_calibration_agrees, assert_exact, op_counts, random_inputs, run
from torch import nn
from torch.nn import functional

from metafit.bundle.signature import Cut, Input, Output, Signature
from metafit.calibration.half import HalfLayers, with_half_sums
from metafit.errors import BuildError
from metafit.export.pipeline import matches, optimised, single_graph
from metafit.export.precision import convert_to_half, emulate_half, keep_in_fp32
from metafit.export.rewrites.batch_norm import fold_batch_norm
from metafit.export.rewrites.upsampled_conv import fuse_upsampling, transpose_upsampling
from metafit.export.stages import with_dynamic_batch
from metafit.export.trace import trace
from metafit.graphs.nodes import nodes_of, serialise, shape
from metafit.graphs.ops import apply
from metafit.models.network import Network
from metafit.runtime.onnxruntime_cpu import load_graph

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def resize(mode, positions, *extent, **more):
    return (
        "Resize",
        (None, *extent),
        {"mode": mode, "coordinate_transformation_mode": positions, **more},
    )


NODES = [
    ("MaxPool", (), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 0, 1, 1]}),
    ("MaxPool", (), {"kernel_shape": [2, 3], "strides": [2, 2], "ceil_mode": 1}),
    ("AveragePool", (), {"kernel_shape": [3, 3], "pads": [1] * 4}),
    ("AveragePool", (), {"kernel_shape": [3, 3], "pads": [1] * 4, "count_include_pad": 1}),
    ("GlobalAveragePool", (), {}),
    ("PRelu", (floats(0.1, -0.5, 2, 0).reshape(4, 1, 1),), {}),
    ("Clip", (floats(0)[0, ...], floats(0.6)[0, ...]), {}),
    ("Clip", (None, floats(0.6)[0, ...]), {}),
    ("HardSigmoid", (), {"alpha": 0.4}),
    ("HardSwish", (), {}),
    ("Elu", (), {"alpha": 0.5}),
    *((name, (), {}) for name in ("Cos", "Mish", "Sign", "Sin", "Softplus")),
    ("Softmax", (), {"axis": 1}),
    ("Max", (floats(0.3), floats(-1)), {}),
    ("Pow", (floats(2),), {}),
    ("ReduceMean", (ints(-1, 2),), {"keepdims": 0}),
    ("ReduceMax", (ints(1),), {}),
    ("ReduceSum", (), {}),
    ("ReduceL2", (ints(1),), {}),
    ("Flatten", (), {"axis": 2}),
    ("Gather", (ints(-1, 0),), {"axis": -1}),
    ("Slice", (ints(-1, 1), ints(-99, 3), ints(3, 1), ints(-2, 1)), {}),
    ("Pad", (ints(0, 1, 2, 0, 0, 0, 1, 3), floats(0.5)[0, ...]), {}),
    ("Pad", (ints(0, 0, 2, 0, 0, 0, 1, 3),), {"mode": "edge"}),
    ("Conv", (np.ones((2, 2, 2, 3), np.float32),), {"group": 2, "pads": [0, 1, 2, 0]}),
    (
        "ConvTranspose",
        (np.ones((4, 2, 3, 3), np.float32),),
        {"strides": [2, 2], "output_padding": [1, 0]},
    ),
    resize("linear", "align_corners", None, ints(2, 4, 9, 12)),
    resize("linear", "half_pixel", floats(1, 1, 1.5, 1.5)),
    resize("nearest", "asymmetric", floats(1, 1, 3, 2), nearest_mode="floor"),
]


@pytest.mark.parametrize(("op_type", "operands", "attributes"), NODES)
def test_calibration_runs_an_op_as_onnx_runtime_does(op_type, operands, attributes):
    draft = Draft(0)
    x = draft.input("x", 2, 4, 5, 7)
    assert_calibration_agrees(draft.model(draft.add(op_type, x, *operands, **attributes)))


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [("Conv", {"auto_pad": "SAME_UPPER"}), ("Relu", {"slope": 2}), ("Resize", {"antialias": 1})],
)
def test_calibration_ignores_no_attribute(op_type, attributes):
    [(name, value)], node = attributes.items(), ir.node(op_type, [], attributes)
    node.outputs[0].shape = ir.Shape([1])
    with pytest.raises(BuildError, match=f"{op_type} node with {name}={value}"):
        apply(node, [torch.zeros(1, 1, 1, 1)])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_a_batch_norm_folds_into_a_convolution_of_any_grouping(seed, op_type):
    draft = Draft(seed)
    groups, inputs, outputs = draft.sizes(3, high=4)
    dims = (groups * outputs, inputs) if op_type == "Conv" else (groups * inputs, outputs)
    x = draft.input("x", 1, groups * inputs, 5, 4)
    x = draft.add(op_type, x, draft.normal(*dims, 3, 2), group=groups, strides=[2, 1])
    gain, offset, mean, variance = draft.normal(4, shape(x)[1])
    model = draft.model(draft.add("BatchNormalization", x, gain, offset, mean, variance**2 + 1))
    assert assert_exact(fold_batch_norm, model) == {op_type: 1}


def in_emulated_half(model, inputs):
    convert_to_half(model)
    onnx.checker.check_model(serialise(model), full_check=True)
    emulate_half(model)
    return run(model, inputs)


@pytest.mark.parametrize("through", [ir.DataType.BOOL, ir.DataType.INT32, HALF, ir.DataType.DOUBLE])
def test_fp16_takes_a_networks_own_casts(through):
    draft = Draft(0)
    x = draft.conv(draft.input("x", 1, 2, 4, 4), 3)
    there_and_back = draft.add("Cast", draft.add("Cast", x, to=through), to=FLOAT)
    model = draft.model(draft.conv(draft.add("Mul", x, there_and_back), 2))
    inputs = random_inputs(model)
    [expected], [made] = run(model, inputs).values(), in_emulated_half(model, inputs).values()
    np.testing.assert_allclose(made, expected, atol=0.02)
    assert made.dtype == np.float32


@pytest.mark.parametrize("guard", ["Add", "Max"])
def test_fp16_keeps_an_epsilon_that_it_cannot_hold(guard):
    draft = Draft(0)
    x = draft.add("Relu", draft.add("Conv", draft.input("x", 1, 2, 4, 4), draft.normal(2, 2, 1, 1)))
    power = draft.add("ReduceMean", draft.add("Mul", x, x), ints(1))
    length = draft.add("Sqrt", draft.add(guard, power, floats(1e-8)))
    model = draft.model(draft.conv(draft.add("Mul", x, draft.add("Reciprocal", length)), 2))
    inputs = random_inputs(model)
    inputs["x"][..., 0] = 0
    [expected], [made] = run(model, inputs).values(), in_emulated_half(model, inputs).values()
    np.testing.assert_allclose(made, expected, atol=0.02)
    assert op_counts(model)["Cast"] > 4  # the convolutions were still rounded


def test_a_mark_outlives_the_rewrites_of_its_node():
    draft = Draft(0)
    model = draft.model(draft.conv(draft.conv(draft.doubled(draft.input("x", 1, 2, 4, 4)), 3), 2))
    keep_in_fp32(nodes_of(model.graph, "Conv")[0])
    assert (fuse_upsampling(model), transpose_upsampling(model), fuse_upsampling(model)) == (
        1,
        1,
        0,
    )
    convert_to_half(model)
    types = {n.op_type: n.inputs[1].dtype for n in nodes_of(model.graph, "Conv", "ConvTranspose")}
    assert types == {"ConvTranspose": FLOAT, "Conv": HALF}


class Reshaping(Network):
    def __init__(self):
        super().__init__()
        self.linear, self.conv = nn.Linear(48, 16), nn.Conv2d(5, 2, 3, padding=1)

    @classmethod
    def signature(cls, size):
        return Signature((Input("x", "photo", size),), (Output("y", "heatmap"),), (Cut("all"),))

    def forward(self, x):
        count = len(x)
        code = self.linear(x.view(count, -1)).view(count, 1, 4, 4)
        planes = x.reshape(count * 3, 1, 4, 4).cumsum(2).reshape(count, 3, 4, 4)
        first, rest = torch.cat([code, planes, torch.ones_like(code)], 1).split([2, 3], 1)
        y = self.conv(torch.cat([rest, first], 1))
        return {"y": functional.interpolate(y, (6, 5), mode="bilinear", align_corners=True)}


def test_a_traced_batch_of_one_becomes_any_batch():
    network, x = Reshaping().eval().requires_grad_(False), torch.randn(3, 3, 4, 4)
    model = optimised(trace(network, (4, 4)))
    assert not any(matches(model).values())
    whole = single_graph(model, half=False, portable=False)
    with_dynamic_batch(whole)
    made = load_graph(serialise(whole), batch=3)({"x": x.numpy()})["y"]
    np.testing.assert_allclose(made, network(x)["y"], atol=1e-5)


def test_sums_in_half_leave_a_condition_as_it_is():
    draft = Draft(0)
    x = draft.conv(draft.input("x", 1, 2, 4, 4), 3)
    positive = draft.add("Where", draft.add("Greater", x, floats(0)), x, floats(0))
    model = draft.model(draft.conv(positive, 2))
    inputs = random_inputs(model)
    [made] = with_half_sums(model, {"x": torch.from_numpy(inputs["x"])}, 8).values()
    np.testing.assert_allclose(made, *run(model, inputs).values(), atol=0.02)


def test_calibration_names_a_convolution_that_is_not_of_a_picture():
    draft = Draft(0)
    model = draft.model(draft.add("Conv", draft.input("x", 1, 2, 5), draft.normal(2, 2, 3)))
    with pytest.raises(BuildError, match="a 1-D Conv node"):
        HalfLayers(model, model).observe([{"x": torch.zeros(1, 2, 5)}])
