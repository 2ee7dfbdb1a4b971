"""Small ONNX graphs around the custom nodes."""

import logging
import re
from contextlib import contextmanager

import numpy as np
import onnx
import onnx.parser

PLUGIN = 'plugin_namespace="metafit", plugin_version="1"'


def save(folder, text, dtype="float16", **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18, "metafit": 1]>{text}')
    rng = np.random.default_rng(0)
    for name, shape in weights.items():
        values = rng.normal(size=shape).astype({"float": "float32"}.get(dtype, dtype))
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, folder / "graph.onnx")
    return folder / "graph.onnx"


def one_layer(folder, op, dtype="float16", batch=1):
    signature, attributes = {
        "Correlation": (
            "({t}[{n},16,9,7] a, {t}[{n},16,9,7] b) => ({t}[{n},49,9,7] c)",
            "negative_slope=0.25",
        ),
        "Warp": (
            "({t}[{n},16,9,7] a, float[{n},2,5,6] b) => ({t}[{n},16,5,6] c)",
            "zero_padding=1, align_corners=0",
        ),
        "ComposeFlow": (
            "(float[{n},2,9,7] a, {t}[{n},2,9,7] b) => (float[{n},2,9,7] c)",
            "align_corners=0",
        ),
        "ComposeFlowWarp": (
            "({t}[{n},16,9,7] a, float[{n},2,5,6] b, {t}[{n},2,5,6] offset) "
            "=> ({t}[{n},16,10,12] c, float[{n},2,10,12] flow)",
            "doubles=1",
        ),
    }[op]
    inputs, outputs = (", ".join(re.findall(r"\] (\w+)", side)) for side in signature.split("=>"))
    node = f"[only] {outputs} = metafit.{op}<{PLUGIN}, {attributes}>({inputs})"
    return save(folder, f"g {signature.format(t=dtype, n=batch)} {{ {node} }}")


def between_convolutions(folder):
    """A flow level in small, channels-last at both ends, with convolutions beside the plugin."""
    text = f"""g (float16[1,32,24,16] x) => (float16[1,32,24,16] y) {{
        planar = Transpose<perm=[0,3,1,2]>(x)
        a = Conv<pads=[1,1,1,1]>(planar, w1)
        [match] costs = metafit.Correlation<{PLUGIN}, negative_slope=0.1>(a, planar)
        head = Conv<pads=[1,1,1,1]>(costs, w2)
        y = Transpose<perm=[0,2,3,1]>(head)
    }}"""
    return save(folder, text, w1=(16, 16, 3, 3), w2=(16, 49, 3, 3))


def flow_level(folder, reader="", dtype="float16", batch=1):
    """Warp into Correlation into a convolution. `reader` makes the second output of them."""
    shape = f"[{batch},16,8,6]"
    results = f"{dtype}{shape} y, {dtype}[?,?,?,?] z"
    text = f"""g ({dtype}{shape} x, float[{batch},2,8,6] flow) => ({results}) {{
        a = Conv<pads=[1,1,1,1]>(x, w1)
        [warp] warped = metafit.Warp<{PLUGIN}>(a, flow)
        [match] costs = metafit.Correlation<{PLUGIN}, negative_slope=0.1>(warped, a)
        y = Conv<pads=[1,1,1,1]>(costs, w2)
        z = {reader or "Neg(y)"}
    }}"""
    return save(folder, text, dtype, w1=(16, 16, 3, 3), w2=(16, 49, 3, 3))


def into_a_concatenation(folder):
    """As in pfafn-lite. TensorRT-RTX would have the plugin write straight into the joined map."""
    text = f"""g (float16[1,16,8,6] x) => (float16[1,16,8,6] y) {{
        a = Conv<pads=[1,1,1,1]>(x, w1)
        extra = Conv<pads=[1,1,1,1]>(a, w3)
        [match] costs = metafit.Correlation<{PLUGIN}, negative_slope=0.1>(a, x)
        joined = Concat<axis=1>(costs, extra)
        y = Conv<pads=[1,1,1,1]>(joined, w2)
    }}"""
    return save(folder, text, w1=(16, 16, 3, 3), w2=(16, 51, 3, 3), w3=(2, 16, 3, 3))


@contextmanager
def built_layers(caplog):
    """Afterwards, the (type, description) of each layer in TensorRT-RTX's last engine."""
    layers = []
    caplog.clear()
    with caplog.at_level(logging.DEBUG, "metafit.plugins.tensorrt"):
        yield layers
    listing = caplog.text.rpartition("Layers:")[2]
    layers += re.findall(r"^Name: .*?, LayerType: (\w+), (.*)", listing, re.MULTILINE)
