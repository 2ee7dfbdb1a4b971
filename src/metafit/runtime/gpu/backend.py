"""What the GPU back ends share: each call borrows a lane, on the primary context."""

import atexit
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, ClassVar

from cuda.bindings import driver as cuda
from numpy.typing import NDArray

from metafit.bundle.manifest import BundledNetwork, Stage
from metafit.errors import BackendError
from metafit.plugins.driver import Device, call
from metafit.runtime import forks
from metafit.runtime.backend import CudaArray, Run, Tensors
from metafit.runtime.gpu.foreign import ForeignArray
from metafit.runtime.gpu.lane import Executor, Lane, setting_up, waves
from metafit.runtime.gpu.pool import ArrayPool
from metafit.runtime.gpu.transfers import Turn, bytes_in_place


class GpuBackend:
    concurrency = 2
    """The number of lanes: one copies, or waits for its thread, while the other computes."""

    _process: ClassVar[int | None] = None
    """The id of the process that loaded the first model, and so owns the driver."""

    def __init__(
        self, network: BundledNetwork, device: Device, load: Callable[[], Executor]
    ) -> None:
        GpuBackend._process = GpuBackend._process or os.getpid()
        self._refuse_after_fork()
        self._network = network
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
            self._lanes = []
            for _ in range(self.concurrency):
                lane = Lane(owner.enter_context(ExitStack()), network, executor)
                owner.callback(lane.drain)
                # Capture now, so that no call with a single pair has to.
                for plan in (*([stage] for stage in network.stages), *_plans(network.stages)):
                    lane.launcher(plan, 1)
                lane.drain()
                self._lanes.append(lane)
            self._idle = list(self._lanes)
            self._release = weakref.finalize(self, _release, device, owner.pop_all())
            self._release.atexit = False
        _open_backends.add(self)
        forks.watch(self)

    def run(
        self, items: Sequence[Tensors], wanted: Sequence[str], *, on_device: bool = False
    ) -> list[Tensors]:
        if not items:
            return []
        with self.turn(items) as run:
            return run(items, [], wanted) if on_device else run(items, wanted, [])

    @contextmanager
    def turn(self, reading: Sequence[Tensors]) -> Iterator[Run]:
        with self._lane(reading) as lane:
            turn = Turn(lane, self._network, self._pool, self._device)
            yield turn.run
            turn.wait()

    def warm_up(self) -> None:
        stages = self._network.stages
        encoded = {spec for stage in waves(stages)[0] for spec in stage.outputs}
        for each in self._lanes:
            with self._lane(among=[each]) as lane:
                for name in {s.name for s in self._network.tensors.values() if s not in encoded}:
                    lane.buffers[name].pinned()
                for batch in range(1, self._network.max_batch + 1):
                    for plan in _plans(stages):
                        lane.launcher(plan, batch)()
                lane.drain()

    def timer(self, items: Sequence[Tensors], wanted: Sequence[str]) -> Callable[[], float]:
        def measure() -> float:
            with self._lane(items) as lane:
                turn = Turn(lane, self._network, self._pool, self._device)
                return lane.stream.seconds(turn.load(items, wanted))

        return measure

    def to_host(self, array: CudaArray) -> NDArray[Any]:
        with self._lane() as lane:
            return ForeignArray.ready_for(lane.stream, array, self._device).to_host(lane.stream)

    def describe(self) -> dict[str, str]:
        self._refuse_after_fork()
        version = call(cuda.cuDriverGetVersion)
        return {
            "device": f"{self._device.name} (sm_{self._device.sm})",
            "cuda driver": f"{version // 1000}.{version % 1000 // 10}",
            **self._details,
        }

    def peak_device_bytes(self) -> int:
        """Return the fall in the GPU's free memory since loading, other processes' use included.

        A model's memory grows until it is closed, so the value now is its peak.
        """
        self._refuse_after_fork()
        with self._device.current():
            self._least_free = min(self._least_free, _free_bytes())
        return self._free_at_start - self._least_free

    def close(self) -> None:
        """Free everything once running calls finish. Calls that still wait for a lane fail."""
        if self._process != os.getpid():
            return
        with self._lanes_changed:
            self._closing = True
            self._lanes_changed.notify_all()
            self._lanes_changed.wait_for(lambda: len(self._idle) == self.concurrency)
        with setting_up:
            self._release()

    def forked(self) -> None:
        forks.abandon((self, self._release.detach()))  # Their destructors call the driver.

    def _refuse_after_fork(self) -> None:
        if self._process != os.getpid():
            raise BackendError(
                "this process was forked from one that had loaded a model on a GPU, and CUDA does "
                "not survive a fork.\nLoad the model in each worker and not before: run gunicorn "
                "without --preload, and multiprocessing with the start method 'spawn'."
            )

    @contextmanager
    def _lane(self, reading: Sequence[Tensors] = (), among: Sequence[Lane] = ()) -> Iterator[Lane]:
        """Borrow the idle lane that holds most of `reading`, or else the one used last."""

        def free() -> list[Lane]:
            return [lane for lane in reversed(self._idle) if lane in (among or self._lanes)]

        self._refuse_after_fork()
        with self._lanes_changed:
            self._lanes_changed.wait_for(lambda: free() or self._closing)
            if self._closing:
                raise BackendError("this model is closed")
            lane = max(free(), key=lambda lane: bytes_in_place(lane, reading))
            self._idle.remove(lane)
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
    """Destroy TensorRT's objects in order, and before the Python plugins that they call."""
    for backend in list(_open_backends):
        backend.close()


def _plans(stages: Sequence[Stage]) -> Iterator[list[Stage]]:
    """Yield each encoder alone, then the whole network less each subset of its encoders."""
    encoders = waves(stages)[0]
    yield from ([stage] for stage in encoders)
    for count in range(len(encoders) + 1):
        for skipped in itertools.combinations(encoders, count):
            yield [stage for stage in stages if stage not in skipped]


def _free_bytes() -> int:
    return int(call(cuda.cuMemGetInfo)[0])


def _release(device: Device, owner: ExitStack) -> None:
    with suppress(BackendError), device.current():  # A broken context has nothing to give back.
        owner.close()
