"""Files and folders that appear whole or not at all."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from metafit.errors import InputError


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_atomically(path: Path, content: bytes) -> None:
    """Write `path` so that readers see the old content or the new, never a part."""
    if path.is_char_device() or path.is_fifo():  # such as /dev/stdout, which must not be replaced
        path.write_bytes(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _hidden_sibling(path, "partial")
    try:
        with draft.open("xb") as file:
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
    if folder.is_mount():
        raise InputError(
            f"{folder} is a mount point, which cannot be replaced; name a folder in it"
        )
    draft, previous = _hidden_sibling(folder, "partial"), _hidden_sibling(folder, "previous")
    draft.mkdir(parents=True)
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


def _hidden_sibling(path: Path, suffix: str) -> Path:
    return path.with_name(f".metafit-{secrets.token_hex(6)}.{suffix}")
