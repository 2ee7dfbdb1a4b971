"""Items into a lane's buffers, and results out of them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from metafit.errors import InputError
from metafit.manifest import TensorSpec
from metafit.plugins.driver import Device
from metafit.runtime.backend import Tensors
from metafit.runtime.gpu.foreign import ForeignArray
from metafit.runtime.gpu.lane import Lane
from metafit.runtime.gpu.pool import ArrayPool, DeviceArray


def upload(lane: Lane, items: Sequence[Tensors], names: Iterable[str], device: Device) -> None:
    for name in names:
        buffer = lane.buffers[name]
        for index, item in enumerate(items):
            array = item[name]
            if isinstance(array, np.ndarray):
                _check(array, buffer.spec)
                buffer.pinned[index] = array
                source = buffer.pinned[index].ctypes.data
            else:
                if not isinstance(array, DeviceArray) or array.device != device:
                    array = ForeignArray.ready_for(lane.stream, array, device)
                    if not array.is_dense:
                        raise InputError(f"the device array for {name} must be contiguous")
                _check(array, buffer.spec)
                source = array.pointer
            lane.stream.copy(buffer.item(index), source, buffer.item_bytes)


def download(lane: Lane, count: int, names: Sequence[str]) -> list[Tensors]:
    buffers = {name: lane.buffers[name] for name in names}
    for buffer in buffers.values():
        lane.stream.copy(buffer.pinned.ctypes.data, buffer.pointer, count * buffer.item_bytes)
    lane.stream.synchronize()
    return [
        {name: buffer.pinned[index].copy() for name, buffer in buffers.items()}
        for index in range(count)
    ]


def keep_on_device(lane: Lane, count: int, names: Sequence[str], pool: ArrayPool) -> list[Tensors]:
    buffers = {name: lane.buffers[name] for name in names}
    results: list[Tensors] = [
        {name: pool.take(b.spec, b.item_bytes, lane.stream) for name, b in buffers.items()}
        for _ in range(count)
    ]
    for index, result in enumerate(results):
        for name, buffer in buffers.items():
            lane.stream.copy(result[name].pointer, buffer.item(index), buffer.item_bytes)
    lane.stream.synchronize()
    return results


def _check(array: Any, spec: TensorSpec) -> None:
    if tuple(array.shape) != spec.shape or array.dtype != spec.dtype:
        raise InputError(
            f"{spec.name} must be {spec.dtype} of shape {spec.shape}, "
            f"not {array.dtype} of shape {tuple(array.shape)}"
        )
