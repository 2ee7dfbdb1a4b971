"""Writing planned layers into a graph as QuantizeLinear and DequantizeLinear nodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from metafit.calibration.dialects import Dialect, Grid
from metafit.calibration.plan import Plan, Weights
from metafit.graphs.nodes import TO_FIRST, TO_LAST, Editor, operands, replace, shape, tidy

QDQ_OPSET = 19  # the first with FP8 and FP16 scales, and the last that TensorRT samples right
_QDQ_IR_VERSION = 9


def quantised(model: ir.Model, plans: Sequence[Plan], dialect: Dialect) -> ir.Model:
    """A copy of `model` with these layers quantised."""
    copy = model.clone()
    twin = dict(zip(model.graph, copy.graph, strict=True))
    writer = _Writer(copy.graph, dialect)
    for plan in plans:
        writer.layer(plan, twin)
    if dialect.half:
        copy.opset_imports[""] = QDQ_OPSET
        copy.ir_version = max(copy.ir_version, _QDQ_IR_VERSION)
    tidy(copy)
    return copy


class _Writer:
    def __init__(self, graph: ir.Graph, dialect: Dialect) -> None:
        self._editor = Editor(graph)
        self._dialect = dialect
        self._rounded: dict[ir.Value, ir.Value] = {}

    def layer(self, plan: Plan, twin: dict[ir.Node, ir.Node]) -> None:
        layer, node = plan.layer, twin[plan.layer.node]
        if plan.residual and layer.residual:
            add, index = twin[layer.residual[0]], layer.residual[1]
            add.replace_input_with(index, self._round(operands(add)[index], plan.residual))
        source = self._round(operands(node)[0], plan.source)

        if layer.transposed:
            phases = self._editor.add(
                "Conv",
                source,
                *self._parameters(phase_weights(plan.weights), plan.source),
                kernel_shape=[2, 2],
                pads=[1, 1, 1, 1],
            )
            phases = self._round(phases, plan.result) if plan.result else phases
            replace(node.outputs[0], interleave(self._editor, phases))
            return

        parameters = self._parameters(plan.weights, plan.source)
        node.resize_inputs(3)
        for index, value in enumerate([source, *parameters]):
            node.replace_input_with(index, value)
        if plan.result:
            result = node.outputs[0]
            if layer.result is not layer.node.outputs[0]:
                result = result.consumers()[0].outputs[0]
            self._round_in_place(result, plan.result)

    def _round(self, value: ir.Value, grid: Grid) -> ir.Value:
        """Add a Q/DQ pair after `value`, once however many layers read it."""
        if value not in self._rounded:
            scale, zero = np.array(grid.scale, np.float32), np.array(grid.zero, grid.dtype.numpy())
            levels = self._editor.add_like(value, "QuantizeLinear", value, scale, zero)
            levels.type = ir.TensorType(grid.dtype)
            rounded = self._editor.add_like(value, "DequantizeLinear", levels, scale, zero)
            self._rounded[value] = self._rounded[rounded] = rounded
        return self._rounded[value]

    def _round_in_place(self, value: ir.Value, grid: Grid) -> None:
        rounded = self._round(value, grid)
        [quantise] = rounded.producer().predecessors()  # type: ignore[union-attr]
        replace(value, rounded)
        quantise.replace_input_with(0, value)

    def _parameters(self, weights: Weights, source: Grid) -> list[ir.Value]:
        weight = self._dequantised(weights.levels, weights.scales)
        if not self._dialect.results:
            return [weight, self._editor.initializer(weights.bias)]
        scales = weights.scales * np.float32(source.scale)
        return [weight, self._dequantised(np.rint(weights.bias / scales).astype(np.int32), scales)]

    def _dequantised(self, levels: NDArray[Any], scales: NDArray[Any]) -> ir.Value:
        stored, zeros = self._editor.initializer(levels), np.zeros(len(scales), levels.dtype)
        value = self._editor.add_like(stored, "DequantizeLinear", stored, scales, zeros, axis=0)
        value.type = ir.TensorType(ir.DataType.FLOAT)
        return value


_TAPS = ([3, 1], [2, 0])  # of an even and of an odd row or column


def phase_weights(weights: Weights) -> Weights:
    """A 4×4 transposed convolution of stride 2 as a 2×2 one with four times the channels.

    In 8 bits, ONNX Runtime and TensorRT-RTX have no transposed convolution, and OpenVINO none with
    a zero point. Each output pixel meets four taps, chosen by whether its row and column are even.
    """
    phases = [weights.levels[:, :, rows][..., columns] for rows in _TAPS for columns in _TAPS]
    return Weights(np.concatenate(phases), np.tile(weights.scales, 4), np.tile(weights.bias, 4))


def interleave(editor: Editor, phases: ir.Value) -> ir.Value:
    """N × 4C × (H + 1) × (W + 1) → N × C × 2H × 2W, as one gather of whole pixels."""
    _, channels, height, width = shape(phases)
    y, x = np.indices((2 * height - 2, 2 * width - 2), np.int32)
    places = ((y + 1) // 2 * width + (x + 1) // 2) * 4 + y % 2 * 2 + x % 2
    pixels = editor.add(
        "Reshape",
        editor.add("Transpose", phases, perm=TO_LAST),
        np.array([-1, height * width * 4, channels // 4], np.int64),
    )
    return editor.add("Transpose", editor.add("Gather", pixels, places, axis=1), perm=TO_FIRST)
