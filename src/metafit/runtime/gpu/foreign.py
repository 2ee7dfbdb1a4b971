"""Device arrays of PyTorch, CuPy, PyCUDA and others, through `__cuda_array_interface__`."""

import dataclasses
import math
import sys
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from cuda.bindings import driver as cuda
from numpy.typing import NDArray

from metafit.errors import InputError
from metafit.plugins.driver import Device, call
from metafit.runtime.gpu.streams import DEFAULT_STREAM, Stream

_ATTRIBUTES = [
    cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT,
]


@dataclass(frozen=True)
class ForeignArray:
    pointer: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]

    @classmethod
    def ready_for(cls, stream: Stream, array: Any, device: Device) -> Self:
        """Check where `array` lies, and order `stream` after whatever is still writing it."""
        interface = _interface(array)
        shape, dtype = tuple(map(int, interface["shape"])), np.dtype(interface["typestr"])
        if 0 in shape or dtype.kind not in "biuf" or interface.get("mask") is not None:
            raise InputError(f"a device array ({shape}, {dtype}) is empty, masked or not numbers")
        strides = tuple(map(int, interface.get("strides") or _dense_strides(shape, dtype)))
        pointer = int(interface["data"][0])

        kind, index, context = call(cuda.cuPointerGetAttributes, 3, _ATTRIBUTES, pointer)
        if kind != int(cuda.CUmemorytype.CU_MEMORYTYPE_DEVICE):
            raise InputError("a device array points to host memory; pass it as a NumPy array")
        if index != device.index:
            raise InputError(f"an array is on GPU {index}, and the model on GPU {device.index}")
        if int(context) not in (0, int(device.context)):
            # As with pycuda.autoinit. Our events cannot be recorded in a private context.
            with dataclasses.replace(device, context=context).current():
                call(cuda.cuCtxSynchronize)
        else:
            for producer in _producers(array, interface):
                stream.wait_for(producer)
        return cls(pointer, shape, dtype, strides)

    @property
    def is_dense(self) -> bool:
        axes = zip(self.shape, self.strides, _dense_strides(self.shape, self.dtype), strict=True)
        return all(extent == 1 or stride == dense for extent, stride, dense in axes)

    def to_host(self, stream: Stream) -> NDArray[Any]:
        """Copy the array's whole address range to the host, and apply its strides there."""
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        span = np.empty(sum(map(abs, reaches)) + self.dtype.itemsize, np.uint8)
        source = self.pointer - before
        call(cuda.cuMemcpyDtoHAsync, span.ctypes.data, source, span.size, stream.handle)
        stream.synchronize()
        return np.ndarray(self.shape, self.dtype, span, before, self.strides).copy()


def _interface(array: Any) -> dict[str, Any]:
    try:
        return dict(array.__cuda_array_interface__)
    except (AttributeError, RuntimeError) as error:  # PyTorch's, for a tensor that needs a gradient
        raise InputError(f"cannot read a {type(array).__name__} on the GPU: {error}") from error


def _producers(array: Any, interface: dict[str, Any]) -> set[int]:
    """Return the streams that may still be writing `array`. PyTorch and PyCUDA name none."""
    if interface.get("stream"):
        return {int(interface["stream"])}
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        current = torch.cuda.current_stream(array.device).cuda_stream
        return {DEFAULT_STREAM, current or DEFAULT_STREAM}
    return {DEFAULT_STREAM}


def _dense_strides(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
