"""Gathering standard nodes into those that our kernels compute in one launch."""

import numpy as np
import onnx_ir as ir

from metafit.export.graph import (
    DOMAIN,
    Editor,
    attribute,
    constant,
    made_by,
    nodes_of,
    only_feeds,
    operands,
    replace,
    shape,
    tidy,
)


def fuse_leaky_relu(model: ir.Model) -> None:
    """LeakyRelu(Correlation(a, b)) → Correlation(a, b) with that `negative_slope`."""
    editor = Editor(model.graph)
    for node in nodes_of(model.graph, "LeakyRelu"):
        [cost], [result] = operands(node), node.outputs
        plain = made_by(cost, "Correlation")
        if plain and only_feeds(cost, node) and attribute(plain, "negative_slope", 1) == 1:
            slope = attribute(node, "alpha", 0.01)
            fused = editor.add_like(
                result, "Correlation", *operands(plain), domain=DOMAIN, negative_slope=slope
            )
            replace(result, fused)
    tidy(model)


def fuse_warps(model: ir.Model) -> None:
    """GridSample(x, Transpose(flow)) → Warp(x, flow), whose operands may differ in type."""
    editor = Editor(model.graph)
    for node in nodes_of(model.graph, "GridSample"):
        (source, grid), [result] = operands(node), node.outputs
        transpose, padding = made_by(grid, "Transpose"), attribute(node, "padding_mode", "zeros")
        if (
            transpose is not None
            and attribute(transpose, "perm", None) == [0, 2, 3, 1]
            and attribute(node, "mode", "bilinear") == "bilinear"
            and padding in ("zeros", "border")
        ):
            warp = editor.add_like(
                result,
                "Warp",
                source,
                operands(transpose)[0],
                domain=DOMAIN,
                zero_padding=int(padding == "zeros"),
                align_corners=attribute(node, "align_corners", 0),
            )
            replace(result, warp)
    tidy(model)


def fuse_flow_composition(model: ir.Model) -> None:
    """Warp(flow, offset · pixel + identity) → ComposeFlow(flow, offset); after `fuse_warps`."""
    editor = Editor(model.graph)
    for node in nodes_of(model.graph, "Warp"):
        (flow, step), [result] = operands(node), node.outputs
        offset = _offset_behind(step)
        if offset and shape(flow) == shape(offset) and not attribute(node, "zero_padding", 0):
            aligned = attribute(node, "align_corners", 1)
            composed = editor.add_like(
                result, "ComposeFlow", flow, offset, domain=DOMAIN, align_corners=aligned
            )
            replace(result, composed)
    tidy(model)


def _offset_behind(step: ir.Value) -> ir.Value | None:
    """The offset in pixels of which `step` is the sampling grid, if it is one."""
    add = made_by(step, "Add")
    mul = made_by(operands(add)[0], "Mul") if add else None
    if add is None or mul is None:
        return None
    height, width = shape(step)[2:]
    identity = np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height))
    pixel = np.reshape([2 / (width - 1), 2 / (height - 1)], (2, 1, 1))
    for node, expected in ((add, identity), (mul, pixel)):
        found = constant(operands(node)[1])
        if found is None or not np.allclose(found, expected, rtol=0, atol=1e-6):
            return None
    return operands(mul)[0]
