"""Copying items into a lane's buffers, and results out of them, in few transfers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from metafit.bundle.manifest import BundledNetwork, TensorSpec
from metafit.errors import InputError
from metafit.plugins.driver import Device
from metafit.runtime.backend import Tensors
from metafit.runtime.gpu.buffers import Buffer, packing_of
from metafit.runtime.gpu.foreign import ForeignArray
from metafit.runtime.gpu.lane import Lane
from metafit.runtime.gpu.pool import ArrayPool, DeviceArray, Lease


class Turn:
    """One caller's use of a lane. The host waits only to read results, and at the end."""

    def __init__(
        self, lane: Lane, network: BundledNetwork, pool: ArrayPool, device: Device
    ) -> None:
        self._lane, self._network, self._pool, self._device = lane, network, pool, device
        self._stream = lane.stream
        self._in_flight: list[object] = []
        """What queued work still reads or writes."""

    def run(
        self, items: Sequence[Tensors], wanted: Sequence[str], keep: Sequence[str]
    ) -> list[Tensors]:
        self.load(items, [*wanted, *keep])()
        results: list[dict[str, Any]] = [{} for _ in items]
        for buffer, names in self._by_buffer(keep):
            for result, lease in zip(results, self._keep(buffer, names, len(items)), strict=True):
                result |= {name: DeviceArray(lease, name) for name in names}
        for buffer, names in self._by_buffer(wanted):
            start, size = buffer.packing.span(names, len(items))
            self._stream.copy(buffer.pinned() + start, buffer.pointer + start, size)
        for name in wanted:
            self.wait()
            arrays = self._lane.buffers[name].on_host(name, len(items))
            for result, array in zip(results, arrays, strict=True):
                result[name] = array.copy()
        return list(results)

    def load(self, items: Sequence[Tensors], wanted: Sequence[str]) -> Callable[[], None]:
        """Queue the inputs' upload, and return a function that launches the stages."""
        if len(items) > self._network.max_batch:
            raise InputError(f"this bundle takes {self._network.max_batch} items at a time")
        plan = self._network.plan(items[0], wanted)
        read = {spec.name for stage in plan for spec in stage.inputs}.union(wanted)
        for buffer, names in self._by_buffer(name for name in items[0] if name in read):
            self._upload(buffer, names, items)
        self._in_flight.append(items)
        return self._lane.launcher(plan, len(items))

    def wait(self) -> None:
        if self._in_flight:
            self._stream.synchronize()
            self._in_flight.clear()

    def _by_buffer(self, names: Iterable[str]) -> Iterable[tuple[Buffer, list[str]]]:
        groups = defaultdict(list)
        for name in names:
            groups[self._lane.buffers[name]].append(name)
        return groups.items()

    def _upload(self, buffer: Buffer, names: list[str], items: Sequence[Tensors]) -> None:
        batch = len(items)
        held = buffer.holds if len(buffer.holds) == batch else [None] * batch
        buffer.holds = []
        if any(buffer is busy for busy in self._in_flight):
            self.wait()  # An earlier run's copy has yet to read the page-locked memory.
        if all(isinstance(item[name], np.ndarray) for item in items for name in names):
            for name in names:
                for index, item in enumerate(items):
                    self._source(buffer, name, item[name], batch, index)
            start, size = buffer.packing.span(names, batch)
            self._stream.copy(buffer.pointer + start, buffer.pinned() + start, size)
        else:
            leases = [self._whole_lease(buffer, [(n, item[n]) for n in names]) for item in items]
            for index, (item, lease) in enumerate(zip(items, leases, strict=True)):
                if lease is None:
                    for name in names:
                        source = self._source(buffer, name, item[name], batch, index)
                        target = buffer.address(name, batch, index)
                        self._stream.copy(target, source, buffer.packing.sizes[name])
                elif lease.tag is None or lease.tag is not held[index]:
                    for in_lane, in_lease, size in _pieces(buffer, lease, batch, index):
                        self._stream.copy(in_lane, in_lease, size)
            buffer.holds = [lease and lease.tag for lease in leases]
        self._in_flight.append(buffer)

    def _whole_lease(self, buffer: Buffer, arrays: list[tuple[str, Any]]) -> Lease | None:
        """Return the arrays' lease, if they share one that is packed exactly as `buffer` is."""
        if not all(isinstance(array, DeviceArray) and array.name == n for n, array in arrays):
            return None
        lease, *others = {array.lease for _, array in arrays}
        whole = not others and lease.packing is buffer.packing and lease.device == self._device
        return lease if whole else None

    def _source(self, buffer: Buffer, name: str, array: Any, batch: int, index: int) -> int:
        """Return an address to copy `array` from, staging a NumPy array in page-locked memory."""
        spec = buffer.packing.specs[name]
        if isinstance(array, np.ndarray):
            _check(array, spec)
            buffer.on_host(name, batch)[index] = array
            return buffer.pinned() + buffer.packing.offset(name, batch, index)
        if not isinstance(array, DeviceArray) or array.device != self._device:
            array = ForeignArray.ready_for(self._stream, array, self._device)
            if not array.is_dense:
                raise InputError(f"the device array for {name} must be contiguous")
        _check(array, spec)
        return int(array.pointer)

    def _keep(self, buffer: Buffer, names: list[str], batch: int) -> list[Lease]:
        packing = packing_of(tuple(s for name, s in buffer.packing.specs.items() if name in names))
        leases = [self._pool.take(packing, self._stream) for _ in range(batch)]
        self._in_flight.append(leases)
        for index, lease in enumerate(leases):
            for in_lane, in_lease, size in _pieces(buffer, lease, batch, index):
                self._stream.copy(in_lease, in_lane, size)
        if packing is buffer.packing:
            buffer.holds = [lease.tag for lease in leases]
        return leases


def bytes_in_place(lane: Lane, items: Sequence[Tensors]) -> int:
    """Count the bytes of these items' device arrays that the lane's buffers already hold."""
    arrays = (array for item in items for array in item.values() if isinstance(array, DeviceArray))
    held = {tag for buffer in lane.buffers.values() for tag in buffer.holds if tag}
    return sum(array.nbytes for array in arrays if array.lease.tag in held)


def _pieces(buffer: Buffer, lease: Lease, batch: int, index: int) -> list[tuple[int, int, int]]:
    """List the copies between a buffer and a lease, as (buffer address, lease address, size).

    An engine takes each tensor as a dense batch, so an item is contiguous only in a batch of one.
    """
    if batch == 1 and lease.packing is buffer.packing:
        return [(buffer.pointer, lease.pointer, buffer.packing.item_bytes)]
    return [
        (buffer.address(name, batch, index), lease.pointer + lease.packing.offset(name), size)
        for name, size in lease.packing.sizes.items()
    ]


def _check(array: Any, spec: TensorSpec) -> None:
    if tuple(array.shape) != spec.shape or array.dtype != spec.dtype:
        raise InputError(
            f"{spec.name} must be {spec.dtype} of shape {spec.shape}, "
            f"not {array.dtype} of shape {tuple(array.shape)}"
        )
