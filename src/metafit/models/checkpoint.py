"""From the files that a user brings to a network with every weight loaded."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import get_args

from metafit.bundle import Bundle
from metafit.bundle.signature import Corners, Size
from metafit.errors import CheckpointError, InputError, UnknownTrainingError
from metafit.models.dmvton import DmVton
from metafit.models.flowstyle import FlowStyle
from metafit.models.graphonomy.network import Graphonomy
from metafit.models.halves import is_teacher
from metafit.models.lite import BUILT_IN, PfafnLite
from metafit.models.network import Network, Training
from metafit.models.openpose import OpenPose
from metafit.models.pasta.network import PastaGan
from metafit.models.pfafn import Pfafn
from metafit.models.weight_files import find_weight_files, read_weight_file

log = logging.getLogger(__name__)

ARCHITECTURES: list[type[Network]] = [
    *(DmVton, FlowStyle, Pfafn, PfafnLite),
    *(OpenPose, Graphonomy, PastaGan),
]
"""The first that recognises one of a checkpoint's files loads it."""

_WHICH_CORNERS = (
    "the authors' weights have aligned corners, and their code trains unaligned ones on "
    "PyTorch 1.3 or later, unless it sets align_corners=True"
)


@dataclass(frozen=True)
class Checkpoint:
    network: Network
    sha256: str
    """Of the weights, not the files: saving them again in another container keeps it."""
    source: str
    training: Training


def load_checkpoint(*paths: str | PathLike[str], corners: Corners | None = None) -> Checkpoint:
    """Load a folder, one file, a warp and a generator file, or the built-in model.

    `corners` is the convention that the weights were trained with, where the files cannot tell.
    """
    checkpoint = _read([Path(path) for path in paths], corners)
    if not (corners or checkpoint.training.corners):
        raise UnknownTrainingError(
            f"{checkpoint.source} does not say how it was trained to sample: pass "
            f'corners="aligned" or corners="unaligned"; {_WHICH_CORNERS}'
        )
    return checkpoint


def load_for_export(
    paths: Sequence[Path], corners: Corners | None, size: Size | None
) -> tuple[Checkpoint, Size]:
    """The checkpoint and the size to export it at. No later check would catch a wrong guess."""
    checkpoint = _read(paths, corners)
    training, usual = checkpoint.training, "{}x{}".format(*checkpoint.training.size)
    other = "{}x{}".format(*size) if size and size != training.size else None
    if other and training.size_is == "fixed":
        raise InputError(f"the shapes of these weights fix the size at {usual}; leave --size out")
    if size and any(side % checkpoint.network.size_step for side in size):
        step = checkpoint.network.size_step
        raise InputError(f"--size {other}: height and width must be multiples of {step}")
    ask_size = training.size_is == "unknown"
    if not (corners or training.corners) or (ask_size and not size):
        asked = "--size HxW, the size that it was trained at, and " if ask_size else ""
        raise UnknownTrainingError(
            f"{checkpoint.source} does not say how it was trained, and a wrong guess gives a wrong "
            f"picture. Give {asked}--corners aligned|unaligned: {_WHICH_CORNERS}.",
            released=("--corners", "aligned", *(("--size", usual) if ask_size else ())),
        )
    if other and training.size_is == "known":
        log.warning(
            "these weights were trained at %s. At --size %s they put the garment in the "
            "wrong place, and the comparison with PyTorch will not show it: leave --size out, "
            "unless you trained them at that size",
            usual,
            other,
        )
    return checkpoint, size or training.size


def pose_checkpoints(wheel: Path | None) -> list[Checkpoint]:
    """BlazePose's two networks, from Google's wheel or else by the one download that we make."""
    from metafit.models.blazepose import load_pose_networks

    return [
        Checkpoint(net, net.sha256, net.member, Training("aligned", (net.side, net.side), "fixed"))
        for net in load_pose_networks(wheel)
    ]


def network_behind(bundle: Bundle, paths: Sequence[Path], option: str) -> Network:
    """Load the checkpoint that `option` named, provided that `bundle` was built from it."""
    loaded = load_checkpoint(*paths, corners=bundle.network.corners if paths else None)
    if loaded.sha256 != bundle.network.checkpoint_sha256:
        raise CheckpointError(
            f"{bundle.folder} was built from another checkpoint; give that one with {option}"
        )
    return loaded.network


def _read(paths: Sequence[Path], corners: Corners | None) -> Checkpoint:
    if corners not in (None, *get_args(Corners)):
        raise InputError(f"corners must be aligned or unaligned, not {corners!r}")
    if not paths:
        if corners == "unaligned":
            raise InputError("the built-in model was trained with aligned corners")
        log.warning("no checkpoint given: using the built-in demonstration model (pfafn-lite)")
        paths = (BUILT_IN,)
    found = find_weight_files(paths[0]) if len(paths) == 1 and paths[0].is_dir() else paths
    unused = {key for kind in ARCHITECTURES for key in kind.unused_keys}
    files = [read_weight_file(path, unused) for path in found]
    for file in filter(is_teacher, files):
        raise CheckpointError(
            f"{file.path} is a teacher network (PBAFN), which needs human parsing and pose; "
            "use the student's files (PFAFN_* or *pf_*)"
        )
    kind = next((kind for kind in ARCHITECTURES if any(map(kind.recognises, files))), None)
    if kind is None:
        raise CheckpointError(
            f"{files[0].path} holds another network than those that metafit runs ({files[0].hint})"
        )
    network = kind.load(files)
    training = network.trained_as(files)
    network.corners = corners or training.corners or "aligned"
    return Checkpoint(network, _hash(network), " with ".join(map(str, paths)), training)


def _hash(network: Network) -> str:
    """Over values alone, in layer order, so that renaming a layer keeps stored hashes valid."""
    digest = hashlib.sha256()
    for tensor in network.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


def job_of(paths: Sequence[Path]) -> str:
    return _read(paths, "aligned").network.job
