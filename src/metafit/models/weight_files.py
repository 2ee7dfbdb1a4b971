"""Finding weight files, and reading their tensors without executing anything in them."""

import argparse
import logging
import pathlib
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from metafit.errors import CheckpointError
from metafit.models.halves import is_teacher
from metafit.models.network import Container, WeightFile
from metafit.models.snapshots import PickledModule, read_snapshot

log = logging.getLogger(__name__)

SUFFIXES = {".pth", ".pt", ".ckpt", ".safetensors"}
WRAPPERS = ("state_dict", "model_state_dict", "model", "net")

_TEACHER_NAME = re.compile(r"pbafn|(?<![a-z])pb_", re.IGNORECASE)
_OLD_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_SHORTEST_HOLE = 128  # values: a 512-byte sector of FP32
_ARCHIVES = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf", b"Rar!")

# Training scripts save their options and scores beside the weights. None of these runs code.
_numpy_scalar = np.float64(0).__reduce__()[0]
_PLAIN_DATA: list[Any] = [
    *(argparse.Namespace, pathlib.PosixPath, np.dtype),
    *(type(np.dtype(kind)) for kind in ("float32", "float64", "int32", "int64")),
    *((_numpy_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]


def find_weight_files(folder: Path) -> list[Path]:
    """Find a folder's warp and generator files, in that order, or its only weight file."""
    files = sorted(
        file
        for file in folder.iterdir()
        if (file.suffix.lower() in SUFFIXES or file.match("network-snapshot*.pkl"))
        and not file.name.startswith(".")
    )
    # Training leaves the teacher beside the student; alone, it is read and refused by name.
    files = [file for file in files if not _TEACHER_NAME.search(file.name)] or files
    warps, generators = ([f for f in files if word in f.name.lower()] for word in ("warp", "gen"))
    warps, generators = _students(warps), _students(generators)
    if len(files) == 1:  # If it is half of a pair, loading it says so.
        return files
    if not files:
        _refuse_near_misses(folder)
    for found, expected in ((warps, "warp_model_final.pth"), (generators, "gen_model_final.pth")):
        if not found:
            raise CheckpointError(
                f"{folder} has no {expected} or file named like it; give both with --warp and "
                "--gen, or for a network of one file, that file"
            )
    if len(warps) == len(generators) == 1 and not (_epoch(warps[0]) and _epoch(generators[0])):
        return [warps[0], generators[0]]
    return _newest_pair(folder, warps, generators)


def _students(files: list[Path]) -> list[Path]:
    """Drop teachers by content, reading one of the files whose names differ only in numbers."""
    families = {file: re.sub(r"\d+", "", file.name) for file in files}
    samples = {family: file for file, family in families.items()}
    teachers = set()
    for family, file in samples.items() if len(samples) > 1 else ():
        with suppress(CheckpointError):  # it stays among the candidates, which are listed
            teachers |= {family} if is_teacher(read_weight_file(file)) else set()
    return [file for file in files if families[file] not in teachers] or files


def _refuse_near_misses(folder: Path) -> None:
    """Point to weights that are still in an archive, or in a subfolder."""
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__")))
    inner = [
        str(entry)
        for entry in entries
        if entry.is_dir() and any(file.suffix.lower() in SUFFIXES for file in entry.glob("*"))
    ]
    if inner:
        raise CheckpointError(f"{folder} has no weights of its own; give {' or '.join(inner[:5])}")
    for file in filter(Path.is_file, entries):
        _refuse_archive(file)


def _newest_pair(folder: Path, warps: list[Path], generators: list[Path]) -> list[Path]:
    epochs = [[_epoch(file) for file in files] for files in (warps, generators)]
    newest = max(set(epochs[0]) & set(epochs[1]), default=0)
    pair = [file for file in warps + generators if _epoch(file) == newest]
    if len(pair) != 2 or not all(epochs[0] + epochs[1]):
        names = ", ".join(file.name for file in (warps[-3:] + generators[-3:]))
        raise CheckpointError(
            f"cannot tell which files in {folder} belong together ({names}); "
            "choose with --warp and --gen"
        )
    if len(warps + generators) > 2:
        log.warning("taking the newest complete epoch: %s and %s", pair[0].name, pair[1].name)
    return pair


def _epoch(file: Path) -> int:
    """Give the epoch in the file's name plus 1, or 0 if it has none."""
    found = re.search(r"epoch_?(\d+)", file.name, re.IGNORECASE)
    return int(found[1]) + 1 if found else 0


def read_weight_file(path: Path, unused: Collection[str] = ()) -> WeightFile:
    """Read a file's state dict, unwrapped, on the CPU and in FP32. `unused` keys may hold NaN."""
    _refuse_other_files(path)
    container = _container(path)
    with _explaining_failure(path):
        content, modules = _load(path, container)
    while isinstance(content, Mapping):
        inner = [content[key] for key in WRAPPERS if isinstance(content.get(key), Mapping)]
        if not inner:
            break
        content = inner[0]
    if not isinstance(content, Mapping) or not any(map(torch.is_tensor, content.values())):
        raise CheckpointError(f"{path} holds no state dict, bare or under {', '.join(WRAPPERS)}")

    tensors = {}
    for key, value in content.items():
        if isinstance(value, Tensor) and value.is_floating_point():
            name = re.sub(r"^((module|_orig_mod)\.)+", "", str(key))
            tensors[name] = value.detach().float().contiguous()
            if name not in unused and not tensors[name].isfinite().all():
                raise CheckpointError(f"{path}: {name} has NaN or infinite weights")
            if name.endswith("running_var") and (value < 0).any():
                raise CheckpointError(f"{path}: {name} has a negative variance")
            if container != "zip" and name not in unused and _has_hole(tensors[name]):
                raise CheckpointError(
                    f"{path} is damaged: a stretch of {name} is all zeros; download it again. "
                    "If the zeros are meant, save it with torch.save, whose format has checksums"
                )
    return WeightFile(path, tensors, container, modules)


def _container(path: Path) -> Container:
    head = _head(path)
    if head[8:9] == b"{":
        return "safetensors"
    if _OLD_MAGIC in head[:32]:
        return "legacy"
    return "snapshot" if re.match(rb"\x80[\3-\5][}\x95]", head) else "zip"


def _check_crcs(path: Path) -> None:
    """Check the CRCs that `torch.save` writes, which `torch.load` ignores."""
    with zipfile.ZipFile(path) as archive:
        # They are all 0 after torch.serialization.set_crc32_options(False).
        damaged = any(member.CRC for member in archive.infolist()) and archive.testzip()
    if damaged:
        raise CheckpointError(f"{path} is damaged: {damaged} fails its CRC; download it again")


def _has_hole(weight: Tensor) -> bool:
    """Find the gap that a broken download leaves in a format with no checksums.

    All of the tensor's zeros are then one long run that cuts through an output channel. Pruning
    and dead filters leave whole channels, or many runs.
    """
    zeros = np.flatnonzero(weight.numpy() == 0)
    if len(zeros) < _SHORTEST_HOLE or zeros[-1] - zeros[0] >= len(zeros):
        return False
    return bool(zeros[0] % weight[0].numel() or len(zeros) % weight[0].numel())


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


def _refuse_archive(path: Path) -> None:
    head = _head(path)
    packed = head.startswith(_ARCHIVES) or head[257:262] == b"ustar"
    if head.startswith(b"PK\3\4"):
        with suppress(Exception), zipfile.ZipFile(path) as archive:  # damage is named later
            packed = not any(name.endswith("/data.pkl") for name in archive.namelist())
    if packed and head[8:9] != b"{":
        raise CheckpointError(f"{path} is an archive; unpack it, and give the folder of weights")


def _refuse_other_files(path: Path) -> None:
    if not path.is_file():
        raise CheckpointError(f"{path} is not a file" if path.exists() else f"{path} is missing")
    head = _head(path)
    if not head:
        raise CheckpointError(f"{path} is empty; download it again")
    if head.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not weights; run `git lfs pull`")
    if re.match(rb"\W*<(!doctype|html|head|\?xml)", head, re.IGNORECASE):
        raise CheckpointError(f"{path} is an HTML page, not weights; download it in a browser")
    if path.suffix.lower() == ".caffemodel":
        raise CheckpointError(f"{path} is a Caffe model; for OpenPose, give body_pose_model.pth")
    _refuse_archive(path)


def _load(path: Path, container: Container) -> tuple[Any, dict[str, PickledModule]]:
    if container == "snapshot":
        return read_snapshot(path)
    if container == "safetensors":
        return safetensors.torch.load_file(path), {}
    if _head(path).startswith(b"PK"):
        _check_crcs(path)
    with torch.serialization.safe_globals(_PLAIN_DATA), warnings.catch_warnings(action="ignore"):
        return torch.load(path, map_location="cpu", weights_only=True), {}


@contextmanager
def _explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        if code := re.search(r"GLOBAL ([\w.]+\w)", str(error)):
            raise CheckpointError(
                f"{path} needs Python code ({code[1]}) to load, and metafit runs none from a "
                "checkpoint; if you saved it, save the state dict alone"
            ) from error
        if re.search(r"Unsupported operand 149\b", str(error)):  # FRAME, from protocol 4 on
            raise CheckpointError(
                f"{path} uses a pickle protocol that PyTorch cannot read safely; "
                "save it again with torch.save's default"
            ) from error
        raise CheckpointError(
            f"{path} is cut short, damaged or not a checkpoint ({path.stat().st_size:,} bytes); "
            "download it again"
        ) from error
