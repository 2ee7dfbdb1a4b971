"""Warp in standard ops for one size of map, a band of rows at a time.

Its function serves any size, and so makes each step's result for the whole map.
"""

from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from metafit.export.rewrites import bands
from metafit.graphs.nodes import TO_FIRST, TO_LAST, Editor, attribute, nodes_of, operands, shape

_NARROWEST_GATHER = 16  # for fewer channels, GridSample is faster


def band_warps(model: ir.Model, band_numbers: int = bands.BAND_NUMBERS) -> int:
    """Warp → four gathers of whole pixels for wide features, and GridSample for the rest."""
    editor = Editor(model.graph)
    for node in nodes_of(model.graph, "Warp"):
        features, flow = operands(node)
        _, channels, *size = shape(features)
        padding = "zeros" if attribute(node, "zero_padding", 0) else "border"
        aligned = attribute(node, "align_corners", 1)
        if channels < _NARROWEST_GATHER or padding == "zeros" or min(size) < 2:
            grid = editor.add("Transpose", flow, perm=TO_LAST)
            result = editor.add(
                "GridSample", features, grid, padding_mode=padding, align_corners=aligned
            )
        else:
            result = _gathered(editor, features, flow, aligned, band_numbers)
        editor.replace(node.outputs[0], result)
    return editor.finish(model)


def _gathered(
    editor: Editor, features: ir.Value, flow: ir.Value, aligned: int, band_numbers: int
) -> ir.Value:
    """Sample bilinearly with border padding, from a map of at least 2 × 2."""
    add = editor.add
    _, channels, height, width = shape(features)
    one, zero = np.array(1, np.float32), np.array(0, np.float32)

    def neighbour(axis: int, size: int) -> tuple[ir.Value, list[ir.Value]]:
        """Along one axis, the first of the two pixels that are read, and both their weights."""
        last = np.array(size - 1, np.float32)
        position = add("Add", add("Gather", flow, np.array(axis), axis=1), one)
        position = add("Mul", position, np.array((size - 1 if aligned else size) / 2, np.float32))
        if not aligned:
            position = add("Sub", position, np.array(0.5, np.float32))
        position = add("Clip", position, zero, last)
        first = add("Min", add("Floor", position), np.asarray(last - 1))
        fraction = add("Sub", position, first)
        return add("Cast", first, to=ir.DataType.INT32), [add("Sub", one, fraction), fraction]

    (left, across), (top, down) = neighbour(0, width), neighbour(1, height)
    rows = add("Reshape", add("Transpose", features, perm=TO_LAST), np.array([-1, channels]))
    first = add("Add", add("Mul", top, np.array(width, np.int32)), left)
    first = add("Add", first, _first_pixels(editor, first, height * width))
    corners = [
        (
            add("Add", first, np.array(dy * width + dx, np.int32)),
            add("Unsqueeze", add("Mul", down[dy], across[dx]), np.array([3])),
        )
        for dy, dx in np.ndindex(2, 2)
    ]

    *_, result_rows, result_columns = shape(flow)
    step, sampled = max(1, band_numbers // (4 * result_columns * channels)), []
    for start in range(0, result_rows, step):
        band = np.array([start]), np.array([start + step]), np.array([1])
        terms = [
            add("Mul", add("Gather", rows, add("Slice", index, *band)), add("Slice", weight, *band))
            for index, weight in corners
        ]
        sampled.append(reduce(partial(add, "Add"), terms))
    return add("Transpose", bands.joined(editor, sampled), perm=TO_FIRST)


def _first_pixels(editor: Editor, like: ir.Value, pixels: int) -> ir.Value:
    """N × 1 × 1: where each picture starts among the batch's pixels, whatever N turns out to be."""
    corner = editor.add("Slice", like, np.array([0, 0]), np.array([1, 1]), np.array([1, 2]))
    size = np.array(pixels, np.int32)
    sizes = editor.add("Clip", corner, size, size)  # `size`, once for each picture
    return editor.add("CumSum", sizes, np.array(0), exclusive=1)
