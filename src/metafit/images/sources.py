"""Opening whatever a caller gives as a photo, and naming it in errors."""

import inspect
import io
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from metafit.errors import InputError
from metafit.images.budget import MEMORY_LIMIT


class Array(Protocol):
    """A NumPy array, or a tensor on the CPU."""

    def __array__(self) -> NDArray[Any]: ...


ImageSource: TypeAlias = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Image.Image | Array
)

Content: TypeAlias = IO[bytes] | Image.Image | NDArray[Any]

_CHANNELS = (1, 3, 4)
_LONGEST_COPY = MEMORY_LIMIT // 4


_locks: list[threading.Lock] = []


def _renew_locks() -> None:
    _locks[:] = [threading.Lock() for _ in range(61)]  # a prime, as addresses are round numbers


_renew_locks()
if hasattr(os, "register_at_fork"):  # a child has none of the threads that held them
    os.register_at_fork(after_in_child=_renew_locks)


def lock_of(shared: object) -> threading.Lock:
    """Return the lock for a caller's file or unloaded image, which threads may share."""
    return _locks[id(shared) % len(_locks)]


@contextmanager
def blaming(role: str, source: ImageSource) -> Iterator[None]:
    """Prefix any error about reading `source` with its role and its file's name."""
    try:
        yield
    except InputError as error:
        code = "unreadable_photo" if error.code == "bad_input" else error.code
        raise InputError(f"{role}{_name(source)}: {error}", code, role.split()[0]) from error
    except MemoryError as error:
        cause = "this process has too little memory to read it" + (f" ({error})" * bool(error.args))
        message = f"{role}{_name(source)}: {cause}"
        raise InputError(message, "photo_too_large", role.split()[0]) from error


def _name(source: ImageSource) -> str:
    for name in (source, getattr(source, "name", None), getattr(source, "filename", None)):
        if isinstance(name, str | os.PathLike) and name:
            return f" {name}"
    return ""


@contextmanager
def opened(source: ImageSource) -> Iterator[Content]:
    """Open `source` as a seekable file that no other thread uses, or give its pixels."""
    with ExitStack() as stack:
        try:
            content = _content(source, stack)
        except InputError:
            raise
        except (OSError, ValueError, EOFError) as error:
            raise InputError(getattr(error, "strerror", None) or str(error)) from error
        yield content


def _content(source: ImageSource, stack: ExitStack) -> Content:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, str | os.PathLike):
        file = stack.enter_context(Path(source).open("rb"))  # noqa: SIM115
        file.peek()  # wait for slow storage now, since headers are read one at a time
        return file if file.seekable() else _copy(file)
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if hasattr(source, "read"):
        return _callers_file(source)
    if hasattr(source, "__array__"):
        return _pixels(source)
    raise InputError(
        "expected a path, bytes, an open binary file, a PIL image, or a uint8 array or tensor, "
        f"not {type(source).__name__}"
    )


def _callers_file(file: Any) -> IO[bytes]:
    """Copy an open file from its start: one that was just written or read stands at its end."""
    if inspect.iscoroutinefunction(file.read):
        raise InputError("it is an asynchronous file; give `await file.read()`")
    if getattr(file, "closed", False):
        raise InputError("the file is closed")
    if hasattr(file, "readable") and not file.readable():
        raise InputError('the file is not open for reading; open it with "rb"')
    if isinstance(file.read(0), str):
        raise InputError('the file is open as text; open it with "rb"')

    if isinstance(file, io.BytesIO):
        return io.BytesIO(file.getvalue())  # which copies nothing
    if not (hasattr(file, "seekable") and file.seekable()):
        return _copy(file)
    with lock_of(file):
        position = file.tell()
        try:
            file.seek(0)
            return _copy(file)
        finally:
            file.seek(position)


def _copy(stream: IO[bytes]) -> IO[bytes]:
    copy = io.BytesIO()
    while chunk := stream.read(1 << 20):
        if copy.tell() + copy.write(chunk) > _LONGEST_COPY:
            raise InputError(f"the file is over {_LONGEST_COPY // 10**6} MB; give its path")
    if not copy.tell():
        raise InputError("the file is empty, or is a stream that has been read already")
    return copy


def _pixels(source: Array) -> NDArray[Any]:
    """Convert an array to H×W or H×W×C, from any layout and type that is unambiguous."""
    try:
        array = given = np.asarray(source)
    except (TypeError, RuntimeError) as error:  # on a device, in a graph, or of a type NumPy lacks
        raise InputError(f"expected a uint8 tensor on the CPU ({error})") from error
    if array.ndim == 4:
        if len(array) != 1:
            raise InputError(f"expected one picture, not a batch of shape {given.shape}")
        array = array[0]
    if array.ndim == 3 and array.shape[2] not in _CHANNELS and len(array) in _CHANNELS:
        array = array.transpose(1, 2, 0)
    if array.shape[2:] == (1,):
        array = array[..., 0]
    if array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise InputError(
            "expected the shape H×W, H×W×C or C×H×W, with 1, 3 (RGB) or 4 (RGBA) channels, "
            f"not {given.shape}"
        )
    if array.dtype == np.uint8:
        return array
    if array.ndim == 2 and ((array == 0) | (array == 1)).all():  # a mask, as segmenters give it
        return array.astype(bool)
    raise InputError(
        f"expected uint8, not {array.dtype}, whose range could be 0 to 1, −1 to 1 or 0 to 255; "
        "scale it to 0 to 255 and convert it"
    )
