"""Results that stay on the device, in memory that is used again once they are dropped."""

import os
import weakref
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda

from metafit.errors import BackendError
from metafit.plugins.driver import Device, call
from metafit.runtime.gpu.buffers import Packing
from metafit.runtime.gpu.streams import DEFAULT_STREAM, Stream

MAX_IDLE_BYTES = 256 << 20


@dataclass
class _Block:
    pointer: int
    size: int
    lent: bool = False
    """Whether another library was given its address."""


class Lease:
    """One item's tensors in a block of the pool, which it gives back when it is dropped."""

    def __init__(self, block: _Block, packing: Packing, device: Device) -> None:
        self.packing, self.device, self.pointer = packing, device, block.pointer
        self.tag: object | None = object()
        """Identifies the content without keeping it alive; None once that may have changed."""
        self._block = block

    def lend(self) -> None:
        self._block.lent, self.tag = True, None


class DeviceArray:
    """A finished result, for `cupy.asarray`, `torch.as_tensor` or the model's next call.

    It outlives the model. Keep it until your own streams, other than the default one, have read it.
    """

    def __init__(self, lease: Lease, name: str) -> None:
        self.lease, self.name = lease, name
        self.pointer = lease.pointer + lease.packing.offset(name)
        self.nbytes = lease.packing.sizes[name]
        self.shape = lease.packing.specs[name].shape
        self.dtype = np.dtype(lease.packing.specs[name].dtype)
        self.device = lease.device

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self.lease.lend()
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.pointer, False),
            "strides": None,
            "stream": None,
        }

    def __reduce__(self) -> Any:
        raise TypeError("a DeviceArray cannot be copied or pickled: it owns memory on a GPU")

    def __repr__(self) -> str:
        return f"DeviceArray({self.shape}, {self.dtype}, device={self.device.index})"


class ArrayPool:
    """Reusable device memory, since `cuMemAlloc` and `cuMemFree` can wait for the whole device.

    It takes no lock, since the garbage collector returns blocks at any moment; a deque is atomic.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._idle: defaultdict[int, deque[_Block]] = defaultdict(deque)
        self._closed = False
        self._process = os.getpid()

    def take(self, packing: Packing, stream: Stream) -> Lease:
        """Lease a block that `stream` may write."""
        size = packing.item_bytes
        self._trim(MAX_IDLE_BYTES)
        block = self._pop(size) or _Block(int(call(cuda.cuMemAlloc, size)), size)
        lease = Lease(block, packing, self._device)
        weakref.finalize(lease, self._give_back, block).atexit = False
        if block.lent:  # Its last user may have dropped it with reads still queued.
            stream.wait_for(DEFAULT_STREAM)
            block.lent = False
        return lease

    def close(self) -> None:
        """Free the idle blocks. Arrays that are still held stay valid until they are dropped."""
        self._closed = True
        self._trim(0)

    def _give_back(self, block: _Block) -> None:
        self._idle[block.size].append(block)
        if self._closed and os.getpid() == self._process:  # A forked child cannot call the driver.
            self._trim(0)

    def _pop(self, size: int) -> _Block | None:
        with suppress(IndexError):
            return self._idle[size].pop()
        return None

    def _trim(self, limit: int) -> None:
        idle = self._idle.copy()
        excess = sum(size * len(blocks) for size, blocks in idle.items()) - limit
        for size in idle:
            while excess > 0 and (block := self._pop(size)):
                excess -= size
                with suppress(BackendError), self._device.current():
                    cuda.cuMemFree(block.pointer)
