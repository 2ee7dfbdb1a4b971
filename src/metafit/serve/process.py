"""The server as a process: its socket, its connections and its signals."""

import asyncio
import logging
import math
import queue
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame

from metafit.errors import InputError
from metafit.pipelines.tryon import TryOn
from metafit.serve.mirrors import MESSAGE_BYTES
from metafit.serve.service import Service
from metafit.serve.uploads import HURRIED_SECONDS

log = logging.getLogger(__name__)

HEADER_SECONDS = 10
_MOST_FILES, _SPARE_FILES = 16_384, 160

Hangups = queue.SimpleQueue[bool]


class _Connection(H11Protocol):
    """Adds time limits for sending headers and for reading an answer, which uvicorn lacks.

    Hypercorn 0.18 limits the first, but never frees a connection whose upload was refused unread.
    """

    most: ClassVar[float] = math.inf
    _waiting: ClassVar[dict["_Connection", object]] = {}
    """The connections that wait for a request, longest first, each with its previous request."""

    _timer: asyncio.TimerHandle
    _download: asyncio.TimerHandle | None = None
    _download_seconds: float = 60

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that any unread answer pauses writing
        self._await_request()
        # Rather than run out of files, which would fail every request that needs one.
        while len(self.connections) > self.most and not next(iter(self._waiting))._drop_if_idle():
            pass

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._await_request()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_watching()
        super().connection_lost(exc)

    def handle_websocket_upgrade(self, event: Any) -> None:
        self._stop_watching()
        super().handle_websocket_upgrade(event)

    def pause_writing(self) -> None:
        self._watch_download(self._download_seconds)
        super().pause_writing()

    def resume_writing(self) -> None:
        self._watch_download(None)
        super().resume_writing()

    def shutdown(self) -> None:
        self._download_seconds = HURRIED_SECONDS
        if self._download:
            self._watch_download(HURRIED_SECONDS)
        super().shutdown()

    def _stop_watching(self) -> None:
        self._timer.cancel()
        self._waiting.pop(self, None)
        self._watch_download(None)

    def _await_request(self) -> None:
        self._waiting.pop(self, None)
        self._waiting[self] = self.cycle
        self._timer = self.loop.call_later(HEADER_SECONDS, self._drop_if_idle)

    def _drop_if_idle(self) -> bool:
        if idle := self._waiting.pop(self, False) is self.cycle:
            self.transport.close()  # once what was answered has been read
        return idle

    def _watch_download(self, seconds: float | None) -> None:
        if self._download:
            self._download.cancel()
        self._download = self.loop.call_later(seconds, self.transport.abort) if seconds else None


class _WebSocket(WebSocketsSansIOProtocol):
    """Lets only two pictures be on their way, so that none grows old in a buffer of a slow link.

    A ping follows each picture. Its pong, which clients send unasked, shows that it has arrived.
    """

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._sent = self._arrived = 0
        self._ponged = asyncio.Event()

    async def send(self, message: Any) -> None:
        await super().send(message)
        if message.get("bytes"):
            self._sent += 1
            self.conn.send_ping(self._sent.to_bytes(8))
            self.transport.write(b"".join(self.conn.data_to_send()))
            while self._sent - self._arrived >= 2:
                self._ponged.clear()
                await self._ponged.wait()

    def handle_pong(self, event: Frame) -> None:
        self._arrived = max(self._arrived, int.from_bytes(event.data))
        self._ponged.set()

    def on_task_complete(self, task: asyncio.Task[None]) -> None:
        super().on_task_complete(task)
        # Closing would wait for ever on a client that does not read.
        self.loop.call_later(HURRIED_SECONDS, self.transport.abort)


class _Server(uvicorn.Server):
    def __init__(self, app: FastAPI) -> None:
        # Its access log would have people's ids, and its warnings a line for each bad request.
        config = uvicorn.Config(
            app,
            http=_Connection,
            ws=_WebSocket,
            ws_max_size=MESSAGE_BYTES,
            ws_ping_interval=None,  # A silent mirror is closed in any case.
            ws_per_message_deflate=False,
            loop="asyncio",
            backlog=16,
            log_level="error",
            access_log=False,
        )
        super().__init__(config)
        self._service: Service = app.state.service

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(socket.SOMAXCONN)  # asyncio's backlog is also what it accepts at once

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.uploads.hurry()
        await super().shutdown(sockets)


@contextmanager
def hearing_hangups() -> Iterator[Hangups]:
    """Queue each SIGHUP. Enter this before the first load, when one would otherwise kill."""
    hangups = Hangups()
    if sys.platform == "win32":
        yield hangups
        return
    before = signal.signal(signal.SIGHUP, lambda *_: hangups.put(True))
    try:
        yield hangups
    finally:
        signal.signal(signal.SIGHUP, before)


def serve(app: FastAPI, host: str, port: int, hangups: Hangups, load: Callable[[], TryOn]) -> None:
    """Serve until SIGTERM or Ctrl-C, then answer what was accepted and return."""
    family, models = socket.AF_INET6 if ":" in host else socket.AF_INET, app.state.service.models
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host} port {port}: {error}") from error
    _Connection.most = _allow_more_files() - _SPARE_FILES
    server = _Server(app)
    # The form parser would log a line for every bad upload, with bytes out of it.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    # uvicorn raises the signal again once it has drained, which by default would kill us.
    signal.signal(signal.SIGTERM, server.handle_exit)
    # Accepted sockets inherit this; without it, a response's body can wait 40 ms behind its head.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def reload_on_request() -> None:
        while hangups.get() and not server.should_exit:
            if hangups.empty():  # One load serves all the signals that came before it.
                models.reload(load)

    reloader = threading.Thread(target=reload_on_request, name="metafit-reloader")
    reloader.start()
    shown = f"[{host}]" if family == socket.AF_INET6 else host
    log.info("serving on http://%s:%d", shown, listener.getsockname()[1])
    try:
        with listener:
            server.run([listener])
    finally:
        hangups.put(False)
        reloader.join()
        models.current.model.close()


def _allow_more_files() -> float:
    """Raise the limit on open files, usually 1,024, and return it. A connection is a file."""
    if sys.platform == "win32":
        return math.inf
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = _MOST_FILES if hard < 0 else min(hard, _MOST_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _MOST_FILES)
