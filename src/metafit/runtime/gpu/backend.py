"""The `Backend` over any `Executor`: it lends each call a lane, on the primary context."""

import atexit
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from cuda.bindings import driver as cuda
from numpy.typing import NDArray

from metafit.errors import BackendError, InputError
from metafit.manifest import Manifest, Stage
from metafit.plugins.driver import Device, call
from metafit.runtime.backend import CudaArray, Tensors
from metafit.runtime.gpu import transfers
from metafit.runtime.gpu.executor import Executor, waves
from metafit.runtime.gpu.foreign import ForeignArray
from metafit.runtime.gpu.lane import Lane, setting_up
from metafit.runtime.gpu.pool import ArrayPool


class GpuBackend:
    concurrency = 2
    """One lane copies, or waits for its thread, while the other computes."""

    def __init__(self, manifest: Manifest, device: Device, load: Callable[[], Executor]) -> None:
        self._manifest = manifest
        self._device = device
        self._pool = ArrayPool(device)
        self._lanes_changed = threading.Condition()
        self._closing = False
        with device.current(), setting_up, ExitStack() as owner:
            self._free_at_start = self._least_free = _free_bytes()
            executor = load()
            owner.callback(executor.close)
            owner.callback(self._pool.close)
            self._details = executor.describe()
            self._idle = []
            for _ in range(self.concurrency):
                lane = Lane(owner.enter_context(ExitStack()), manifest, executor)
                owner.callback(lane.drain)
                # Single pairs then never wait for a capture, nor disturb a thread by one.
                for plan in _usual_plans(manifest.stages):
                    lane.launcher(plan, 1)
                self._idle.append(lane)
            self._release = weakref.finalize(self, _release, device, owner.pop_all())
            self._release.atexit = False
        _open_backends.add(self)

    def run(
        self, items: Sequence[Tensors], wanted: Sequence[str], *, on_device: bool = False
    ) -> list[Tensors]:
        if not items:
            return []
        with self._lane() as lane:
            self._load(lane, items, wanted)()
            if on_device:
                return transfers.keep_on_device(lane, len(items), wanted, self._pool)
            return transfers.download(lane, len(items), wanted)

    def timer(self, items: Sequence[Tensors], wanted: Sequence[str]) -> Callable[[], float]:
        def measure() -> float:
            with self._lane() as lane:
                return lane.stream.seconds(self._load(lane, items, wanted))

        return measure

    def to_host(self, array: CudaArray) -> NDArray[Any]:
        with self._lane() as lane:
            return ForeignArray.ready_for(lane.stream, array, self._device).to_host(lane.stream)

    def describe(self) -> dict[str, str]:
        version = call(cuda.cuDriverGetVersion)
        return {
            "device": f"{self._device.name} (sm_{self._device.sm})",
            "cuda driver": f"{version // 1000}.{version % 1000 // 10}",
            **self._details,
        }

    def peak_device_bytes(self) -> int:
        """How far the GPU's free memory has fallen since loading began, by any process's doing.

        A model's memory grows until it is closed, so the value now is its peak.
        """
        with self._device.current():
            self._least_free = min(self._least_free, _free_bytes())
        return self._free_at_start - self._least_free

    def close(self) -> None:
        """Running calls finish first; those that still wait for a lane fail."""
        with self._lanes_changed:
            self._closing = True
            self._lanes_changed.notify_all()
            self._lanes_changed.wait_for(lambda: len(self._idle) == self.concurrency)
        with setting_up:
            self._release()

    def _load(
        self, lane: Lane, items: Sequence[Tensors], wanted: Sequence[str]
    ) -> Callable[[], None]:
        """Start the inputs on their way, and return what launches the stages."""
        if len(items) > self._manifest.max_batch:
            raise InputError(f"this bundle takes {self._manifest.max_batch} items at a time")
        plan = self._manifest.plan(items[0], wanted)
        read = {spec.name for stage in plan for spec in stage.inputs}.union(wanted)
        launch = lane.launcher(plan, len(items))
        transfers.upload(lane, items, [name for name in items[0] if name in read], self._device)
        return launch

    @contextmanager
    def _lane(self) -> Iterator[Lane]:
        with self._lanes_changed:
            self._lanes_changed.wait_for(lambda: self._idle or self._closing)
            if self._closing:
                raise BackendError("this model is closed")
            lane = self._idle.pop()
        try:
            with self._device.current():
                try:
                    yield lane
                except BaseException:
                    with suppress(BackendError):
                        lane.drain()  # Its copies may still be reading the caller's arrays.
                    raise
        finally:
            with self._lanes_changed:
                self._idle.append(lane)
                self._lanes_changed.notify_all()


_open_backends: weakref.WeakSet[GpuBackend] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """TensorRT's objects must go in order, and before the Python plugins that they call."""
    for backend in list(_open_backends):
        backend.close()


def _usual_plans(stages: Sequence[Stage]) -> Iterator[list[Stage]]:
    """Each stage alone, and the whole with every choice of encodings in hand."""
    yield from ([stage] for stage in stages)
    encoders = waves(stages)[0]
    for count in range(len(encoders) + 1):
        for skipped in itertools.combinations(encoders, count):
            yield [stage for stage in stages if stage not in skipped]


def _free_bytes() -> int:
    return int(call(cuda.cuMemGetInfo)[0])


def _release(device: Device, owner: ExitStack) -> None:
    with suppress(BackendError), device.current():  # A broken context has nothing to give back.
        owner.close()
