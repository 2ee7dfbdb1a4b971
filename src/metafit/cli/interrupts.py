"""Ctrl-C and SIGTERM as exceptions that libraries do not turn into other failures."""

import os
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ExtensionFileLoader
from types import FrameType

_LOADING = {ExtensionFileLoader.create_module.__code__, ExtensionFileLoader.exec_module.__code__}


@contextmanager
def interruptible() -> Iterator[None]:
    """End the block with KeyboardInterrupt on Ctrl-C, and with SystemExit(143) on SIGTERM.

    Both unwind, so that drafts are removed. An error that follows either is taken as its effect:
    Python 3.11, for one, makes a RuntimeError of an interrupt while it defines a dataclass.
    """
    raised: list[BaseException] = []

    def stop(number: int, frame: FrameType | None) -> None:
        if any(_loads_native_code(outer) for outer, _ in traceback.walk_stack(frame)):
            threading.Timer(0.02, os.kill, [os.getpid(), number]).start()
            return
        raised.append(KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number))
        raise raised[-1]

    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:  # as Ctrl-C is for a background job
                stack.callback(signal.signal, number, signal.signal(number, stop))
        try:
            yield
        except Exception:
            if raised:
                raise raised[0] from None
            raise


def _loads_native_code(frame: FrameType) -> bool:
    """An exception raised here is dropped, or aborts the process (PyTorch 2.13, ONNX 1.24)."""
    imports_torch = (
        frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "torch"
    )
    return imports_torch or frame.f_code in _LOADING
