"""What the CPU back ends share."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import call
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metafit.bundle.manifest import BundledNetwork, Stage
from metafit.bundle.measures import Arrays
from metafit.errors import InputError
from metafit.machine import processor_name, wall_clock
from metafit.runtime import forks
from metafit.runtime.backend import CudaArray, Run, Tensors, on_gpu
from metafit.runtime.cores import ONE_LANE, Cores, Lanes, Loader, StageRunner
from metafit.runtime.faster_way import FasterWay


class HostBackend:
    """Runs each item by itself, and as many at once as there are lanes."""

    def __init__(
        self,
        network: BundledNetwork,
        runners: Mapping[str, StageRunner],
        details: Mapping[str, str],
        *,
        lanes: Lanes = ONE_LANE,
        load: Loader | None = None,
    ) -> None:
        """`runners` use all threads. With several `lanes`, `load` makes runners that use fewer."""
        self._network, self._details, self.concurrency = network, details, lanes.number
        self._cores = Cores(runners, lanes, load)
        self._encoders = {cut.stage for cut in network.signature.cuts if cut.photo}
        self._encoders_way = FasterWay()
        self._pool = ThreadPoolExecutor(self.concurrency, "metafit-lane")
        forks.watch(self)

    def run(
        self, items: Sequence[Tensors], wanted: Sequence[str], *, on_device: bool = False
    ) -> list[Tensors]:
        jobs = [partial(self._run_one, item, wanted, alone=len(items) == 1) for item in items]
        return self._at_once(jobs) if min(len(jobs), self.concurrency) > 1 else [*map(call, jobs)]

    def turn(self, reading: Sequence[Tensors]) -> AbstractContextManager[Run]:
        return nullcontext(lambda items, wanted, keep: self.run(items, [*wanted, *keep]))

    def warm_up(self) -> None:
        """Load the stages for every lane, which the first busy moment would otherwise do."""
        self._cores.load_lanes()

    def forked(self) -> None:
        self._pool = ThreadPoolExecutor(self.concurrency, "metafit-lane")

    def _run_one(self, item: Tensors, wanted: Sequence[str], alone: bool) -> Tensors:
        arrays = {
            name: self.to_host(array) if on_gpu(array) else array[np.newaxis]
            for name, array in item.items()
        }

        def run(stage: Stage, parts: int = 1) -> Arrays:
            inputs = {spec.name: arrays[spec.name] for spec in stage.inputs}
            return self._cores.run(stage.name, inputs, parts)

        plan = self._network.plan(item, wanted)
        encoders = [stage for stage in plan if stage.name in self._encoders]
        with self._cores.calling():
            if alone and self._cores.callers == 1 and 1 < len(encoders) <= self.concurrency:
                # Side by side, they gain where the cores share no cache, and lose where one is much
                # the longer. Virtual cores move, so only the clock can tell.
                with self._encoders_way.timing() as side_by_side:
                    jobs = [partial(run, x, len(encoders) if side_by_side else 1) for x in encoders]
                    for made in self._at_once(jobs) if side_by_side else map(call, jobs):
                        arrays.update(made)
                plan = tuple(stage for stage in plan if stage not in encoders)
            for stage in plan:
                arrays.update(run(stage))
        return {name: arrays[name][0] for name in wanted}

    def _at_once(self, jobs: Sequence[Callable[[], Tensors]]) -> list[Tensors]:
        """Do the first job on this thread, and the others beside it."""
        try:
            others = [self._pool.submit(job) for job in jobs[1:]]
        except RuntimeError:  # Pools take no work once the main thread has ended.
            return [job() for job in jobs]
        try:
            return [jobs[0](), *(other.result() for other in others)]
        finally:
            for other in others:
                other.cancel()

    def timer(self, items: Sequence[Tensors], wanted: Sequence[str]) -> Callable[[], float]:
        return wall_clock(lambda: self.run(items, wanted))

    def to_host(self, array: CudaArray) -> NDArray[Any]:
        raise InputError("this bundle runs on the CPU; copy the device array to the host first")

    def describe(self) -> dict[str, str]:
        return {"device": processor_name(), **self._details}

    def peak_device_bytes(self) -> None:
        return None

    def close(self) -> None:
        self._cores.close()
