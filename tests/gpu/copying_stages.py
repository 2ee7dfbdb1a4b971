"""Four stages that only move bytes, and so need nothing but the driver."""

from contextlib import ExitStack

import numpy as np
from cuda.bindings import driver as cuda
from support import record

from metafit.bundle.manifest import BundledNetwork, Stage, TensorSpec
from metafit.plugins.driver import call
from metafit.runtime.gpu.backend import GpuBackend
from metafit.runtime.gpu.buffers import Buffer, allocate
from metafit.runtime.gpu.streams import DEFAULT_STREAM, Stream

SHAPE = (32, 24, 3)
MAX_BATCH = 3


def _stage(name, inputs, output, rows):
    def spec(name, rows):
        return TensorSpec(name, "uint8", (rows * SHAPE[0], *SHAPE[1:]))

    return Stage(
        name, "", tuple(spec(n, rows // len(inputs)) for n in inputs), (spec(output, rows),)
    )


STAGES = (
    _stage("left", ["x"], "x_code", 1),
    _stage("right", ["y"], "y_code", 1),
    _stage("join", ["x_code", "y_code"], "joined", 2),
    _stage("last", ["joined"], "result", 2),
)


def item(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.integers(0, 256, SHAPE, np.uint8) for name in "xy"}


def swapped(array):
    return np.roll(array, len(array) // 2, axis=0)


def expected(item):
    return np.concatenate([swapped(item["x"]), swapped(item["y"])])


class CopyingStages:
    """Each joins its inputs in its scratch memory, and writes that with the halves swapped."""

    def __init__(self, capturable=True):
        self.capturable = capturable
        self.bound = []
        self.before_enqueue = lambda stage: None
        self.closed = False

    def scratch_bytes(self, stage):
        return int(np.prod(stage.outputs[0].shape))

    def bind(self, stage, batch, addresses, scratch):
        self.bound.append((stage.name, batch, scratch))
        size = self.scratch_bytes(stage)
        part, half = size // len(stage.inputs), size // 2

        def enqueue(stream):
            self.before_enqueue(stage)
            for index in range(batch):
                for at, spec in enumerate(stage.inputs):
                    source = addresses[spec.name] + index * part
                    call(cuda.cuMemcpyAsync, scratch + at * part, source, part, stream)
                target = addresses[stage.outputs[0].name] + index * size
                call(cuda.cuMemcpyAsync, target, scratch + half, half, stream)
                call(cuda.cuMemcpyAsync, target + half, scratch, half, stream)

        return enqueue

    def describe(self):
        return {"stages": "copies"}

    def close(self):
        self.closed = True


def open_copying(device, stages=None):
    network = record(BundledNetwork, stages=STAGES, max_batch=MAX_BATCH)
    return GpuBackend(network, device, lambda: stages or CopyingStages())


class Producer:
    """Another library, whose arrays are handed over while the work that fills them is queued."""

    def __init__(self, device):
        self._device, self._owner = device, ExitStack()
        with device.current():
            self.stream = Stream(self._owner)
            self._ballast = allocate(self._owner, 1 << 24)

    def array(self, values, on_default_stream=False, **interface):
        stream = DEFAULT_STREAM if on_default_stream else self.stream.handle
        with self._device.current():
            buffer = Buffer(self._owner, [TensorSpec("", values.dtype.name, values.shape)], 1)
            buffer.on_host("", 1)[0] = values
            self.delay(stream)
            call(cuda.cuMemcpyAsync, buffer.pointer, buffer.pinned(), buffer.size, stream)
        described = {
            "version": 3,
            "shape": values.shape,
            "typestr": values.dtype.str,
            "data": (buffer.pointer, False),
            "stream": None if on_default_stream else stream,
        }
        return Described(described | interface)

    def delay(self, stream):
        """Long enough on a real GPU for a reader that does not wait to come first."""
        for _ in range(1 if self._device.name == "Fake GPU" else 500):
            call(cuda.cuMemsetD8Async, self._ballast, 0, 1 << 24, stream)

    def read_later(self, array):
        """Queue a read on the default stream; the function returned waits for it."""
        with self._device.current():
            buffer = Buffer(self._owner, [TensorSpec("", "uint8", array.shape)], 1)
            target, source = buffer.pinned(), array.__cuda_array_interface__["data"][0]
            self.delay(DEFAULT_STREAM)
            call(cuda.cuMemcpyAsync, target, source, array.nbytes, DEFAULT_STREAM)

        def wait():
            with self._device.current():
                call(cuda.cuStreamSynchronize, DEFAULT_STREAM)
            return buffer.on_host("", 1)[0].copy()

        return wait

    def close(self):
        with self._device.current():
            call(cuda.cuCtxSynchronize)
            self._owner.close()


class Described:
    def __init__(self, interface):
        self.__cuda_array_interface__ = interface
