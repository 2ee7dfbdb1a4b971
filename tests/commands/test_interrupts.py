"""An interrupt ends a command as an interrupt, wherever it lands."""

import signal
import subprocess
import sys
import time

import pytest

from metafit.cli.interrupts import interruptible

# Sends Ctrl-C from within the first enum that ONNX's C++ defines as it loads.
WHILE_ONNX_LOADS = """
import signal, sys, time, traceback
from metafit.cli.interrupts import interruptible

def send(frame, event, _):
    if event == "call" and frame.f_code.co_name == "_create_":
        names = (outer.f_locals.get("name") for outer, _ in traceback.walk_stack(frame))
        if "onnx.onnx_cpp2py_export" in names:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with interruptible():
        sys.setprofile(send)
        import onnx
        time.sleep(20)
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.fixture(autouse=True)
def _ctrl_c_is_not_ignored():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_an_error_that_a_library_makes_of_it_is_undone(number, ending):
    def library():
        try:
            signal.raise_signal(number)
        except BaseException:
            raise ImportError from None

    with pytest.raises(ending), interruptible():
        library()
    with pytest.raises(ZeroDivisionError), interruptible():
        divmod(1, 0)


def test_it_waits_until_pytorch_is_imported():
    module = {"__name__": "torch", "signal": signal}

    def command():
        exec("signal.raise_signal(signal.SIGINT); imported = True", module)
        time.sleep(20)

    with pytest.raises(KeyboardInterrupt), interruptible():
        command()
    assert module["imported"]


def test_it_does_not_abort_an_extension_that_is_loading():
    assert subprocess.run([sys.executable, "-c", WHILE_ONNX_LOADS]).returncode == 130
