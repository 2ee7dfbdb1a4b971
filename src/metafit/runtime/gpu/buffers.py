"""Memory that is allocated once and lives until its `owner` closes."""

import ctypes
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda
from numpy.typing import NDArray

from metafit.bundle.manifest import TensorSpec
from metafit.plugins.driver import call

_ALIGNMENT = 256  # what TensorRT asks of a tensor's address


def allocate(owner: ExitStack, size: int) -> int:
    if not size:
        return 0
    pointer = call(cuda.cuMemAlloc, size)
    owner.callback(cuda.cuMemFree, pointer)
    return int(pointer)


class Packing:
    """Tensors in one block of memory, each as a dense batch, so that one copy can move them all."""

    def __init__(self, specs: Iterable[TensorSpec]) -> None:
        self.specs = {spec.name: spec for spec in specs}
        self.sizes = {name: spec.nbytes for name, spec in self.specs.items()}
        self._starts = {}
        self.item_bytes = 0
        for name, size in self.sizes.items():
            self._starts[name] = self.item_bytes
            self.item_bytes += size + -size % _ALIGNMENT

    def offset(self, name: str, batch: int = 1, index: int = 0) -> int:
        return batch * self._starts[name] + index * self.sizes[name]

    def span(self, names: Sequence[str], batch: int) -> tuple[int, int]:
        """Return the offset and size of the shortest range that covers these tensors."""
        start = min(self.offset(name, batch) for name in names)
        return start, max(self.offset(name, batch, batch) for name in names) - start


@cache
def packing_of(specs: tuple[TensorSpec, ...]) -> Packing:
    """Return one shared packing for equal tensors, so that `is` can compare packings."""
    return Packing(specs)


class Buffer:
    """A lane's device memory for some tensors, such as one stage's outputs."""

    def __init__(self, owner: ExitStack, specs: Iterable[TensorSpec], max_batch: int) -> None:
        self.packing = packing_of(tuple(specs))
        self.size = max_batch * self.packing.item_bytes
        self.pointer = allocate(owner, self.size)
        self.holds: list[object] = []
        """For each item in the buffer, the `Lease.tag` of the result that it equals, if any."""
        self._owner = owner
        self._pinned = 0

    def address(self, name: str, batch: int, index: int = 0) -> int:
        return self.pointer + self.packing.offset(name, batch, index)

    def pinned(self) -> int:
        """Return the address of its page-locked copy on the host, allocating it on first use."""
        if not self._pinned:
            self._pinned = int(call(cuda.cuMemHostAlloc, self.size, 0))
            self._owner.callback(cuda.cuMemFreeHost, self._pinned)
        return self._pinned

    def on_host(self, name: str, batch: int) -> NDArray[Any]:
        """View one tensor of the page-locked copy."""
        spec, start = self.packing.specs[name], self.pinned() + self.packing.offset(name, batch)
        memory = memoryview((ctypes.c_ubyte * (batch * spec.nbytes)).from_address(start))
        return np.frombuffer(memory, spec.dtype).reshape(batch, *spec.shape)
