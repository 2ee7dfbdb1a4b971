"""Reading a try-on request, in memory only."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from fastapi import HTTPException, Request
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

UPLOAD_SECONDS = 60
SMALL_UPLOAD_BYTES = 2_000_000
LARGE_UPLOADS_BYTES = 192_000_000

_FILE = {"type": "string", "format": "binary"}
FIELDS = {
    "person": _FILE | {"description": "A photo of the person."},
    "garment": _FILE | {"description": "A photo of the garment. Give this or `garment_id`."},
    "mask": _FILE | {"description": "The garment's silhouette; found if left out."},
    "garment_id": {"type": "string", "description": "An id from `/garments`."},
    "format": {"type": "string", "enum": ["png", "jpeg", "webp"]},
}
OPENAPI_BODY = {
    "requestBody": {
        "required": True,
        "content": {
            "multipart/form-data": {
                "schema": {"type": "object", "required": ["person"], "properties": FIELDS}
            }
        },
    }
}


@dataclass(frozen=True)
class Upload:
    person: bytes
    garment: bytes | str
    """A photo, or a catalogue id."""
    mask: bytes | None
    format: str | None


async def read_upload(request: Request, max_bytes: int) -> Upload:
    files: dict[str, bytes] = {}
    texts: dict[str, str] = {}
    form = await _parse(request, max_bytes)
    try:
        for name, value in form.multi_items():
            # A misspelt `mask` must not quietly give a picture made without it.
            if name not in FIELDS:
                raise HTTPException(422, f"unknown field {name[:40]!r}; use {', '.join(FIELDS)}")
            if name in files or name in texts:
                raise HTTPException(422, f"{name} was given twice")
            # Browsers send a field that was left blank as empty text or a nameless empty file.
            if isinstance(value, str):
                texts |= {name: value} if value else {}
            elif value.filename or value.size:
                files[name] = await value.read()
    finally:
        await form.close()

    for name in texts.keys() & {"person", "garment", "mask"}:
        raise HTTPException(422, f"{name} must be an uploaded file; paths and URLs are not read")
    for name in files.keys() & {"garment_id", "format"}:
        raise HTTPException(422, f"{name} must be text, not a file")
    if "person" not in files:
        raise HTTPException(422, "person is missing")
    if ("garment" in files) == ("garment_id" in texts):
        raise HTTPException(422, "give either garment or garment_id")
    if "garment_id" in texts and "mask" in files:
        raise HTTPException(422, "a catalogue garment has its own mask")
    garment = files["garment"] if "garment" in files else texts["garment_id"]
    return Upload(files["person"], garment, files.get("mask"), texts.get("format"))


class _Room:
    """Large uploads wait here, in order and unread, so that together they take bounded memory."""

    def __init__(self) -> None:
        self._taken, self._door, self._freed = 0, asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def holding(self, size: int) -> AsyncIterator[None]:
        async with self._door:
            while self._taken and self._taken + size > LARGE_UPLOADS_BYTES:
                self._freed.clear()
                await self._freed.wait()
            self._taken += size
        try:
            yield
        finally:
            self._taken -= size
            self._freed.set()


async def _wait_for_room(request: Request, size: int) -> None:
    """It is held until the request has been answered, when FastAPI unwinds this stack."""
    state = request.app.state
    state.upload_room = getattr(state, "upload_room", None) or _Room()
    stack = request.scope["fastapi_middleware_astack"]
    await stack.enter_async_context(state.upload_room.holding(size))


class _Parser(MultiPartParser):
    """Starlette's own drops an unfinished last field without a word."""

    ended = False

    def on_end(self) -> None:
        self.ended = True


async def _parse(request: Request, max_bytes: int) -> FormData:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(415, "send the photos as multipart/form-data")
    too_large = HTTPException(413, f"the upload is over this server's {max_bytes / 1e6:g} MB")
    declared = int(request.headers.get("content-length", 0))
    chunked = not declared or "transfer-encoding" in request.headers
    if declared > max_bytes:
        raise too_large
    loop, deadline = asyncio.get_running_loop(), asyncio.timeout(UPLOAD_SECONDS)

    async def limited() -> AsyncGenerator[bytes, None]:
        received = 0
        async for chunk in request.stream():
            if (received := received + len(chunk)) > max_bytes:
                raise too_large
            if received - len(chunk) <= SMALL_UPLOAD_BYTES < received:
                deadline.reschedule(None)  # the wait is not the client's doing
                await _wait_for_room(request, max_bytes if chunked else declared)
                deadline.reschedule(loop.time() + UPLOAD_SECONDS)
            yield chunk

    parser = _Parser(request.headers, limited(), max_files=8, max_fields=8)
    parser.spool_max_size = max_bytes  # by default, a file over 1 MB goes to disk
    parser.max_part_size = max_bytes
    try:
        async with deadline:
            form = await parser.parse()
        if not parser.ended:
            await form.close()
            raise MultiPartException("its closing boundary is missing")
        return form
    except MultiPartException as error:
        raise HTTPException(400, f"the form cannot be read: {error.message}") from error
    except ClientDisconnect as error:
        raise HTTPException(400, "the upload was cut short") from error
    except TimeoutError as error:
        raise HTTPException(408, f"the upload took over {UPLOAD_SECONDS} seconds") from error
