"""Whatever a caller gives as a photo → a binary file or a Pillow image, and a name for it."""

import inspect
import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from metafit.errors import InputError


class Array(Protocol):
    """NumPy's own, or a tensor on the CPU."""

    def __array__(self) -> NDArray[Any]: ...


ImageSource: TypeAlias = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Image.Image | Array
)

_CHANNELS = (1, 3, 4)
_callers_files = threading.Lock()  # threads may share one, and with it its position


@contextmanager
def blaming(role: str, source: ImageSource) -> Iterator[None]:
    """Put what was being read, and its file's name, in front of any complaint about it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{role}{_name(source)}: {error}") from error


def _name(source: ImageSource) -> str:
    for name in (source, getattr(source, "name", None), getattr(source, "filename", None)):
        if isinstance(name, str | os.PathLike) and name:
            return f" {name}"
    return ""


@contextmanager
def opened(source: ImageSource) -> Iterator[IO[bytes] | Image.Image]:
    """A file that is ours alone to read, or an image that may be the caller's."""
    if isinstance(source, Image.Image):
        yield source
    elif isinstance(source, str | os.PathLike):
        with Path(source).open("rb") as file:
            yield file
    elif isinstance(source, bytes | bytearray | memoryview):
        yield io.BytesIO(source)
    elif hasattr(source, "read"):
        yield io.BytesIO(_content(source))
    elif hasattr(source, "__array__"):
        yield Image.fromarray(_pixels(source))
    else:
        raise InputError(
            "expected a path, bytes, an open binary file, a PIL image, or a uint8 array or tensor, "
            f"not {type(source).__name__}"
        )


def _content(file: Any) -> bytes:
    """All of it, wherever it stands: one that was just written or read stands at its end."""
    if inspect.iscoroutinefunction(file.read):
        raise InputError("it is an asynchronous file; give `await file.read()`")
    if getattr(file, "closed", False):
        raise InputError("the file is closed")
    if hasattr(file, "readable") and not file.readable():
        raise InputError('the file is not open for reading; open it with "rb"')
    if isinstance(file.read(0), str):
        raise InputError('the file is open as text; open it with "rb"')

    if hasattr(file, "seekable") and file.seekable():
        with _callers_files:
            position = file.tell()
            file.seek(0)
            content = file.read()
            file.seek(position)
    elif (content := file.read()) == b"":
        raise InputError("the stream is empty or has been read; to use it twice, give its bytes")
    return bytes(content)


def _pixels(source: Array) -> NDArray[Any]:
    """H×W or H×W×C, from any layout and type that can mean only one picture."""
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
