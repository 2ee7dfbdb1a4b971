"""An engine builder in a process of its own.

TensorRT calls back into Python while it builds and drops whatever is raised there, Ctrl-C
included; its bindings can also corrupt the heap. A child can simply be killed, or crash alone.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from metafit.backends import BackendName
from metafit.errors import BuildError, MetafitError
from metafit.extras import needs_extra
from metafit.files import sha256

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class ChildBuilder:
    """Stands for a `tensorrt.EngineBuilder` made with these arguments, until it is closed."""

    def __init__(self, backend: BackendName, **options: Any) -> None:
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # a terminal's Ctrl-C is for the parent alone
        )
        self._latest: dict[str, tuple[str, bytes]] = {}
        self._embeds_plugins = options.get("native_plugins") is not None
        self.gpu, self.libraries, self.can_run_here = self._ask((backend, options))

    def build(self, onnx_file: Path) -> bytes:
        """A graph that is the same as last time, as a trial's and its bundle's, is built once."""
        digest = sha256(onnx_file)
        if self._latest.get(onnx_file.name, ("",))[0] != digest:
            self._latest[onnx_file.name] = digest, self._ask(onnx_file.absolute())
        _, engine = self._latest[onnx_file.name]
        if self._embeds_plugins:
            from metafit.plugins.tensorrt import trust

            trust.note_built(engine)
        return engine

    def close(self) -> None:
        with suppress(BrokenPipeError), self._child:
            self._child.kill()

    def _ask(self, question: object) -> Any:
        assert self._child.stdin
        assert self._child.stdout
        try:
            _send(self._child.stdin, question)
            while isinstance(answer := pickle.load(self._child.stdout), logging.LogRecord):
                if (log := logging.getLogger(answer.name)).isEnabledFor(answer.levelno):
                    log.handle(answer)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as error:
            answer = BuildError(f"TensorRT's builder {_fate(self._child.wait())}")
            answer.__cause__ = error
        except BaseException as error:
            answer = error
        if isinstance(answer, BaseException):
            self.close()
            raise answer
        return answer


def serve() -> None:
    """The child: the first question makes the builder, and each later one is a file to build."""
    answers = _Answers(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # what a library prints must not get among the answers
    logging.getLogger("metafit").addHandler(answers)
    logging.getLogger("metafit").setLevel(logging.INFO)
    try:
        backend, options = pickle.load(sys.stdin.buffer)
        with needs_extra(backend):
            from metafit.engines.tensorrt.builder import EngineBuilder

            builder = EngineBuilder(backend, **options)
        answers.send((builder.gpu, builder.libraries, builder.can_run_here))
        while True:
            answers.send(builder.build(pickle.load(sys.stdin.buffer)))
    except EOFError:  # the parent has gone
        os._exit(0)
    except MetafitError as error:
        answers.send(error)
    except Exception as error:
        failure = BuildError(f"TensorRT's builder failed with {error!r}")
        failure.add_note(traceback.format_exc())
        answers.send(failure)


class _Answers(logging.Handler):
    """The child's end of the pipe, which carries its log records too."""

    def __init__(self, pipe: IO[bytes]) -> None:
        super().__init__()
        self._pipe, self._turn = pipe, threading.Lock()

    def send(self, answer: object) -> None:
        try:
            with self._turn:
                _send(self._pipe, answer)
        except BrokenPipeError:
            os._exit(0)

    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args, record.exc_info = record.getMessage(), None, None
        self.send(record)


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _fate(status: int) -> str:
    if status >= 0:
        return f"ended with status {status}"
    hint = ", as happens when memory runs out" if status == -signal.SIGKILL else ""
    return f"was ended by {signal.Signals(-status).name}{hint}"
