"""A CUDA driver over host memory that does everything as late as the rules allow.

Work on a stream runs only when the host, or a stream that the host waits for, waits for it. A
missing event or synchronisation therefore gives stale bytes, every time. This tests our logic; it
says nothing about a GPU.
"""

import ctypes
import functools
import itertools
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from cuda.bindings import driver as cuda

RESULT = cuda.CUresult
PRIMARY, PRIVATE = 0x100, 0x200  # contexts
POISON = 0xAB


class RefusalError(Exception):
    """The call returns this status."""


@dataclass(eq=False)
class Queue:
    work: list = field(default_factory=list)
    done: int = 0
    capture: "Capture | None" = None

    def run(self, end=None):
        while self.done < (len(self.work) if end is None else end):
            step = self.work[self.done]
            self.done += 1
            step[0].run(step[1]) if isinstance(step, tuple) else step()

    def reaches(self, other):
        """Whether running this runs all of `other`."""
        waits = [step for step in self.work if isinstance(step, tuple)]
        return other is self or (other, len(other.work)) in waits


@dataclass(eq=False)
class Capture:
    branches: dict = field(default_factory=dict)  # by stream, the origin first
    valid: bool = True

    def replay(self):
        for branch in self.branches.values():
            branch.done = 0
        next(iter(self.branches.values())).run()


@dataclass
class Allocation:
    memory: np.ndarray
    pinned: bool
    context: int
    device: int = 0


