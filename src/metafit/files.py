"""Records as JSON, and files and folders that appear whole or not at all."""

import dataclasses
import hashlib
import json
import os
import re
import secrets
import shutil
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from metafit.errors import InputError

# /dev/stdin and /dev/stdout are streams even when they lead to ordinary files.
_STREAM_FOLDERS = (Path("/dev"), Path("/dev/fd"))
_DRAFTS = f".metafit-{'[0-9a-f]' * 12}.partial"
_LARGEST_OUTPUT = 10**8  # bytes; a larger file is no report or sheet, and is not read

Record = TypeVar("Record")


def to_json(record: object, indent: int | None = 2) -> bytes:
    """Encode plain data or dataclasses as JSON. NaN and infinity become null."""
    text = json.dumps(record, default=dataclasses.asdict)
    return (
        json.dumps(json.loads(text, parse_constant=lambda _: None), indent=indent) + "\n"
    ).encode()


def from_json(kind: type[Record], parsed: object) -> Record:
    """Convert parsed JSON to `kind`, or raise a ValueError that names the wrong field."""
    import msgspec  # late: the GPU report runs where only PyTorch and NumPy are installed

    return msgspec.convert(parsed, kind)


def sha256(path: Path) -> str:
    """Hash a file's content, and return the hexadecimal digits."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_stream(path: Path) -> bool:
    """Tell whether `path` is a pipe or a device, which cannot be read twice or replaced."""
    return path.is_char_device() or path.is_fifo() or path.absolute().parent in _STREAM_FOLDERS


def check_replaceable(path: Path, kind: str, mark: bytes) -> None:
    """Raise InputError if writing `path` would destroy anything but an earlier output.

    `mark` is a regular expression that is found in every output of this `kind`.
    """
    file = Path(os.path.realpath(path))  # new/../a is a, once new/ has been made
    if file.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if is_stream(path) or not file.exists() or not (size := file.stat().st_size):
        return
    if size > _LARGEST_OUTPUT or not re.search(mark, file.read_bytes()):
        raise InputError(f"{path} exists and is not an earlier {kind}; move it, or write elsewhere")


def write_atomically(path: Path, content: bytes) -> None:
    """Write `path` so that readers see the old content or the new, never a part."""
    if is_stream(path):
        with path.open("ab") as file:
            file.write(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _hidden_sibling(path, "partial")
    with _blaming(path):
        try:
            with draft.open("xb") as file:
                _keep_permissions(path, draft)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yield the name of a draft that takes `path`'s place only if the block succeeds."""
    with _draft_beside(path) as folder, _blaming(path):
        with _no_signal_lost():
            yield (draft := folder / "draft")
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        _keep_permissions(path, draft)
        draft.replace(path)


@contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty draft that takes `folder`'s place only if the block succeeds."""
    folder = folder.resolve()
    if folder.is_mount() or Path.cwd().is_relative_to(folder):
        kind = "a mount point" if folder.is_mount() else "the working folder"
        raise InputError(f"{folder} is {kind}, which cannot be replaced; name a folder in it")
    previous = _hidden_sibling(folder, "previous")
    with _draft_beside(folder) as draft:
        _keep_permissions(folder, draft)
        try:
            with _no_signal_lost():
                yield draft
            if folder.exists():
                folder.rename(previous)
            draft.rename(folder)
        finally:
            # Only drafts are ever deleted, so the old folder survives a kill between the renames.
            if previous.exists():
                previous.rename(draft if folder.exists() else folder)


@contextmanager
def _draft_beside(folder: Path) -> Iterator[Path]:
    """Make a hidden folder, locked while in use, and delete those that dead processes left."""
    for stale in filter(Path.is_dir, folder.parent.glob(_DRAFTS)):
        with suppress(OSError), _locked(stale, wait=False):
            shutil.rmtree(stale)
    with ExitStack() as stack:
        while True:  # another process may delete it before it is locked
            draft = _hidden_sibling(folder, "partial")
            with _blaming(folder):
                draft.mkdir(parents=True)
            with suppress(OSError):  # without locks, no process deletes drafts either
                stack.enter_context(_locked(draft, wait=True))
            if draft.exists():
                break
        stack.callback(shutil.rmtree, draft, ignore_errors=True)
        yield draft


@contextmanager
def _locked(folder: Path, *, wait: bool) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        import fcntl  # Windows has none, and has refused the line above

        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _no_signal_lost() -> Iterator[None]:
    """Raise again what Ctrl-C or SIGTERM raised in the block, if some callback dropped it."""
    raised: list[BaseException] = []
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def remember(handler: Callable[..., object], *arguments: object) -> None:
        try:
            handler(*arguments)
        except BaseException as error:
            raised.append(error)
            raise

    with ExitStack() as stack:
        for number, handler in handlers.items():
            if callable(handler) and threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, number, handler)
                signal.signal(number, partial(remember, handler))
        yield
    if raised:
        raise raised[0]


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Name `path` in an OSError, which would name the hidden draft or no file at all."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def _keep_permissions(old: Path, new: Path) -> None:
    with suppress(OSError):  # there is no old one, or the file system has no permissions
        shutil.copymode(old, new)


def _hidden_sibling(path: Path, suffix: str) -> Path:
    return path.with_name(f".metafit-{secrets.token_hex(6)}.{suffix}")
