"""Memory that is allocated once and lives until its `owner` closes."""

import ctypes
import math
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda
from numpy.typing import NDArray

from metafit.manifest import TensorSpec
from metafit.plugins.driver import call


def allocate(owner: ExitStack, size: int) -> int:
    if not size:
        return 0
    pointer = call(cuda.cuMemAlloc, size)
    owner.callback(cuda.cuMemFree, pointer)
    return int(pointer)


class Buffer:
    """A batch of one tensor on the device."""

    def __init__(self, owner: ExitStack, spec: TensorSpec, max_batch: int) -> None:
        self.spec = spec
        self.item_bytes = math.prod(spec.shape) * np.dtype(spec.dtype).itemsize
        self.size = max_batch * self.item_bytes
        self.pointer = allocate(owner, self.size)
        self._owner = owner

    def item(self, index: int) -> int:
        return self.pointer + index * self.item_bytes

    @cached_property
    def pinned(self) -> NDArray[Any]:
        """Its twin on the host. Most tensors never cross the bus, and never get one."""
        pointer = int(call(cuda.cuMemHostAlloc, self.size, 0))
        self._owner.callback(cuda.cuMemFreeHost, pointer)
        memory = memoryview((ctypes.c_ubyte * self.size).from_address(pointer))
        return np.frombuffer(memory, self.spec.dtype).reshape(-1, *self.spec.shape)
