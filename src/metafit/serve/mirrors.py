"""Live mirrors over WebSockets. docs/server.md describes the messages.

Between receiving, dressing and sending, a frame waits in a place for one, where a newer frame
replaces it. So whichever step is slow, the rate falls and no delay builds.
"""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from fastapi import WebSocket, WebSocketDisconnect, status
from starlette.datastructures import Headers

from metafit.machine import pool_threads
from metafit.serve.pictures import encode
from metafit.serve.refusals import Refusal
from metafit.serve.service import Service, run_on
from metafit.serve.wearer import Reflection, Reloaded, Wearer

log = logging.getLogger(__name__)

IDLE_SECONDS = 30
MESSAGE_BYTES = 8_000_000

_QUALITY = 85
_CLOSE_CODES = {
    "busy": status.WS_1013_TRY_AGAIN_LATER,
    "restarting": status.WS_1012_SERVICE_RESTART,
    "internal_error": status.WS_1011_INTERNAL_ERROR,
}


class _Frame(NamedTuple):
    number: int
    arrived: float
    jpeg: bytes


class Mirrors:
    """Admits mirrors, and shares the cores between them and the photos."""

    def __init__(self, service: Service, origins: Collection[str]) -> None:
        self.service, self._origins = service, origins
        self._cores, self._beside_photos = asyncio.Semaphore(pool_threads()), asyncio.Lock()
        # Each mirror dresses one frame while it encodes the one before.
        self.threads = ThreadPoolExecutor(max(1, 2 * service.limits.mirrors), "metafit-mirror")

    @property
    def most(self) -> int:
        """How many mirrors may be open: none if the model in service cannot stream."""
        return self.service.limits.mirrors if self.service.models.current.model.can_stream else 0

    async def serve(self, socket: WebSocket) -> None:
        """Answer a client until it leaves, or tell it why not."""
        ending = "closed"
        with suppress(WebSocketDisconnect, TimeoutError):
            if not self._allows(socket.headers):
                ending = "bad_origin"
                await socket.close()  # before accepting, which makes it a 403
            else:
                await socket.accept()
                if refusal := await self._attend(socket):
                    ending = refusal.code
                    async with asyncio.timeout(IDLE_SECONDS):
                        await socket.send_json(refusal.body())
                        await socket.close(_CLOSE_CODES.get(ending, status.WS_1000_NORMAL_CLOSURE))
        socket.state.code = ending
        self.service.metrics.mirrors_ended.labels(ending).inc()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Wait in line for a core. While photos are in hand, all mirrors share one."""
        async with self._cores, self._beside_photos if self.service.in_flight else nullcontext():
            yield

    def _allows(self, headers: Headers) -> bool:
        """Check the origin here, since browsers apply no CORS to a WebSocket."""
        origin = headers.get("origin", "").lower()
        if not origin or origin in self._origins or "*" in self._origins:
            return True
        hosts = {headers.get(name, "").lower() for name in ("host", "x-forwarded-host")} - {""}
        with suppress(ValueError):
            return urlsplit(origin).netloc in hosts
        return False

    async def _attend(self, socket: WebSocket) -> Refusal | None:
        if not self.most:
            detail = "mirrors need a bundle for tops with pose networks, and --mirrors above 0"
            return Refusal(404, "no_mirror", detail)
        if self.service.open_mirrors >= self.most:
            return Refusal(503, "busy", f"all {self.most} mirrors are in use; try again")
        self.service.open_mirrors += 1
        wearer = Wearer(self.service)
        try:
            await _Mirror(socket, wearer, self).run()
        except TimeoutError:
            return Refusal(408, "idle", f"nothing came for {IDLE_SECONDS} seconds")
        except Reloaded:
            return Refusal(503, "restarting", "the model has changed; connect again")
        except WebSocketDisconnect:
            pass
        except Exception:
            log.exception("a mirror failed")
            return Refusal(500, "internal_error", "the server failed; its log says how")
        finally:
            await asyncio.to_thread(wearer.close)
            self.service.open_mirrors -= 1
        return None


class _Mirror:
    """One client's three steps, which run side by side."""

    def __init__(self, socket: WebSocket, wearer: Wearer, mirrors: Mirrors) -> None:
        self._socket, self._wearer, self._mirrors = socket, wearer, mirrors
        self._metrics = mirrors.service.metrics
        self._has_come, self._is_dressed = asyncio.Event(), asyncio.Event()
        self._change: tuple[int, str] | None = None
        self._frame: _Frame | None = None
        self._dressed: tuple[_Frame, Reflection] | None = None

    async def run(self) -> None:
        """Go on until a step ends, and raise what it raised."""
        steps = [asyncio.create_task(step()) for step in (self._receive, self._dress, self._send)]
        try:
            await next(asyncio.as_completed(steps))
        finally:
            for step in steps:
                step.cancel()
            await asyncio.gather(*steps, return_exceptions=True)
            self._change = self._frame = self._dressed = None

    async def _receive(self) -> None:
        frames = changes = 0
        while True:
            async with asyncio.timeout(IDLE_SECONDS):
                message = await self._socket.receive()
            if message["type"] == "websocket.disconnect":
                return
            if (jpeg := message.get("bytes")) is None:
                self._change = (changes := changes + 1), message["text"]
            else:
                self._count("dropped", self._frame is not None)
                self._frame = _Frame(frames := frames + 1, time.perf_counter(), jpeg)
            self._has_come.set()

    async def _dress(self) -> None:
        while await self._has_come.wait():
            # The frame is taken only once it has a thread, so that it is the newest by then.
            async with self._mirrors.turn():
                answer = await (self._change_garment() if self._change else self._dress_frame())
            if not (self._change or self._frame):
                self._has_come.clear()
            if answer:
                await self._socket.send_json(answer)

    async def _change_garment(self) -> dict[str, Any]:
        assert self._change
        (number, text), self._change = self._change, None
        try:
            garment_id = await run_on(self._mirrors.threads, partial(self._wearer.change, text))
        except Refusal as refusal:
            return {"change": number} | refusal.body()
        return {"change": number, "garment_id": garment_id}

    async def _dress_frame(self) -> dict[str, Any] | None:
        assert self._frame
        frame, self._frame = self._frame, None
        work = partial(self._wearer.dress, frame.jpeg, frame.arrived)
        try:
            reflection = await run_on(self._mirrors.threads, work)
        except Refusal as refusal:
            self._count("refused")
            return {"frame": frame.number} | refusal.body()
        self._count("dropped", self._dressed is not None)
        self._dressed = frame, reflection
        self._is_dressed.set()
        return None

    async def _send(self) -> None:
        while await self._is_dressed.wait():
            self._is_dressed.clear()
            assert self._dressed
            (frame, reflection), self._dressed = self._dressed, None
            message = await run_on(self._mirrors.threads, partial(_message, frame, reflection))
            self._count("plain" if reflection.problem else "dressed")
            self._metrics.frame_seconds.observe(time.perf_counter() - frame.arrived)
            await self._socket.send_bytes(message)

    def _count(self, outcome: str, frames: int = 1) -> None:
        self._metrics.frames.labels(outcome).inc(frames)


def _message(frame: _Frame, reflection: Reflection) -> bytes:
    head = {
        "frame": frame.number,
        "garment_id": reflection.garment_id,
        "opacity": round(reflection.opacity, 3),
        "problem": reflection.problem,
    }
    return json.dumps(head).encode() + b"\n" + encode(reflection.pixels, "jpeg", _QUALITY)
