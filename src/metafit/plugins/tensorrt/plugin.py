"""One `IPluginV3` class for every op. Import it after `library.load`."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from metafit.plugins.driver import current_device
from metafit.plugins.launch import Launcher, launcher
from metafit.plugins.tensorrt import library
from metafit.plugins.tensorrt.formats import MemoryFormat, accepted_formats, pitch
from metafit.plugins.tensorrt.ops import DOUBLES, LAYOUT, NAMESPACE, VERSION, Op
from metafit.plugins.tensorrt.reports import reported
from metafit.plugins.tensors import (
    DISPLACEMENTS,
    DeviceTensor,
    Operation,
    Step,
    result_shape,
    supported_types,
)

trt = library.loaded()

_DTYPES = {trt.float16: "float16", trt.float32: "float32"}


def fields(op: Op, values: Mapping[str, float]) -> list[Any]:
    """Make the op's plugin fields. Keep them alive, since TensorRT holds only pointers."""
    return [
        trt.PluginField(
            attribute.name,
            np.array([values[attribute.name]], attribute.dtype),
            getattr(trt.PluginFieldType, attribute.dtype.upper()),
        )
        for attribute in op.attributes
    ]


class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):  # type: ignore[misc, name-defined]
    _kernels: Launcher

    def __init__(self, op: Op, values: Mapping[str, float]) -> None:
        for interface in Plugin.__bases__:
            interface.__init__(self)
        # Python must never free a plugin. The bindings keep those that TensorRT has deleted on
        # record by address, mistake a later one at that address for them, and delete twice.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self.plugin_name = op.name
        self.plugin_version = VERSION
        self.plugin_namespace = NAMESPACE
        self.num_outputs = op.outputs
        self._op = op
        self._values = values
        self._option = float(op.option(values))
        self._layout = MemoryFormat(int(values[LAYOUT.name]))
        self._fields = fields(op, values)
        self._collection = trt.PluginFieldCollection(self._fields)
        self.timing_cache_id = f"{op.name} {self._layout:d}"  # Options do not affect speed.

    def get_capability_interface(self, _kind: Any) -> Self:
        return self

    def clone(self) -> "Plugin":
        return Plugin(self._op, self._values)

    def get_fields_to_serialize(self) -> Any:
        return self._collection

    @reported
    def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
        names = tuple(_DTYPES.get(dtype, dtype.name) for dtype in input_types)
        allowed = [types[: self._op.inputs] for types in supported_types(self._op.operation)]
        if names not in allowed:
            raise TypeError(f"{self._op.name} takes types {allowed}, but got {names}")
        return list(input_types[: self._op.outputs])

    @reported
    def get_output_shapes(self, inputs: Sequence[Any], _shapes: Any, expressions: Any) -> list[Any]:
        if any(len(shape) != 4 for shape in inputs):
            raise ValueError(f"{self._op.name} takes tensors of shape N × C × H × W")
        first, second, *_ = inputs
        correlation = self._op.operation is Operation.CORRELATION
        channels = expressions.constant(self._layout.cost_channels) if correlation else first[1]
        size = [second[2], second[3]]
        if self._values.get(DOUBLES.name):
            size = [expressions.operation(trt.DimensionOperation.SUM, n, n) for n in size]
        shapes = [first[0], channels, *size], [first[0], second[1], *size]
        return [trt.DimsExprs(shape) for shape in shapes[: self._op.outputs]]

    @reported
    def supports_format_combination(self, at: int, tensors: Sequence[Any], _inputs: int) -> bool:
        types = tuple(_DTYPES.get(tensor.desc.type) for tensor in tensors[: at + 1])
        if all(types != allowed[: at + 1] for allowed in supported_types(self._op.operation)):
            return False
        offer = tensors[at].desc
        formats = accepted_formats(_DTYPES[offer.type], offer.dims[1], self._layout, at)
        return offer.format.name in formats

    @reported
    def configure_plugin(self, inputs: Sequence[Any], _outputs: Sequence[Any]) -> None:
        first, second, *offset = (tuple(tensor.max) for tensor in inputs)
        result_shape(self._op.operation, first, second)
        if offset:
            result_shape(Operation.COMPOSE_FLOW, second, *offset)

    def set_tactic(self, _tactic: int) -> None:
        """Ignore the tactic: the launcher picks the kernel by the shapes."""

    @reported
    def attach_to_context(self, _context: Any) -> "Plugin":
        attached = self.clone()
        attached._load_kernels()
        return attached

    @reported
    def on_shape_change(self, _inputs: Sequence[Any], _outputs: Sequence[Any]) -> None:
        self._load_kernels()  # The builder times plugins that it has attached to no context.

    @reported
    def enqueue(
        self,
        input_descriptions: Sequence[Any],
        output_descriptions: Sequence[Any],
        inputs: Sequence[int],
        outputs: Sequence[int],
        _workspace: int,
        stream: int,
    ) -> None:
        descriptions, pointers = (*input_descriptions, *output_descriptions), (*inputs, *outputs)
        tensors = list(map(self._tensor, range(len(pointers)), descriptions, pointers))
        first, second, *offset = tensors[: self._op.inputs]
        result, *flow = tensors[self._op.inputs :]
        step = Step(*offset, *flow) if offset else None
        self._kernels.launch(self._op.operation, first, second, result, stream, self._option, step)

    def _load_kernels(self) -> None:
        self._kernels = launcher(current_device())
        self._kernels.load(self._op.operation)

    def _tensor(self, at: int, description: Any, pointer: int) -> DeviceTensor:
        batch, channels, height, width = description.dims
        private = MemoryFormat.private(at) in self._layout
        step = pitch("HWC" if private else description.format.name, channels)
        if at == 2 and MemoryFormat.PADDED_COSTS in self._layout:
            channels = DISPLACEMENTS  # To a kernel the rest is padding, which it zeroes.
        shape = (batch, channels, height, width)
        return DeviceTensor(pointer, shape, _DTYPES[description.type], step)


class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc, name-defined]
    def __init__(self, op: Op) -> None:
        super().__init__()
        self.name = op.name
        self.plugin_version = VERSION
        self.plugin_namespace = NAMESPACE
        self._op = op
        self._defaults = op.defaults
        self._fields = fields(op, self._defaults)
        self.field_names = self._collection = trt.PluginFieldCollection(self._fields)

    @reported
    def create_plugin(self, _name: str, given: Any, _phase: Any) -> Plugin:
        values = {field.name: field.data.item() for field in given if field.name in self._defaults}
        return Plugin(self._op, self._defaults | values)
