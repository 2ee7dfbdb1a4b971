"""Streams and CUDA graphs. Each lives until its `owner` closes, and needs the context current."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from cuda.bindings import driver as cuda

from metafit.plugins.driver import call

DEFAULT_STREAM = 1
"""The legacy default stream, by the number that the driver and the array interface give it."""


class Stream:
    """A non-blocking stream: it never waits for, or holds up, another library's default stream."""

    def __init__(self, owner: ExitStack) -> None:
        self._stream = call(cuda.cuStreamCreate, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        owner.callback(cuda.cuStreamDestroy, self._stream)
        self.handle = int(self._stream)
        self._link = _event(owner, cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self._marks = [_event(owner, cuda.CUevent_flags.CU_EVENT_DEFAULT) for _ in range(2)]
        self._owner = owner

    def copy(self, target: int, source: int, size: int) -> None:
        call(cuda.cuMemcpyAsync, target, source, size, self._stream)

    def clear(self, target: int, size: int) -> None:
        call(cuda.cuMemsetD8Async, target, 0, size, self._stream)

    def wait_for(self, other: int) -> None:
        """Make later work wait for all that is queued on `other`. The host does not wait."""
        call(cuda.cuEventRecord, self._link, cuda.CUstream(other))
        call(cuda.cuStreamWaitEvent, self._stream, self._link, 0)

    def synchronize(self) -> None:
        call(cuda.cuStreamSynchronize, self._stream)

    def seconds(self, enqueue: Callable[[], None]) -> float:
        """Time, on the device, the work that `enqueue` puts on this stream."""
        start, end = self._marks
        call(cuda.cuEventRecord, start, self._stream)
        enqueue()
        call(cuda.cuEventRecord, end, self._stream)
        self.synchronize()
        return float(call(cuda.cuEventElapsedTime, start, end)) / 1000

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Capture what `enqueue` puts on this stream, and return a function that replays it."""
        # The other modes forbid allocating and freeing meanwhile: to every thread, or to this
        # one, where the garbage collector may do it for another library at any moment.
        relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        call(cuda.cuStreamBeginCapture, self._stream, relaxed)
        try:
            enqueue()
        except BaseException:
            status, graph = cuda.cuStreamEndCapture(self._stream)
            if status == cuda.CUresult.CUDA_SUCCESS:
                cuda.cuGraphDestroy(graph)
            raise
        graph = call(cuda.cuStreamEndCapture, self._stream)
        try:
            executable = call(cuda.cuGraphInstantiate, graph, 0)
        finally:
            cuda.cuGraphDestroy(graph)
        self._owner.callback(cuda.cuGraphExecDestroy, executable)

        def replay() -> None:
            call(cuda.cuGraphLaunch, executable, self._stream)

        return replay


def _event(owner: ExitStack, flags: Any) -> Any:
    event = call(cuda.cuEventCreate, flags)
    owner.callback(cuda.cuEventDestroy, event)
    return event
