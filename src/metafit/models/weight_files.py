"""Finding weight files, and reading their tensors without executing anything in them."""

import logging
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors
import torch
from torch import Tensor

from metafit.errors import CheckpointError
from metafit.models.halves import half_of, is_teacher
from metafit.models.nesting import Recognises, flattened, network_in
from metafit.models.network import Container, WeightFile
from metafit.models.saved_format import read_saved
from metafit.models.snapshots import read_snapshot

log = logging.getLogger(__name__)

_SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors", ".pth.tar", ".pt.tar")

_TEACHER_NAME = re.compile(r"pbafn|(?<![a-z])pb_", re.IGNORECASE)
_OLD_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_SHORTEST_HOLE = 128  # values: a 512-byte sector of FP32
_ARCHIVES = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf", b"Rar!")

# Training scripts save options, scores and arrays beside the weights.
_SKIPPED_NAMES = (
    *("argparse.Namespace", "types.SimpleNamespace", "torch.torch_version.TorchVersion"),
    *("datetime.datetime", "datetime.timedelta", "builtins.bytes", "numpy.dtype", "numpy.ndarray"),
    *(f"pathlib{x}.{kind}Path" for x in ("", "._local") for kind in ("Posix", "Windows")),
    *(f"numpy.{x}core.multiarray.{n}" for x in ("", "_") for n in ("scalar", "_reconstruct")),
)


class _Skipped:
    """Stands in for each of those. NumPy's own classes would take a file's bytes as pointers."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def is_named_like_weights(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES)


def find_weight_files(folder: Path) -> list[Path]:
    """Find a folder's warp and generator files, in that order, or its only weight file."""
    files = sorted(
        file
        for file in folder.iterdir()
        if (is_named_like_weights(file) or file.match("network-snapshot*.pkl"))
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
        if entry.is_dir() and any(map(is_named_like_weights, entry.glob("*")))
    ]
    if inner:
        raise CheckpointError(f"{folder} has no weights of its own; give {' or '.join(inner[:5])}")
    for file in filter(Path.is_file, entries):
        _refuse_archive(file)
        _refuse_exported(file)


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


def read_weight_file(
    path: Path, unused: Collection[str] = (), recognises: Recognises = half_of
) -> WeightFile:
    """Read the tensors of the network in a file, on the CPU and in FP32.

    `recognises` picks that network out of whatever else the file holds. `unused` keys may hold NaN.
    """
    _refuse_other_files(path)
    with _explaining_failure(path):
        file = _load(path, _container(path))
    if not (file.saved or file.modules):
        file = network_in(file, recognises)
    has_checksums = file.saved or file.container == "zip"

    tensors = {}
    for name, value in file.state.items():
        if not value.is_floating_point():
            tensors[name] = value
            continue
        tensors[name] = value.detach().float().contiguous()
        if name not in unused and not tensors[name].isfinite().all():
            raise CheckpointError(f"{path}: {name} has NaN or infinite weights")
        if name.endswith("running_var") and (value < 0).any():
            raise CheckpointError(f"{path}: {name} has a negative variance")
        if not has_checksums and name not in unused and _has_hole(tensors[name]):
            raise CheckpointError(
                f"{path} is damaged: a stretch of {name} is all zeros; download it again. "
                "If the zeros are meant, save it with torch.save, whose format has checksums"
            )
    return replace(file, state=tensors)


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


def _members(path: Path) -> list[str]:
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # damage is named later
        return archive.namelist()
    return []


def _refuse_archive(path: Path) -> None:
    head = _head(path)
    packed = head.startswith(_ARCHIVES) or head[257:262] == b"ustar"
    if head.startswith(b"PK\3\4") and (names := _members(path)):
        packed = not any(name.endswith("/data.pkl") for name in names)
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
    _refuse_exported(path)


def _refuse_exported(path: Path) -> None:
    head = _head(path)
    # A ModelProto starts with its IR version, and goes on with the producer, opsets or graph.
    if re.match(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]", head) and head[8:9] != b"{":
        raise CheckpointError(
            f"{path} is an ONNX file, not a checkpoint; give the PyTorch weights that it was "
            "exported from"
        )
    if head.startswith(b"PK\3\4") and any(x.endswith("/constants.pkl") for x in _members(path)):
        raise CheckpointError(f"{path} is TorchScript, not a checkpoint; save the state dict alone")


def _load(path: Path, container: Container) -> WeightFile:
    if container == "snapshot":
        tensors, modules = read_snapshot(path)
        return WeightFile(path, tensors, container, modules)
    if container == "safetensors":
        with safetensors.safe_open(path, "pt") as opened:
            # Copies, or the network would map the file, and change when that is written again.
            tensors = {key: opened.get_tensor(key).clone() for key in opened.keys()}  # noqa: SIM118
            metadata = opened.metadata()
        return WeightFile(path, tensors, container, saved=read_saved(path, metadata or {}, tensors))
    if _head(path).startswith(b"PK"):
        _check_crcs(path)
    with (
        path.open("rb") as file,  # Given a path, torch.load goes by its suffix.
        torch.serialization.safe_globals([(_Skipped, name) for name in _SKIPPED_NAMES]),
        warnings.catch_warnings(action="ignore"),
    ):
        content = torch.load(file, map_location="cpu", weights_only=True)
    return WeightFile(path, flattened(content), container)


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
