"""Ctrl-C and SIGTERM, arriving while TensorRT is inside one of our callbacks."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from small_graphs import built_layers, flow_level

pytestmark = pytest.mark.usefixtures("trt")


@pytest.fixture
def handle():
    """`handle(number, handler)`, for the length of a test."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield signal.signal
    for number, handler in before.items():
        signal.signal(number, handler)


def signal_once(monkeypatch, callback, number):
    from metafit.plugins.tensorrt.plugin import Plugin
    from metafit.plugins.tensorrt.reports import logger

    owner, pending = type(logger()) if callback == "log" else Plugin, [number]
    original = getattr(owner, callback)

    def signalling(self, *arguments):
        if pending and (callback != "log" or "Parsing node" in arguments[1]):
            signal.raise_signal(pending.pop())
        return original(self, *arguments)

    monkeypatch.setattr(owner, callback, signalling)


@pytest.mark.parametrize("callback", ["log", "get_capability_interface", "get_output_shapes"])
@pytest.mark.parametrize(
    ("number", "handler", "raised"),
    [
        (signal.SIGINT, signal.default_int_handler, KeyboardInterrupt),
        (signal.SIGTERM, lambda *_: sys.exit(143), SystemExit),
    ],
)
def test_an_interrupt_cancels_the_build_and_reaches_the_caller(
    builder, tmp_path, monkeypatch, caplog, capfd, handle, callback, number, handler, raised
):
    handle(number, handler)
    signal_once(monkeypatch, callback, number)
    with built_layers(caplog) as layers, pytest.raises(raised):
        builder().build(flow_level(tmp_path))
    assert not layers
    assert capfd.readouterr() == ("", "")
    assert signal.getsignal(number) is handler


def test_a_handler_that_raises_nothing_cancels_nothing(builder, tmp_path, monkeypatch, handle):
    seen = []
    handle(signal.SIGTERM, lambda number, _: seen.append(number))
    signal_once(monkeypatch, "log", signal.SIGTERM)
    assert builder().build(flow_level(tmp_path))
    assert seen == [signal.SIGTERM]


def test_other_threads_build_too(builder, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(builder().build, flow_level(tmp_path)).result()
