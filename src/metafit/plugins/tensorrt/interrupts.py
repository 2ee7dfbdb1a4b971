"""Keeps Ctrl-C out of the Python code that TensorRT calls.

Python raises it wherever the main thread next runs, which during a call into TensorRT is the logger
or a plugin. The bindings drop it there: the build goes on, or a half-made plugin ruins the heap.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from metafit.plugins.tensorrt import library


@contextmanager
def holding_interrupts() -> Iterator[list[BaseException]]:
    """Signal handlers still run at once. What they raise is listed, and raised after the block."""
    held: list[BaseException] = []

    def hold(handler: Callable[..., Any], *arguments: Any) -> None:
        try:
            handler(*arguments)
        except BaseException as interrupt:
            held.append(interrupt)

    try:
        with ExitStack() as restore:
            for number in (signal.SIGINT, signal.SIGTERM):
                handler = signal.getsignal(number)
                if callable(handler) and threading.current_thread() is threading.main_thread():
                    restore.callback(signal.signal, number, handler)
                    signal.signal(number, partial(hold, handler))
            yield held
    finally:
        if held:
            raise held[0] from None


def cancelling_monitor(held: list[BaseException]) -> Any:
    """A builder's progress monitor, which ends the build at its next step after an interrupt."""

    class Monitor(library.loaded().IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, _phase: str, _parent: str | None, _steps: int) -> None: ...

        def phase_finish(self, _phase: str) -> None: ...

        def step_complete(self, _phase: str, _step: int) -> bool:
            return not held

    return Monitor()
