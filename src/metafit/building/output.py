"""Which folders a build may replace."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

from metafit.bundle import MANIFEST_FILE, PROBE_FILE
from metafit.bundle.folder import NOTICE_FILE
from metafit.errors import InputError


def check_replaceable(folder: Path, stages: Sequence[str], jobs: Sequence[str] = ()) -> None:
    """Raise InputError unless `folder` is absent, empty, or holds only a bundle's files."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file; a bundle is a folder")
    names, own = {entry.name for entry in folder.iterdir()}, {".DS_Store"}
    manifest = (folder / MANIFEST_FILE).read_bytes() if MANIFEST_FILE in names else b""
    if PROBE_FILE in names or b'"checkpoint_sha256"' in manifest:
        stems = [*stages, *(f"{job}_whole" for job in jobs)]
        own |= {MANIFEST_FILE, PROBE_FILE, *map("".join, product(stems, (".onnx", ".engine")))}
        own |= {f"{job}_{name}" for job in jobs for name in (PROBE_FILE, NOTICE_FILE)}
        with suppress(ValueError, LookupError, TypeError):  # a damaged bundle is rebuilt too
            own |= set(json.loads(manifest)["files"])
    if foreign := names - own:
        raise InputError(
            f"{folder} holds {min(foreign)}, which is not part of a bundle and would be lost; "
            "move it, or choose another -o"
        )
