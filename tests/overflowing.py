"""Bundles that pass their probe, and in which one pair of photos makes a NaN or an infinity."""

import shutil

import numpy as np
import onnx_ir as ir
from PIL import Image
from support import edit_manifest

from metafit.bundle import Bundle

FLAT = Image.new("RGB", (64, 96), (90, 90, 90))
WHOLE = Image.new("L", FLAT.size, 255)
"""The pair is `FLAT` as the person and as the garment, with this mask and `fit="stretch"`."""


def overflowing(bundle, folder, stage, convolution, value=np.nan):
    """A copy in which that convolution of that stage gives `value`, if its photo is one colour."""
    file = shutil.copytree(bundle, folder) / f"{stage}.onnx"
    model = ir.load(file)
    graph = model.graph
    size = Bundle.open(folder).network.signature.size
    shapes = [(3, *size), (*size, 3)]
    photo = next(x for x in graph.inputs if x.shape[1:] in shapes)

    def add(op, *inputs, **attributes):
        graph.append(node := ir.node(op, inputs, attributes))
        return node.outputs[0]

    def constant(array):
        return add("Constant", value=ir.tensor(array))

    layer = [node for node in graph if node.op_type.startswith("Conv")][convolution]
    [result] = layer.outputs
    levels, axes = add("Cast", photo, to=ir.DataType.FLOAT), constant(np.array([1, 2, 3]))
    spread = add("Sub", add("ReduceMax", levels, axes), add("ReduceMin", levels, axes))
    flat = add("Less", spread, constant(np.array(1e-4, np.float32)))
    spoiled = add("Where", flat, constant(np.array(value, np.float32)), result)
    result.replace_all_uses_with(spoiled, replace_graph_outputs=True)
    spoiled.producer().replace_input_with(2, result)
    spoiled.name, spoiled.type, spoiled.shape = result.name, result.type, result.shape
    result.name = "unspoiled"
    graph.sort()
    ir.save(model, file)
    edit_manifest(folder)
    return folder