class FakeDriver:
    def __init__(self, monkeypatch, check_arguments):
        self.calls = Counter()
        self.allocations = {}
        self.streams = {1: Queue()}
        self.events, self.graphs = {}, {}
        self.launched = []
        self.bus_bytes = 0
        self.memory_left = 1 << 32
        self._capturing = {}
        self._freed = []  # Kept, so that no address comes twice.
        self._handles = itertools.count(0x1000, 0x10)
        self._thread = threading.local()
        self._lock = threading.RLock()
        for name in dir(self):
            if name.startswith("cu"):
                monkeypatch.setattr(cuda, name, self._entry(name, check_arguments))

    @property
    def leftovers(self):
        return [*self.allocations, *self.events, *self.graphs, *set(self.streams) - {1}]

    def enqueue(self, stream, step):
        with self._lock:
            self._queue(stream).work.append(step)

    def view(self, pointer, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        start, allocation = self._find(pointer, size)
        return allocation.memory[pointer - start :][:size].view(dtype).reshape(shape)

    def _entry(self, name, check_arguments):
        real, fake = getattr(cuda, name), getattr(self, name)

        @functools.wraps(real)
        def entry(*arguments):
            if check_arguments and not self.calls[name]:
                with suppress(RuntimeError):
                    real(*arguments)  # The bindings convert them before they miss the driver.
            anywhere = name.startswith(("cuInit", "cuDevice", "cuDriver", "cuGet", "cuCtxPush"))
            assert anywhere or self._contexts, f"{name} without a current context"
            with self._lock:
                self.calls[name] += 1
                try:
                    result = fake(*arguments)
                except RefusalError as refusal:
                    return refusal.args[0], None
            results = () if result is None else result if type(result) is tuple else (result,)
            return (RESULT.CUDA_SUCCESS, *results)

        return entry

    @property
    def _contexts(self):
        return self._thread.__dict__.setdefault("contexts", [])

    def _new(self, table, value):
        handle = next(self._handles)
        table[handle] = value
        return handle

    def _queue(self, stream):
        capture = self._capturing.get(int(stream))
        if capture and not capture.valid:
            raise RefusalError(RESULT.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
        return capture.branches[int(stream)] if capture else self.streams[int(stream)]

    def _find(self, pointer, size):
        for start, allocation in self.allocations.items():
            if start <= pointer and pointer + size <= start + allocation.memory.size:
                return start, allocation
        raise AssertionError(f"{size} bytes at {pointer:#x} are not allocated")

    def _allocate(self, size, pinned):
        memory = np.full(size, POISON, np.uint8)
        self.allocations[memory.ctypes.data] = Allocation(memory, pinned, self._contexts[-1])
        return memory.ctypes.data

    def _forbid_during_capture(self, streams):
        captures = [self._capturing[stream] for stream in streams if stream in self._capturing]
        for capture in captures:
            capture.valid = False
        if captures:
            raise RefusalError(RESULT.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)

    def cuInit(self, flags):
        pass

    def cuGetErrorString(self, status):
        return b"refused by the fake"

    def cuDriverGetVersion(self):
        return 13000

    def cuDeviceGetCount(self):
        return 1

    def cuDeviceGet(self, index):
        return cuda.CUdevice(index)

    def cuDeviceGetName(self, length, device):
        return b"Fake GPU\0"

    def cuDeviceGetAttribute(self, key, device):
        return {"MAJOR": 8, "MINOR": 9, "COUNT": 40}[key.name.rpartition("_")[2]]

    def cuDevicePrimaryCtxRetain(self, device):
        return cuda.CUcontext(PRIMARY)

    def cuCtxPushCurrent(self, context):
        self._contexts.append(int(context))

    def cuCtxPopCurrent(self):
        return cuda.CUcontext(self._contexts.pop())

    def cuCtxSynchronize(self):
        self._forbid_during_capture(self.streams)
        self.calls["cuCtxSynchronize", self._contexts[-1]] += 1
        for queue in self.streams.values():
            queue.run()

    def cuMemGetInfo(self):
        return self.memory_left, 1 << 32

    def cuMemAlloc(self, size):
        if size > self.memory_left:
            raise RefusalError(RESULT.CUDA_ERROR_OUT_OF_MEMORY)
        self.memory_left -= size
        return cuda.CUdeviceptr(self._allocate(size, pinned=False))

    def cuMemHostAlloc(self, size, flags):
        return self._allocate(size, pinned=True)

    def cuMemFree(self, pointer):
        self.memory_left += self.allocations[int(pointer)].memory.size
        self.cuMemFreeHost(pointer)

    def cuMemFreeHost(self, pointer):
        self._freed.append(self.allocations.pop(int(pointer)))

    def cuPointerGetAttributes(self, count, attributes, pointer):
        try:
            _, found = self._find(pointer, 1)
            kind = 1 if found.pinned else 2
            values = {"TYPE": kind, "ORDINAL": found.device, "CONTEXT": found.context}
        except AssertionError:
            values = {"TYPE": 0, "ORDINAL": -2, "CONTEXT": 0}
        values["CONTEXT"] = cuda.CUcontext(values["CONTEXT"])
        return [values[attribute.name.rpartition("_")[2]] for attribute in attributes[:count]]

    def cuMemcpyAsync(self, target, source, size, stream):
        def copy():
            ends = [self._find(int(pointer), size)[1] for pointer in (target, source)]
            self.bus_bytes += size * any(end.pinned for end in ends)
            ctypes.memmove(int(target), int(source), size)

        self.enqueue(stream, copy)

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        def copy():
            self._find(source, size)
            ctypes.memmove(target, source, size)

        self.enqueue(stream, copy)

    def cuMemsetD8Async(self, target, value, size, stream):
        self.enqueue(stream, lambda: self.view(int(target), size, np.uint8).fill(value))

    def cuStreamCreate(self, flags):
        assert flags == cuda.CUstream_flags.CU_STREAM_NON_BLOCKING
        return cuda.CUstream(self._new(self.streams, Queue()))

    def cuStreamDestroy(self, stream):
        self.streams.pop(int(stream)).run()

    def cuStreamSynchronize(self, stream):
        self._forbid_during_capture([int(stream)])
        self.streams[int(stream)].run()

    def cuEventCreate(self, flags):
        return cuda.CUevent(self._new(self.events, None))

    def cuEventDestroy(self, event):
        del self.events[int(event)]

    def cuEventRecord(self, event, stream):
        queue = self._queue(stream)
        self.events[int(event)] = (queue, len(queue.work))

    def cuEventElapsedTime(self, start, end):
        (queue, first), (_, last) = self.events[int(start)], self.events[int(end)]
        if queue.done < last:
            raise RefusalError(RESULT.CUDA_ERROR_NOT_READY)
        return float(last - first)  # A millisecond for each step between them.

    def cuStreamWaitEvent(self, stream, event, flags):
        mark = self.events[int(event)]
        if (capture := mark[0].capture) and int(stream) not in self._capturing:
            capture.branches[int(stream)] = Queue(capture=capture)
            self._capturing[int(stream)] = capture
        if self._queue(stream).capture is not capture:
            raise RefusalError(RESULT.CUDA_ERROR_STREAM_CAPTURE_ISOLATION)
        self.enqueue(stream, mark)

    def cuStreamBeginCapture(self, stream, mode):
        assert mode != cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        assert int(stream) not in self._capturing
        capture = self._capturing[int(stream)] = Capture()
        capture.branches[int(stream)] = Queue(capture=capture)

    def cuStreamEndCapture(self, stream):
        capture = self._capturing[int(stream)]
        for member in capture.branches:
            del self._capturing[member]
        if not capture.valid:
            raise RefusalError(RESULT.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
        if not all(map(capture.branches[int(stream)].reaches, capture.branches.values())):
            raise RefusalError(RESULT.CUDA_ERROR_STREAM_CAPTURE_UNJOINED)
        return cuda.CUgraph(self._new(self.graphs, capture))

    def cuGraphInstantiate(self, graph, flags):
        return cuda.CUgraphExec(self._new(self.graphs, self.graphs[int(graph)]))

    def cuGraphDestroy(self, graph):
        del self.graphs[int(graph)]

    cuGraphExecDestroy = cuGraphDestroy

    def cuGraphLaunch(self, graph, stream):
        self.launched.append(self.graphs[int(graph)])
        self.enqueue(stream, self.graphs[int(graph)].replay)
