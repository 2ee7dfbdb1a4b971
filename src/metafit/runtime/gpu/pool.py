"""Results that stay on the device, in memory that is used again once they are dropped."""

import os
import threading
import weakref
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda

from metafit.errors import BackendError
from metafit.plugins.driver import Device, call
from metafit.runtime.gpu.buffers import Layout
from metafit.runtime.gpu.streams import DEFAULT_STREAM, Stream

MAX_IDLE_BYTES = 256 << 20


@dataclass
class _Block:
    pointer: int
    size: int
    lent: bool = False
    """Another library has had its address."""


class Lease:
    """One item's tensors in a block of the pool, which it gives back when it is dropped."""

    def __init__(self, block: _Block, layout: Layout, device: Device) -> None:
        self.layout, self.device, self.pointer = layout, device, block.pointer
        self.tag: object | None = object()
        """Stands for the content, without keeping it alive; None once that may have changed."""
        self._block = block

    def lend(self) -> None:
        self._block.lent, self.tag = True, None


class DeviceArray:
    """A finished result, for `cupy.asarray`, `torch.as_tensor` or the model's next call.

    It outlives the model. Keep it until your own streams, other than the default one, have read it.
    """

    def __init__(self, lease: Lease, name: str) -> None:
        self.lease, self.name = lease, name
        self.pointer = lease.pointer + lease.layout.offset(name)
        self.nbytes = lease.layout.sizes[name]
        self.shape = lease.layout.specs[name].shape
        self.dtype = np.dtype(lease.layout.specs[name].dtype)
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
    """Spares each call `cuMemAlloc` and `cuMemFree`, which can wait for the whole device."""

    def __init__(self, device: Device) -> None:
        self._device = device
        # The garbage collector returns blocks at any moment, even while this thread holds the lock.
        self._returned: SimpleQueue[_Block] = SimpleQueue()
        self._idle: defaultdict[int, list[_Block]] = defaultdict(list)
        self._idle_bytes = 0
        self._lock = threading.Lock()
        self._closed = False
        self._process = os.getpid()

    def take(self, layout: Layout, stream: Stream) -> Lease:
        """Memory that `stream` may write."""
        size = layout.item_bytes
        block = self._reuse(size) or _Block(int(call(cuda.cuMemAlloc, size)), size)
        lease = Lease(block, layout, self._device)
        weakref.finalize(lease, self._give_back, block).atexit = False
        if block.lent:  # Its last user may have dropped it with reads still queued.
            stream.wait_for(DEFAULT_STREAM)
            block.lent = False
        return lease

    def close(self) -> None:
        """Arrays that are still held stay valid, and are freed when they are dropped."""
        self._closed = True
        with self._lock:
            blocks = [block for idle in self._idle.values() for block in idle]
            self._idle.clear()
        self._free(blocks + self._drain())

    def _reuse(self, size: int) -> _Block | None:
        surplus = []
        with self._lock:
            for block in self._drain():
                if self._idle_bytes + block.size > MAX_IDLE_BYTES:
                    surplus.append(block)
                else:
                    self._idle[block.size].append(block)
                    self._idle_bytes += block.size
            found = self._idle[size].pop() if self._idle[size] else None
            self._idle_bytes -= size if found else 0
        self._free(surplus)
        return found

    def _give_back(self, block: _Block) -> None:
        self._returned.put(block)
        if self._closed:
            self._free(self._drain())

    def _drain(self) -> list[_Block]:
        blocks = []
        with suppress(Empty):
            while True:
                blocks.append(self._returned.get_nowait())
        return blocks

    def _free(self, blocks: list[_Block]) -> None:
        if blocks and os.getpid() == self._process:  # A forked child must not call the driver.
            with suppress(BackendError), self._device.current():
                for block in blocks:
                    cuda.cuMemFree(block.pointer)
