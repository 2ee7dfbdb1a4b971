"""Errors as a client gets them, and what is added to or logged of every answer."""

import json
import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

from fastapi import Request
from fastapi.encoders import jsonable_encoder
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from metafit.errors import AccuracyError, InputError

log = logging.getLogger(__name__)

MODEL_HEADER = "Metafit-Model"

_HANDSHAKES = {"websocket.accept": 101, "websocket.close": 403}


class Refusal(HTTPException):
    def __init__(self, status: int, code: str, detail: str, photo: str | None = None) -> None:
        super().__init__(status, detail, {"Retry-After": "1"} if status == 503 else None)
        self.code, self.photo = code, photo

    def body(self) -> dict[str, Any]:
        return {"detail": self.detail, "code": self.code, "photo": self.photo}

    @classmethod
    def of(cls, error: InputError | AccuracyError) -> "Refusal":
        """Convert an error, without its traceback, which would keep the photo alive in a cycle."""
        if isinstance(error, AccuracyError):
            return cls(500, error.code, str(error))
        return cls(422, error.code, str(error).replace(" (--mask)", ""), error.photo)


def bad_field(detail: str) -> Refusal:
    return Refusal(422, "bad_field", detail)


async def explain(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        request.state.code, detail = "bad_field", jsonable_encoder(error.errors())
        return JSONResponse({"detail": detail, "code": "bad_field", "photo": None}, 422)
    assert isinstance(error, HTTPException)
    if isinstance(error, Refusal):
        named = error
    else:
        named = Refusal(error.status_code, HTTPStatus(error.status_code).name.lower(), error.detail)
    request.state.code = named.code
    return JSONResponse(named.body(), error.status_code, error.headers)


class Accounting:
    """Middleware that names the model in each answer, turns a crash into a 500, and logs."""

    def __init__(self, app: ASGIApp, model_name: Callable[[], str], log_requests: bool) -> None:
        self._app, self._model_name, self._log_requests = app, model_name, log_requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        start, state, sent = time.perf_counter(), scope.setdefault("state", {}), dict[str, object]()

        async def named(message: Message) -> None:
            if message["type"] == "http.response.start":
                model = MutableHeaders(scope=message).setdefault(MODEL_HEADER, self._model_name())
                sent.update(status=message["status"], model=model)
            elif message["type"] in _HANDSHAKES and not sent:
                sent.update(status=_HANDSHAKES[message["type"]], model=self._model_name())
            await send(message)

        try:
            await self._app(scope, receive, named)
        except Exception:
            log.exception("a request failed")
            if not sent and scope["type"] == "http":
                refusal = Refusal(500, "internal_error", "the server failed; its log says how")
                await (await explain(Request(scope), refusal))(scope, receive, named)
        if self._log_requests:
            # The route and not the path, which may hold a person's id or a garment's name.
            line = {
                "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
                "method": scope.get("method", "GET")[:10],
                "route": getattr(scope.get("route"), "path", None),
                "code": state.get("code"),
                "ms": round(1000 * (time.perf_counter() - start), 1),
            }
            print(json.dumps(line | sent), flush=True)
        return None
