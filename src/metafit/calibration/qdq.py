"""Writing planned layers into a graph as QuantizeLinear and DequantizeLinear nodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from metafit.calibration.dialects import Dialect, Grid
from metafit.calibration.phases import interleave, phase_weights
from metafit.calibration.plan import Plan
from metafit.calibration.weights import Weights
from metafit.export.graph import Editor, operands, replace, tidy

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
        """A tensor is quantised once, whatever number of layers read it."""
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
