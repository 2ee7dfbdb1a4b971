"""Collecting the causes of TensorRT's failures: it returns None or False, and only logs why."""

import functools
import logging
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

from metafit.errors import BackendError
from metafit.plugins.tensorrt import library

log = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_HARMLESS = re.compile(r"Converting conv \w+ scales to fp32")  # Twice for each quantised layer.


@dataclass
class Messages:
    errors: list[str] = field(default_factory=list)
    """Logged errors. TensorRT recovers from some, so they explain a failure but prove none."""
    plugin_failures: list[str] = field(default_factory=list)
    layers: str = ""
    """The builder's list of the engine's layers."""

    @property
    def cause(self) -> str:
        return next(iter(self.plugin_failures + self.errors), "TensorRT gave no reason")


_open: dict[int, Messages] = {}


@contextmanager
def reporting(error_type: type[Exception] = BackendError) -> Iterator[Messages]:
    """Collect this thread's errors. If a plugin failed, raise, even if TensorRT went on."""
    thread = threading.get_ident()
    report = _open[thread] = Messages()
    try:
        yield report
    finally:
        del _open[thread]
    if report.plugin_failures:
        raise error_type(report.cause)


def reported(callback: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Record the exceptions of a plugin's method, which the bindings only print."""

    @functools.wraps(callback)
    def wrapper(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return callback(*arguments, **keywords)
        except BaseException as error:
            for report in _concerned():
                cause = one_line(str(error) or type(error).__name__)
                report.plugin_failures.append(f"a plugin failed in {callback.__name__}: {cause}")
            raise

    return wrapper


@functools.cache
def logger() -> Any:
    """Return the process's one logger; TensorRT keeps the first that it is given."""
    trt = library.loaded()

    class Logger(trt.ILogger):  # type: ignore[misc, name-defined]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                for report in _concerned():
                    report.errors.append(one_line(message))
            elif message.startswith("Layers:"):
                for report in _concerned():
                    report.layers += message + "\n"
            warning = severity == trt.ILogger.Severity.WARNING and not _HARMLESS.search(message)
            log.log(logging.WARNING if warning else logging.DEBUG, "TensorRT: %s", message)

    return Logger()


def one_line(message: str, limit: int = 400) -> str:
    """Shorten a message to one line, without its references to TensorRT's source files."""
    message = re.sub(r" ?In \w+ at /\S+:\d+ ?|^\[\w+\.cpp::\w+::\d+\] ", "", message)
    message = " ".join(message.split())
    return message if len(message) <= limit else message[: limit - 1] + "…"


def _concerned() -> list[Messages]:
    """Return this thread's report or, on one of TensorRT's own threads, all open reports."""
    own = _open.get(threading.get_ident())
    return [own] if own else list(_open.values())
