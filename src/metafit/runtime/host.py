"""What the CPU back ends share."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metafit.bundle.manifest import BundledNetwork
from metafit.bundle.measures import Arrays
from metafit.errors import InputError
from metafit.machine import processor_name, wall_clock
from metafit.runtime import forks
from metafit.runtime.backend import CudaArray, Run, Tensors, on_gpu

StageRunner = Callable[[Arrays], Arrays]


class HostBackend:
    """Runs items one at a time.

    One picture already fills the cores, and this way its pixels never depend on its batch.
    """

    concurrency = 1

    def __init__(
        self,
        network: BundledNetwork,
        runners: Mapping[str, StageRunner],
        details: Mapping[str, str],
    ) -> None:
        self._network = network
        self._runners = dict(runners)
        self._details = details
        self._lock = forks.watch(self)

    def run(
        self, items: Sequence[Tensors], wanted: Sequence[str], *, on_device: bool = False
    ) -> list[Tensors]:
        return [self._run_one(item, wanted) for item in items]

    def turn(self, reading: Sequence[Tensors]) -> AbstractContextManager[Run]:
        return nullcontext(lambda items, wanted, keep: self.run(items, [*wanted, *keep]))

    def warm_up(self) -> None:
        """Do nothing: items run singly, as the probe already has."""

    def forked(self) -> None:
        """Keep the runners from being destroyed, which would wait for threads that are gone."""
        forks.abandon(dict(self._runners))

    def _run_one(self, item: Tensors, wanted: Sequence[str]) -> Tensors:
        arrays = {
            name: self.to_host(array) if on_gpu(array) else array[np.newaxis]
            for name, array in item.items()
        }
        with self._lock:
            for stage in self._network.plan(item, wanted):
                inputs = {spec.name: arrays[spec.name] for spec in stage.inputs}
                arrays.update(self._runners[stage.name](inputs))
            return {name: self._own(arrays[name][0]) for name in wanted}

    def _own(self, result: NDArray[Any]) -> NDArray[Any]:
        """Give the caller a result. A back end that reuses its output buffers must copy it."""
        return result

    def timer(self, items: Sequence[Tensors], wanted: Sequence[str]) -> Callable[[], float]:
        return wall_clock(lambda: self.run(items, wanted))

    def to_host(self, array: CudaArray) -> NDArray[Any]:
        raise InputError("this bundle runs on the CPU; copy the device array to the host first")

    def describe(self) -> dict[str, str]:
        return {"device": processor_name(), **self._details}

    def peak_device_bytes(self) -> None:
        return None

    def close(self) -> None:
        with self._lock:
            self._runners.clear()
