"""Photo files read into memory, so that the bytes that are hashed are those that are decoded."""

import hashlib
import io
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

from metafit.errors import InputError
from metafit.files import is_stream
from metafit.images.sources import blaming

_LARGEST_FILE = 10**9  # bytes; more than any photo that can be decoded
_LARGE_FILE = 30 * 10**6
_one_large_file = threading.RLock()  # otherwise every decoding thread could hold one


class PhotoFile(io.BytesIO):
    """A file's content and its hash. Error messages call it by its `name`."""

    def __init__(self, path: Path, content: bytes) -> None:
        super().__init__(content)
        self.name, self.hash = str(path), hashlib.sha256(content).hexdigest()


class PhotoReader:
    """Reads a run's photos. A pipe can be read only once, so its content is kept for the run."""

    def __init__(self, photos: Iterable[Path] = ()) -> None:
        self.piped: dict[Path, bytes] = {}
        for path in filter(is_stream, photos):
            with blaming("photo", path), ExitStack() as stack:
                self.piped[path] = _read(path, stack)

    @contextmanager
    def open(self, path: Path, role: str = "photo") -> Iterator[PhotoFile]:
        """Read a file for the length of the block, or raise an InputError that names `role`."""
        with ExitStack() as stack:
            with blaming(role, path):
                content = self.piped[path] if path in self.piped else _read(path, stack)
            yield PhotoFile(path, content)

    def hash(self, path: Path) -> str:
        """Return the hash of a file's content, or "" if it cannot be read."""
        try:
            with self.open(path) as file:
                return file.hash
        except InputError:
            return ""


def _read(path: Path, stack: ExitStack) -> bytes:
    try:
        size = _LARGEST_FILE if is_stream(path) else path.stat().st_size
        if size > _LARGE_FILE:
            stack.enter_context(_one_large_file)
        with path.open("rb") as file:
            # A pipe has no size, and `read(n)` would reserve all of n.
            step = _LARGE_FILE if is_stream(path) else size + 1
            parts = islice(iter(partial(file.read, step), b""), _LARGEST_FILE // step + 1)
            if size <= _LARGEST_FILE and len(content := b"".join(parts)) < _LARGEST_FILE:
                return content
    except OSError as error:
        raise InputError(error.strerror or str(error)) from error
    raise InputError(f"the file is over {_LARGEST_FILE // 10**6} MB", "photo_too_large")
