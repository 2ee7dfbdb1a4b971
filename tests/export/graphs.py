"""Small graphs with random weights, and running them."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import torch
from networks import sign

from metafit.export.functions import attach_functions
from metafit.export.rewrites.upsampled_conv import transpose_upsampling
from metafit.graphs.nodes import OPSET, Editor, serialise, shape, tidy
from metafit.graphs.walker import execute
from metafit.runtime.onnxruntime_cpu import load_graph


class Draft:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="draft")
        self.editor = Editor(self.graph)
        self.add = self.editor.add

    def sizes(self, count, low=1, high=7):
        return [int(size) for size in self.random.integers(low, high, count)]

    def normal(self, *dims):
        return self.random.standard_normal(dims, np.float32)

    def input(self, name, *dims, dtype=ir.DataType.FLOAT):
        self.graph.inputs.append(ir.val(name, dtype, dims))
        return self.graph.inputs[-1]

    def conv(self, x, outputs, kernel=3, **attributes):
        inputs = shape(x)[1]
        weight = self.normal(outputs, inputs, kernel, kernel) / np.float32(kernel * inputs**0.5)
        attributes = {"pads": [kernel // 2] * 4} | attributes
        return self.add("Conv", x, weight, self.normal(outputs), **attributes)

    def doubled(self, x, mode="nearest"):
        scales = np.array([1, 1, 2, 2], np.float32)
        corners = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return self.add("Resize", x, None, scales, mode=mode, **corners)

    def model(self, *outputs):
        self.graph.outputs.extend(outputs)
        model = ir.Model(self.graph, ir_version=10)
        tidy(model)
        sign(self.graph)
        return model


def run(model, inputs):
    model = model.clone()
    transpose_upsampling(model)
    attach_functions(model)
    content = serialise(model)
    onnx.checker.check_model(content, full_check=True)
    return load_graph(content, threads=1)(inputs)


def random_inputs(model, seed=0):
    random = np.random.default_rng(seed)
    return {x.name: random.standard_normal(shape(x), np.float32) for x in model.graph.inputs}


def op_counts(model):
    return Counter(node.op_type for node in model.graph)


def assert_calibration_agrees(model):
    inputs = random_inputs(model)
    outputs = execute(model.graph, {name: torch.tensor(x) for name, x in inputs.items()})
    for name, expected in run(model, inputs).items():
        np.testing.assert_allclose(outputs[name], expected, atol=2e-5)


def assert_exact(rewrite, model, tolerance=2e-5):
    """Apply `rewrite`, require the same outputs under the same names, and count the ops."""
    inputs = random_inputs(model)
    before = run(model, inputs)
    rewrite(model)
    after = run(model, inputs)
    assert list(after) == list(before)
    for name, expected in before.items():
        limit = tolerance * max(1, np.abs(expected).max())
        np.testing.assert_allclose(after[name], expected, rtol=0, atol=limit, equal_nan=False)
    return op_counts(model)
