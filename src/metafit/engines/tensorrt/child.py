"""An engine builder in a process of its own.

TensorRT calls back into Python while it builds and drops whatever is raised there, Ctrl-C
included; its bindings can also corrupt the heap. A child can simply be killed, or crash alone.
"""

import logging
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from metafit.backends import BackendName
from metafit.errors import BuildError, MetafitError
from metafit.extras import needs_extra
from metafit.files import sha256
from metafit.plugins.tensorrt import trust

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class ChildBuilder:
    """Runs an `EngineBuilder` with these arguments in a child process, until it is closed."""

    def __init__(self, backend: BackendName, **options: Any) -> None:
        # multiprocessing.Process would run the user's script again, or fork a process with CUDA.
        self._pipe, their_end = Pipe()
        with their_end:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *sys.path],
                stdin=their_end.fileno(),
                stdout=2,  # what a library prints is no part of a command's output
                start_new_session=True,  # a terminal's Ctrl-C is for the parent alone
            )
        self._engines: dict[str, tuple[str, bytes]] = {}
        self.gpu, self.libraries, self.can_run_here = self._request((backend, options))

    def build(self, onnx_file: Path) -> bytes:
        """Build an engine, or reuse the last one of that name if its graph has not changed."""
        digest = sha256(onnx_file)
        if self._engines.get(onnx_file.name, ("",))[0] != digest:
            self._engines[onnx_file.name] = digest, self._request(onnx_file.absolute())
        _, engine = self._engines[onnx_file.name]
        trust.note_built(engine)
        return engine

    def close(self) -> None:
        self._child.kill()
        self._child.wait()
        self._pipe.close()

    def _request(self, request: object) -> Any:
        try:
            self._pipe.send(request)
            while isinstance(reply := self._pipe.recv(), logging.LogRecord):
                logging.getLogger(reply.name).log(reply.levelno, "%s", reply.message)
        except (EOFError, ConnectionError):
            reply = BuildError(f"TensorRT's builder {_describe_exit(self._child.wait())}")
        except BaseException as interrupt:
            reply = interrupt
        if isinstance(reply, BaseException):
            self.close()
            raise reply
        return reply


def serve() -> None:
    """Run the child: the first request makes the builder, and each later one names a file."""
    pipe, log = Connection(sys.stdin.fileno()), logging.getLogger("metafit")
    log.addHandler(QueueHandler(SimpleNamespace(put_nowait=pipe.send)))
    log.setLevel(logging.INFO)
    with suppress(ConnectionError):  # the parent has gone
        try:
            backend, options = pipe.recv()
            with needs_extra(backend):
                from metafit.engines.tensorrt.builder import EngineBuilder

                builder = EngineBuilder(backend, **options)
            pipe.send((builder.gpu, builder.libraries, builder.can_run_here))
            while True:
                pipe.send(builder.build(pipe.recv()))
        except MetafitError as error:
            pipe.send(error)
        except Exception as error:
            failure = BuildError(f"TensorRT's builder failed with {error!r}")
            failure.add_note(traceback.format_exc())
            pipe.send(failure)


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"ended with status {status}"
    hint = ", as happens when memory runs out" if status == -signal.SIGKILL else ""
    return f"was ended by {signal.Signals(-status).name}{hint}"
