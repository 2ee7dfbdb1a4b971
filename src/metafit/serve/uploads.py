"""Reading a request's form, in memory only, so that no slow client holds up another."""

import asyncio
import math
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from fastapi import Request
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from metafit.serve.refusals import Refusal, bad_field

UPLOAD_SECONDS, SILENT_SECONDS, WAITING_SECONDS = 60, 10, 15
SLOWEST_BYTES_PER_SECOND = 10_000
"""An upload that keeps up this rate may outlast UPLOAD_SECONDS, unless others wait for room."""
HURRIED_SECONDS = 3
"""The time that an upload gets once the server is stopping, or while others wait for room."""
FREE_BYTES, SHARED_BYTES = 250_000, 192_000_000

_FILE = {"type": "string", "format": "binary"}
_TEXT: dict[str, Any] = {"type": "string", "default": ""}  # or Swagger UI makes a value up
FIELDS: dict[str, dict[str, Any]] = {
    "person": _FILE | {"description": "A photo of the person."},
    "person_id": _TEXT | {"description": "Or, in its place, an id from `/people`."},
    "garment": _FILE | {"description": "A photo of the garment."},
    "garment_id": _TEXT | {"description": "Or, in its place, an id from `/garments`."},
    "mask": _FILE | {"description": "The garment's silhouette; found if left out."},
    "mode": _TEXT | {"description": "For PASTA-GAN++: full, upper or lower."},
    "format": _TEXT | {"enum": ["", "png", "jpeg", "webp"], "description": "Overrides Accept."},
    "id": _TEXT | {"description": "An id of your own: 32 to 64 random letters, digits, - or _."},
}
TRYON_FIELDS = ("person", "person_id", "garment", "garment_id", "mask", "mode", "format")
PERSON_FIELDS, GARMENT_FIELDS = ("person", "id"), ("garment", "mask", "mode")


def openapi_body(names: Collection[str]) -> dict[str, Any]:
    schema = {"type": "object", "properties": {name: FIELDS[name] for name in names}}
    return {
        "requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}
    }


@dataclass(eq=False)
class Upload:
    files: dict[str, bytes] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    received: int = 0
    is_in_the_way: bool = False
    deadline: asyncio.Timeout | None = None
    """Set while the server waits for the client's next bytes."""

    def file(self, name: str) -> bytes:
        if name not in self.files:
            raise bad_field(f"{name} is missing")
        return self.files[name]

    def file_or_id(self, name: str) -> bytes | str:
        if (name in self.files) == (f"{name}_id" in self.texts):
            missing = "" if name in self.files else f"{name} is missing; "
            raise bad_field(f"{missing}give either {name} or {name}_id")
        return self.files[name] if name in self.files else self.texts[f"{name}_id"]

    def cut_short(self, at: float) -> None:
        if self.deadline and not self.deadline.expired():
            self.deadline.reschedule(min(at, self.deadline.when() or at))


class Uploads:
    """The uploads in progress. They share a budget by bytes received, so a stall costs little."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._stopping_at = max_bytes, math.inf
        self._in_hand: dict[Upload, None] = {}

    @asynccontextmanager
    async def reading(self, request: Request, names: Collection[str]) -> AsyncIterator[Upload]:
        """Read a form. Its files count against the budget, and are dropped when the block ends."""
        self._in_hand[upload := Upload()] = None
        try:
            form = await self._parse(request, upload)
            try:
                await _sort(form, names, upload)
            finally:
                await form.close()
            yield upload
        finally:
            del self._in_hand[upload]
            upload.files.clear()

    def hurry(self) -> None:
        """Shorten every deadline, because the server is stopping."""
        self._stopping_at = asyncio.get_running_loop().time() + HURRIED_SECONDS
        for upload in self._in_hand:
            upload.cut_short(self._stopping_at)

    async def _parse(self, request: Request, upload: Upload) -> FormData:
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise Refusal(415, "bad_form", "send the photos as multipart/form-data")
        self._require_within(int(request.headers.get("content-length", 0)))
        parser = _Parser(request.headers, self._chunks(request, upload), max_files=8, max_fields=8)
        parser.spool_max_size = self._max_bytes  # by default, a file over 1 MB goes to disk
        parser.max_part_size = self._max_bytes
        try:
            form = await parser.parse()
            if not parser.ended:
                await form.close()
                raise MultiPartException("its closing boundary is missing")
            return form
        except MultiPartException as error:
            raise Refusal(400, "bad_form", f"the form cannot be read: {error.message}") from error
        except ClientDisconnect as error:
            raise Refusal(400, "bad_form", "the upload was cut short") from error
        except TimeoutError as error:
            refusal = Refusal(408, "upload_too_slow", "the upload stalled, or took too long")
            refusal.headers = {"Connection": "close"}
            raise refusal from error

    async def _chunks(self, request: Request, upload: Upload) -> AsyncGenerator[bytes, None]:
        now, stream = asyncio.get_running_loop().time, request.stream()
        spent = waited = 0.0
        while True:
            earned = 0 if upload.is_in_the_way else upload.received / SLOWEST_BYTES_PER_SECOND
            asked, left = now(), UPLOAD_SECONDS + earned - spent
            until = min(asked + min(left, SILENT_SECONDS), self._stopping_at)
            async with asyncio.timeout_at(until) as upload.deadline:
                chunk = await anext(stream, None)
            upload.deadline, spent = None, spent + now() - asked
            if chunk is None:
                return
            upload.received += len(chunk)
            self._require_within(upload.received)
            yield chunk
            while self._must_wait(upload):
                if (waited := waited + 0.05) > WAITING_SECONDS or now() > self._stopping_at:
                    raise Refusal(503, "busy", "too many large uploads are in hand; try again")
                for other in self._in_hand:
                    if other.received > FREE_BYTES:
                        other.is_in_the_way = True
                        other.cut_short(now() + HURRIED_SECONDS)
                await asyncio.sleep(0.05)

    def _must_wait(self, upload: Upload) -> bool:
        """Tell whether the budget is full. The oldest large upload goes on, to avoid deadlock."""
        if upload.received <= FREE_BYTES:
            return False
        large = [each for each in self._in_hand if each.received > FREE_BYTES]
        return upload is not large[0] and sum(each.received for each in large) > SHARED_BYTES

    def _require_within(self, size: int) -> None:
        if size > self._max_bytes:
            limit = f"{self._max_bytes / 1e6:g} MB"
            raise Refusal(413, "upload_too_large", f"the upload is over this server's {limit}")


class _Parser(MultiPartParser):
    """Notes whether the form ended. Starlette silently drops an unfinished last field."""

    ended = False

    def on_end(self) -> None:
        self.ended = True


async def _sort(form: FormData, names: Collection[str], upload: Upload) -> None:
    for name, value in form.multi_items():
        # A misspelt `mask` must not quietly give a picture made without it.
        if name not in names:
            raise bad_field(f"unknown field {name[:40]!r}; use {', '.join(names)}")
        if name in upload.files or name in upload.texts:
            raise bad_field(f"{name} was given twice")
        # Browsers send a field that was left blank as empty text or a nameless empty file.
        if not (value if isinstance(value, str) else value.filename or value.size):
            continue
        if isinstance(value, str) and "format" in FIELDS[name]:
            raise bad_field(f"{name} must be an uploaded file; paths and URLs are not read")
        if isinstance(value, str):
            upload.texts[name] = value
        elif "format" in FIELDS[name]:
            upload.files[name] = await value.read()
        else:
            raise bad_field(f"{name} must be text, not a file")
