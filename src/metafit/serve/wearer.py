"""One mirror's stream: JPEG frames and garments in, pixels out, across reloads of the model."""

import io
import threading
from typing import NamedTuple

import msgspec
from PIL.JpegImagePlugin import JpegImageFile

from metafit.errors import BundleError, InputError
from metafit.images.decode import Pixels
from metafit.images.inputs import read_photo
from metafit.images.sources import blaming
from metafit.pipelines.streams.stream import Stream
from metafit.serve.models import Loaded
from metafit.serve.refusals import Refusal, bad_field
from metafit.serve.service import Service
from metafit.serve.uploads import Upload

FRAME_BYTES, FRAME_SIDE = 2_000_000, 1920


class Reflection(NamedTuple):
    pixels: Pixels
    garment_id: str | None
    opacity: float
    problem: dict[str, str] | None


class Reloaded(Exception):
    """A new model is in service, and cannot go on with this mirror."""


class _Choice(msgspec.Struct, forbid_unknown_fields=True):
    garment_id: str | None = None
    garment: bytes | None = None
    mask: bytes | None = None


class Wearer:
    """Holds a model only during a call, so that an open mirror never delays a reload."""

    def __init__(self, service: Service) -> None:
        self._service, self._lock = service, threading.Lock()
        self._stream: Stream | None = None
        self._loaded: Loaded | None = None
        self._choice = Upload()

    def change(self, message: str) -> str | None:
        """Put on the garment that a client's JSON names, and return its id if it has one."""
        choice = _parsed(message)
        with self._lock, self._service.models.using() as loaded:
            self._wear(loaded, choice)
        return choice.texts.get("garment_id")

    def dress(self, jpeg: bytes, seconds: float) -> Reflection:
        frame = _decoded(jpeg)
        with self._lock, self._service.models.using() as loaded:
            if self._stream is None:
                raise bad_field("send a garment before the first frame")
            if loaded is not self._loaded:
                try:
                    self._wear(loaded, self._choice)
                except (InputError, Refusal):
                    raise Reloaded from None
            pixels, problem = self._stream(frame, seconds), self._stream.problem
            told = {"code": problem.code, "detail": str(problem)} if problem else None
            garment_id = self._choice.texts.get("garment_id")
            return Reflection(pixels, garment_id, self._stream.opacity, told)

    def close(self) -> None:
        """Wait for any call in progress, then forget the person."""
        with self._lock:
            if self._stream:
                self._stream.close()

    def _wear(self, loaded: Loaded, choice: Upload) -> None:
        garment = self._service.garment(loaded, choice)
        if self._stream and loaded is self._loaded:
            self._stream.change(garment)
        else:
            try:
                self._stream, self._loaded = loaded.model.stream(garment), loaded
            except BundleError:
                raise Reloaded from None
        self._choice = choice


def _parsed(message: str) -> Upload:
    try:
        fields = msgspec.structs.asdict(msgspec.json.decode(message, type=_Choice))
    except msgspec.DecodeError as error:
        raise bad_field(f"the message cannot be read: {str(error)[:200]}") from None
    files = {name: value for name, value in fields.items() if isinstance(value, bytes)}
    return Upload(files, {name: value for name, value in fields.items() if isinstance(value, str)})


def _decoded(jpeg: bytes) -> Pixels:
    try:
        side = max(JpegImageFile(io.BytesIO(jpeg)).size)
    except (SyntaxError, OSError, ValueError):
        raise Refusal(422, "unreadable_photo", "a frame must be a JPEG", "person") from None
    if len(jpeg) > FRAME_BYTES or side > FRAME_SIDE:
        detail = f"a frame may have {FRAME_BYTES // 10**6} MB, and {FRAME_SIDE} pixels a side"
        raise Refusal(413, "frame_too_large", detail, "person")
    with blaming("person frame", jpeg):
        return read_photo(jpeg, side).pixels
