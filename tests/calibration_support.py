"""Drawn photos, and narrow networks taken as far as their ranges."""

import functools
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
from drawn_photos import scene, shirt_mask
from networks import SIZE, narrow_network, sign, traced
from PIL import Image

from metafit.calibration.layers import Layer, find_layers, tensors_around
from metafit.calibration.ranges import collect_ranges
from metafit.export.pipeline import optimised
from metafit.graphs.nodes import Editor, tidy
from metafit.models.warping import WarpingNetwork


def pixels(seed):
    size = SIZE[::-1]
    return {
        "person_pixels": np.array(scene(2 * seed, size)),
        "garment_pixels": np.array(scene(2 * seed + 1, size)),
        "mask_pixels": np.array(shirt_mask().resize(size, Image.Resampling.NEAREST))[..., None],
    }


def inputs(seed):
    return WarpingNetwork.inputs(pixels(seed))


def write_dataroot(folder, seeds):
    """The options that name these pairs."""
    for seed in seeds:
        for kind, array in zip(("img", "clothes", "edge"), pixels(seed).values(), strict=True):
            (folder / f"test_{kind}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(array.squeeze()).save(folder / f"test_{kind}" / f"{seed}.png")
    (folder / "pairs.txt").write_text("".join(f"{seed}.png {seed}.png\n" for seed in seeds))
    return {"dataroot": folder, "pairs": folder / "pairs.txt"}


@functools.cache
def calibrated(architecture):
    network = narrow_network(architecture)
    original = traced(network)
    model = optimised(original)
    layers = find_layers(model, original)
    tensors = tensors_around(layers)
    named = collect_ranges(model.graph, tensors, map(inputs, range(4)))
    ranges = {tensors[name]: found for name, found in named.items()}
    return SimpleNamespace(network=network, model=model, layers=layers, ranges=ranges)


def one_layer(weight, size=(12, 10), transposed=False):
    """A model of one convolution from `x` to `tryon`; `weight` is outputs × inputs × k × k."""
    x = ir.val("x", ir.DataType.FLOAT, [1, weight.shape[1], *size])
    graph = ir.Graph([x], [], nodes=[], opset_imports={"": 18}, name="layer")
    editor, bias = Editor(graph), np.linspace(-1, 1, len(weight), dtype=np.float32)
    if transposed:
        y = editor.add(
            "ConvTranspose", x, weight.swapaxes(0, 1), bias, strides=[2, 2], pads=[1] * 4
        )
    else:
        y = editor.add("Conv", x, weight, bias, pads=[weight.shape[2] // 2] * 4)
    y.name = "tryon"
    graph.outputs.append(y)
    model = ir.Model(graph, ir_version=10)
    tidy(model)
    sign(graph)
    return model, Layer("layer", y.producer())
