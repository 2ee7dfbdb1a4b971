"""Gathering standard nodes into those that our kernels compute in one launch."""

import numpy as np
import onnx_ir as ir

from metafit.graphs.nodes import (
    DOMAIN,
    TO_LAST,
    Editor,
    attribute,
    constant,
    made_by,
    nodes_of,
    only_feeds,
    operands,
    replace,
    shape,
    upstream,
)


def fuse_leaky_relu(model: ir.Model) -> int:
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
            editor.replace(result, fused)
    return editor.finish(model)


def fuse_warps(model: ir.Model) -> int:
    """GridSample(x, Transpose(flow)) → Warp(x, flow), whose operands may differ in type."""
    editor = Editor(model.graph)
    for node in nodes_of(model.graph, "GridSample"):
        (source, grid), [result] = operands(node), node.outputs
        transpose, padding = made_by(grid, "Transpose"), attribute(node, "padding_mode", "zeros")
        if (
            transpose is not None
            and attribute(transpose, "perm", None) == TO_LAST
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
            editor.replace(result, warp)
    return editor.finish(model)


def fuse_flow_composition(model: ir.Model) -> int:
    """Warp(flow, offset · pixel + identity) → ComposeFlow(flow, offset); after `fuse_warps`."""
    editor = Editor(model.graph)
    for node in nodes_of(model.graph, "Warp"):
        (flow, step), [result] = operands(node), node.outputs
        offset = _offset_behind(step)
        same_shapes = offset and shape(flow) == shape(offset) == shape(step)
        if same_shapes and not attribute(node, "zero_padding", 0):
            aligned = attribute(node, "align_corners", 1)
            composed = editor.add_like(
                result, "ComposeFlow", flow, offset, domain=DOMAIN, align_corners=aligned
            )
            editor.replace(result, composed)
    return editor.finish(model)


def fuse_composed_warps(model: ir.Model) -> int:
    """ComposeFlow, its doubling if it has one, and a Warp by the result → ComposeFlowWarp.

    The new flow is the node's second result, for its other readers.
    """
    editor = Editor(model.graph)
    for warp in nodes_of(model.graph, "Warp"):
        (features, flow), [warped] = operands(warp), warp.outputs
        coarse = _before_doubling(flow)
        compose = made_by(coarse or flow, "ComposeFlow")
        aligned = attribute(warp, "align_corners", 1)
        if (
            compose is None
            or attribute(compose, "align_corners", 1) != aligned
            or compose in upstream([features])  # one launch cannot wait for itself
        ):
            continue
        results = editor.add_like_each(
            [warped, flow],
            "ComposeFlowWarp",
            features,
            *operands(compose),
            domain=DOMAIN,
            zero_padding=attribute(warp, "zero_padding", 0),
            align_corners=aligned,
            doubles=int(coarse is not None),
        )
        editor.replace(warped, results[0])
        replace(flow, results[1])
    return editor.finish(model)


def _before_doubling(flow: ir.Value) -> ir.Value | None:
    """The map of which `flow` is the bilinear 2× upsampling, if nothing else reads that map."""
    resize = made_by(flow, "Resize")
    if resize is None:
        return None
    coarse, _, scales, *_ = (*resize.inputs, None)
    assert coarse is not None
    batch, channels, height, width = shape(coarse)
    # A scale such as 2.01 gives the same size and other positions.
    factors = constant(scales)
    doubles = (
        shape(flow) == (batch, channels, 2 * height, 2 * width)
        and (scales is None or (factors is not None and np.isin(factors, (1, 2)).all()))
        and attribute(resize, "keep_aspect_ratio_policy", "stretch") == "stretch"
        and attribute(resize, "mode", "nearest") == "linear"
        and attribute(resize, "coordinate_transformation_mode", "half_pixel") == "half_pixel"
    )
    return coarse if doubles and only_feeds(coarse, resize) else None


def _offset_behind(step: ir.Value) -> ir.Value | None:
    """The offset in pixels of which `step` is the sampling grid, if it is one."""
    add = made_by(step, "Add")
    mul = made_by(operands(add)[0], "Mul") if add else None
    height, width = shape(step)[2:]
    if add is None or mul is None or min(height, width) < 2:
        return None
    identity = np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height))
    pixel = np.reshape([2 / (width - 1), 2 / (height - 1)], (2, 1, 1))
    for node, expected in ((add, identity), (mul, pixel)):
        found = constant(operands(node)[1])
        if found is None or not np.allclose(found, expected, rtol=0, atol=1e-6):
            return None
    return operands(mul)[0]
