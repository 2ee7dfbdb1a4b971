"""A TensorFlow Lite file of plain convolutional ops, as a PyTorch module."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tflite
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from metafit.errors import CheckpointError

_TYPES = {
    tflite.TensorType.FLOAT32: "<f4",
    tflite.TensorType.FLOAT16: "<f2",
    tflite.TensorType.INT32: "<i4",
}
_INDEX_VECTORS = {1: tflite.Int32Vector, 2: tflite.Uint16Vector, 3: tflite.Uint8Vector}
_ACTIVATIONS: dict[int, Callable[[], nn.Module]] = {
    tflite.ActivationFunctionType.NONE: nn.Identity,
    tflite.ActivationFunctionType.RELU: nn.ReLU,
    tflite.ActivationFunctionType.RELU6: nn.ReLU6,
}


class TfliteGraph(nn.Module):
    """Runs the file's graph on N × C × H × W maps; the file's own are N × H × W × C."""

    def __init__(self, content: bytes) -> None:
        super().__init__()
        model = tflite.Model.GetRootAs(content)
        graph = model.Subgraphs(0)
        tensors = [graph.Tensors(index) for index in range(graph.TensorsLength())]
        constants = {at: x for at, t in enumerate(tensors) if (x := _stored(model, t)) is not None}
        self.layers = nn.ModuleList()
        self._wiring: list[tuple[list[int], int]] = []
        for operator in map(graph.Operators, range(graph.OperatorsLength())):
            code = model.OperatorCodes(operator.OpcodeIndex())
            kind = (code.CustomCode() or b"").decode() or tflite.opcode2name(code.BuiltinCode())
            operands, result = operator.InputsAsNumpy().tolist(), operator.Outputs(0)
            if kind in ("DEQUANTIZE", "DENSIFY"):  # `_stored` has done that
                constants[result] = constants[operands[0]]
                continue
            shapes = [tensors[at].ShapeAsNumpy().tolist() for at in (operands[0], result)]
            given = [constants[at] for at in operands if at in constants]
            self.layers.append(_layer(kind, operator, given, *shapes))
            self._wiring.append(([at for at in operands if at not in constants], result))
        self._input, self._outputs = graph.Inputs(0), graph.OutputsAsNumpy().tolist()

    def forward(self, x: Tensor) -> list[Tensor]:
        values = {self._input: x}
        for layer, (operands, result) in zip(self.layers, self._wiring, strict=True):
            values[result] = layer(*(values[at] for at in operands))
        return [values[at] for at in self._outputs]


class _Step(nn.Module):
    def __init__(self, compute: Callable[..., Tensor], then: nn.Module | None = None) -> None:
        super().__init__()
        self.compute, self.then = compute, then or nn.Identity()

    def forward(self, *operands: Tensor) -> Tensor:
        result: Tensor = self.then(self.compute(*operands))
        return result


def _layer(
    kind: str, operator: Any, given: Sequence[NDArray[Any]], source: list[int], result: list[int]
) -> nn.Module:
    options = partial(_table, operator.BuiltinOptions())
    match kind:
        case "CONV_2D":
            return _convolution(options(tflite.Conv2DOptions), given[0], given[1], source, result)
        case "DEPTHWISE_CONV_2D":
            weight, bias = given[0].swapaxes(0, 3), given[1]
            return _convolution(
                options(tflite.DepthwiseConv2DOptions), weight, bias, source, result
            )
        case "ADD":
            return _Step(torch.add, _activation(options(tflite.AddOptions)))
        case "MUL":
            return _Step(torch.mul, _activation(options(tflite.MulOptions)))
        case "PAD":
            _, rows, columns, channels = given[0].tolist()
            return _Step(partial(functional.pad, pad=(*columns, *rows, *channels)))
        case "MAX_POOL_2D":
            pool = options(tflite.Pool2DOptions)
            return nn.MaxPool2d(
                (pool.FilterHeight(), pool.FilterWidth()), (pool.StrideH(), pool.StrideW())
            )
        case "AVERAGE_POOL_2D" if result[1:3] == [1, 1]:
            return nn.AdaptiveAvgPool2d(1)
        case "RESIZE_BILINEAR" if options(tflite.ResizeBilinearOptions).HalfPixelCenters():
            return nn.Upsample(scale_factor=result[1] / source[1], mode="bilinear")
        case "DEPTH_TO_SPACE":
            # PyTorch's order of channels is by result first, and the file's by place first.
            order = np.arange(source[3]).reshape(-1, result[3]).T.ravel().tolist()
            return _Step(lambda x: x[:, order], nn.PixelShuffle(result[1] // source[1]))
        case "RESHAPE":
            return _Step(lambda x: x.permute(0, 2, 3, 1).reshape(-1, *result[1:]))
        case "CONCATENATION" if len(result) != 4:
            axis = options(tflite.ConcatenationOptions).Axis()
            return _Step(lambda *parts: torch.cat(parts, axis))
        case "LOGISTIC":
            return nn.Sigmoid()
        case "RELU" | "HARD_SWISH":
            return nn.ReLU() if kind == "RELU" else nn.Hardswish()
        case "Convolution2DTransposeBias" if result[1] == source[1] * given[0].shape[1]:
            weight, bias = given[0].transpose(3, 0, 1, 2), given[1]
            transposed = nn.ConvTranspose2d(source[3], result[3], weight.shape[2], weight.shape[2])
            transposed.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
            return transposed
    raise CheckpointError(f"metafit cannot convert this TensorFlow Lite op: {kind}")


def _convolution(
    options: Any, weight: NDArray[Any], bias: NDArray[Any], source: list[int], result: list[int]
) -> nn.Module:
    """`weight` is outputs × height × width × one group's inputs."""
    outputs, height, width, inputs = weight.shape
    strides = options.StrideH(), options.StrideW()
    # The padding is what gives the result's size, with any odd pixel after the map.
    rows, columns = (
        max(0, (result[axis] - 1) * strides[axis - 1] + weight.shape[axis] - source[axis])
        for axis in (1, 2)
    )
    conv = nn.Conv2d(
        source[3],
        outputs,
        (height, width),
        strides,
        (rows // 2, columns // 2),
        groups=source[3] // inputs,
    )
    conv.load_state_dict(
        {"weight": torch.tensor(weight.transpose(0, 3, 1, 2)), "bias": torch.tensor(bias)}
    )
    odd = [nn.ZeroPad2d((0, columns % 2, 0, rows % 2))] if rows % 2 or columns % 2 else []
    return nn.Sequential(*odd, conv, _activation(options))


def _activation(options: Any) -> nn.Module:
    return _ACTIVATIONS[options.FusedActivationFunction()]()


def _stored(model: Any, tensor: Any) -> NDArray[Any] | None:
    """Read a constant tensor as a dense array; None if the tensor is computed."""
    buffer = model.Buffers(tensor.Buffer())
    if not buffer.DataLength():
        return None
    values, shape = buffer.DataAsNumpy().view(_TYPES[tensor.Type()]), tensor.ShapeAsNumpy()
    if sparsity := tensor.Sparsity():  # Compressed rows, of the last axis alone.
        axis = sparsity.DimMetadata(len(shape) - 1)
        starts = _table(axis.ArraySegments(), _INDEX_VECTORS[axis.ArraySegmentsType()])
        columns = _table(axis.ArrayIndices(), _INDEX_VECTORS[axis.ArrayIndicesType()])
        dense = np.zeros((math.prod(shape[:-1]), shape[-1]), values.dtype)
        rows = np.repeat(np.arange(len(dense)), np.diff(starts.ValuesAsNumpy()))
        dense[rows, columns.ValuesAsNumpy()] = values
        values = dense
    return np.asarray(values.reshape(shape))


def _table(union: Any, kind: Callable[[], Any]) -> Any:
    table = kind()
    table.Init(union.Bytes, union.Pos)
    return table
