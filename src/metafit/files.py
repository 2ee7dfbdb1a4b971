"""Files and folders that appear whole or not at all."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from metafit.errors import InputError

# Even when it leads to an ordinary file, /dev/stdout is written to and never replaced.
_STREAM_FOLDERS = (Path("/dev"), Path("/dev/fd"))


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_atomically(path: Path, content: bytes) -> None:
    """Write `path` so that readers see the old content or the new, never a part."""
    if path.is_char_device() or path.is_fifo() or path.absolute().parent in _STREAM_FOLDERS:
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
def replacing_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty draft that takes `folder`'s place only if the block succeeds."""
    folder = folder.resolve()
    if folder.is_mount() or Path.cwd().is_relative_to(folder):
        kind = "a mount point" if folder.is_mount() else "the working folder"
        raise InputError(f"{folder} is {kind}, which cannot be replaced; name a folder in it")
    draft, previous = _hidden_sibling(folder, "partial"), _hidden_sibling(folder, "previous")
    with _blaming(folder):
        draft.mkdir(parents=True)
    _keep_permissions(folder, draft)
    try:
        yield draft
        if folder.exists():
            folder.rename(previous)
        draft.rename(folder)
    finally:
        if previous.exists() and not folder.exists():
            previous.rename(folder)
        for leftover in (draft, previous):
            shutil.rmtree(leftover, ignore_errors=True)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """An error would name the hidden draft or, on a full disk, no file at all."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def _keep_permissions(old: Path, new: Path) -> None:
    with suppress(OSError):  # there is no old one, or the file system has no permissions
        shutil.copymode(old, new)


def _hidden_sibling(path: Path, suffix: str) -> Path:
    return path.with_name(f".metafit-{secrets.token_hex(6)}.{suffix}")
