"""Results that stay on the device, in memory that is used again once they are dropped."""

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
from metafit.manifest import TensorSpec
from metafit.plugins.driver import Device, call
from metafit.runtime.gpu.streams import DEFAULT_STREAM, Stream

MAX_IDLE_BYTES = 256 << 20


@dataclass
class _Block:
    pointer: int
    size: int
    lent: bool = False
    """Another library has had its address."""


class DeviceArray:
    """A finished result, for `cupy.asarray`, `torch.as_tensor` or the model's next call.

    It outlives the model. Keep it until your own streams, other than the default one, have read it.
    """

    def __init__(self, block: _Block, spec: TensorSpec, device: Device) -> None:
        self._block = block
        self.pointer = block.pointer
        self.nbytes = block.size
        self.shape = spec.shape
        self.dtype = np.dtype(spec.dtype)
        self.device = device

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._block.lent = True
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

    def take(self, spec: TensorSpec, size: int, stream: Stream) -> DeviceArray:
        """An array that `stream` may write."""
        block = self._reuse(size) or _Block(int(call(cuda.cuMemAlloc, size)), size)
        array = DeviceArray(block, spec, self._device)
        weakref.finalize(array, self._give_back, block).atexit = False
        if block.lent:  # Its last user may have dropped it with reads still queued.
            stream.wait_for(DEFAULT_STREAM)
            block.lent = False
        return array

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
        if blocks:
            with suppress(BackendError), self._device.current():
                for block in blocks:
                    cuda.cuMemFree(block.pointer)
