"""Lanes: the buffers, streams and CUDA graphs that one call at a time uses."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Protocol

from metafit.bundle.manifest import BundledNetwork, Stage, TensorSpec
from metafit.errors import BackendError
from metafit.runtime.gpu.buffers import Buffer, allocate
from metafit.runtime.gpu.streams import Stream

log = logging.getLogger(__name__)


Enqueue = Callable[[int], None]
"""Queues one stage on the stream with the given handle."""


class Executor(Protocol):
    """A library that runs stages. The device's context is current in every call."""

    capturable: bool = True
    """Whether an `Enqueue` that has run once can be captured in a CUDA graph."""

    def scratch_bytes(self, stage: Stage) -> int:
        """Return how much working memory the lane must allocate for the stage."""
        return 0

    def bind(self, stage: Stage, batch: int, addresses: Mapping[str, int], scratch: int) -> Enqueue:
        """Tie the stage to one batch size and to its tensors' addresses, for good."""

    def describe(self) -> dict[str, str]: ...

    def close(self) -> None: ...


def waves(stages: Sequence[Stage]) -> list[list[Stage]]:
    """Group the stages so that each group reads only what earlier groups have made."""
    groups: list[list[Stage]] = []
    ready_at: dict[str, int] = {}
    for stage in stages:
        index = max((ready_at.get(spec.name, 0) for spec in stage.inputs), default=0)
        if index == len(groups):
            groups.append([])
        groups[index].append(stage)
        ready_at |= {spec.name: index + 1 for spec in stage.outputs}
    return groups


_CAPTURE_ATTEMPTS = 3

# A library that sets up may wait for the whole device, which would break another lane's capture.
setting_up = threading.RLock()


class Lane:
    """Buffers, streams and graphs for one thread at a time, which has the context current.

    A stage's output buffers are the next stage's inputs. The n-th stage of every wave has the n-th
    stream and the n-th scratch memory, so stages that share either never run together.
    """

    def __init__(self, owner: ExitStack, network: BundledNetwork, executor: Executor) -> None:
        self._executor = executor
        self._waves = waves(network.stages)
        self._streams: list[Stream] = []
        self._scratch: list[int] = []
        for branch in range(max(map(len, self._waves))):
            stages = [wave[branch] for wave in self._waves if branch < len(wave)]
            self._scratch.append(allocate(owner, max(map(executor.scratch_bytes, stages))))
            self._streams.append(Stream(owner))
        self.stream = self._streams[0]
        self.buffers: dict[str, Buffer] = {}
        """By tensor name. Tensors that are copied together share a buffer."""
        for specs in _copied_together(network.stages):
            buffer = Buffer(owner, specs, network.max_batch)
            self.buffers |= dict.fromkeys(buffer.packing.specs, buffer)
        self._clear(set(self.buffers.values()))
        self._bound: dict[tuple[str, int], Enqueue] = {}
        self._launches: dict[tuple[tuple[str, ...], int], Callable[[], None]] = {}
        owner.callback(self._bound.clear)

    def launcher(self, plan: Sequence[Stage], batch: int) -> Callable[[], None]:
        """Return a function that queues these stages on `stream`. This may clear their outputs."""
        written = [self.buffers[stage.outputs[0].name] for stage in plan]
        for buffer in written:
            buffer.holds = []
        key = (tuple(stage.name for stage in plan), batch)
        if key not in self._launches:
            with setting_up:
                self._launches[key] = self._prepare(*key)
            self._clear(written)  # Or the probe would pass with a graph that does nothing.
        return self._launches[key]

    def drain(self) -> None:
        for stream in self._streams:
            stream.synchronize()

    def _clear(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            self.stream.clear(buffer.pointer, buffer.size)

    def _prepare(self, names: tuple[str, ...], batch: int) -> Callable[[], None]:
        enqueue = partial(self._enqueue, names, batch)
        if not names or not self._executor.capturable:
            return enqueue
        enqueue()  # Libraries compile and plan in their first run, which cannot be captured.
        self.drain()
        for _ in range(_CAPTURE_ATTEMPTS):
            try:
                return self.stream.capture(enqueue)
            except BackendError as error:  # As when another thread waits for the whole device.
                failure = error
        log.warning("Batches of %d run more slowly, without a CUDA graph: %s", batch, failure)
        return enqueue

    def _enqueue(self, names: tuple[str, ...], batch: int) -> None:
        for wave in self._waves:
            branches = [(at, stage) for at, stage in enumerate(wave) if stage.name in names]
            sides = [self._streams[at] for at, _ in branches if at]
            for side in sides:
                side.wait_for(self.stream.handle)
            for at, stage in branches:
                self._bind(stage, batch, self._scratch[at])(self._streams[at].handle)
            for side in sides:
                self.stream.wait_for(side.handle)

    def _bind(self, stage: Stage, batch: int, scratch: int) -> Enqueue:
        if (stage.name, batch) not in self._bound:
            specs = stage.inputs + stage.outputs
            addresses = {
                spec.name: self.buffers[spec.name].address(spec.name, batch) for spec in specs
            }
            self._bound[stage.name, batch] = self._executor.bind(stage, batch, addresses, scratch)
        return self._bound[stage.name, batch]


def _copied_together(stages: Sequence[Stage]) -> Iterator[Sequence[TensorSpec]]:
    """Yield, for each stage, the inputs that no earlier one has used, and then its outputs."""
    seen: set[TensorSpec] = set()
    for stage in stages:
        if inputs := [spec for spec in stage.inputs if spec not in seen]:
            yield inputs
        yield stage.outputs
        seen.update(stage.inputs, stage.outputs)
