"""From the files that a user brings to a network with every weight loaded."""

import filecmp
import hashlib
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import torch
from torch import Tensor

from metafit.errors import CheckpointError, InputError, UnknownTrainingError
from metafit.manifest import Corners
from metafit.models import released_keys
from metafit.models.lite import PfafnLite
from metafit.models.network import TryOnNetwork
from metafit.models.pfafn import Pfafn
from metafit.models.weight_files import find_weight_files, predates_zip, read_tensors

log = logging.getLogger(__name__)

BUILT_IN = Path(__file__).with_name("builtin.safetensors")

TRAINED_SIZE = (256, 192)
"""Of the authors' weights, and of the built-in model."""

State = Mapping[str, Tensor]

_OTHER_NETWORKS = {
    "aflow_net.netStyle": "Flow-Style-VTON",
    "image_mobile": "DM-VTON",
    "cond_mobile": "DM-VTON",
}
_PERSON_INPUT, _GENERATOR_INPUT = (
    "cond_features.encoders.0.0.block.2.weight",
    "model.model.0.weight",
)
_LOSS_FILTER = "aflow_net.weight"
_WHICH_CORNERS = (
    "the authors' weights have aligned corners, and their code trains unaligned ones on "
    "PyTorch 1.3 or later, unless it sets align_corners=True"
)


@dataclass(frozen=True)
class Checkpoint:
    network: TryOnNetwork
    sha256: str
    """Of the weights, not the files: saving them again in another container keeps it."""
    source: str
    corners_known: bool
    trained_size: tuple[int, int] | None


def load_checkpoint(*paths: Path, corners: Corners | None = None) -> Checkpoint:
    """Load a folder, one `pfafn-lite` file, a warp and a generator file, or the built-in model.

    `corners` is the convention that the weights were trained with, where the files cannot tell.
    """
    checkpoint = _read(paths, corners)
    if not checkpoint.corners_known:
        raise UnknownTrainingError(
            f"{checkpoint.source} does not say how it was trained to sample: pass "
            f'corners="aligned" or corners="unaligned"; {_WHICH_CORNERS}'
        )
    return checkpoint


def load_for_export(
    paths: Sequence[Path], corners: Corners | None, size: tuple[int, int] | None
) -> tuple[Checkpoint, tuple[int, int]]:
    """The checkpoint and the size to export it at. No later check would catch a wrong guess."""
    checkpoint = _read(paths, corners)
    trained = checkpoint.trained_size
    size_known = size or trained or checkpoint.network.architecture != Pfafn.architecture
    if not (checkpoint.corners_known and size_known):
        raise UnknownTrainingError(
            f"{checkpoint.source} does not say how it was trained, and a wrong guess gives a wrong "
            "picture. Give --size HxW, the size that it was trained at, and --corners "
            f"aligned|unaligned: {_WHICH_CORNERS}."
        )
    if size and trained and size != trained:
        log.warning(
            "these weights were trained at %dx%d. At --size %dx%d they put the garment in the "
            "wrong place, and the comparison with PyTorch will not show it: leave --size out, "
            "unless you trained them at that size",
            *trained,
            *size,
        )
    return checkpoint, size or trained or TRAINED_SIZE


def _read(paths: Sequence[Path], corners: Corners | None) -> Checkpoint:
    if corners not in (None, *get_args(Corners)):
        raise InputError(f"corners must be aligned or unaligned, not {corners!r}")
    if not paths:
        log.warning("no checkpoint given: using the built-in demonstration model (pfafn-lite)")
        paths = (BUILT_IN,)
    files = find_weight_files(paths[0]) if len(paths) == 1 and paths[0].is_dir() else paths
    states = []
    for file in files:
        states.append(read_tensors(file))
        _refuse_other_networks(file, states[-1])
    if len(files) == 1:
        network = _load_lite(files[0], states[0])
        known = filecmp.cmp(files[0], BUILT_IN, shallow=False)
        if known and corners == "unaligned":
            raise InputError("the built-in model was trained with aligned corners")
    else:
        network = _load_released(files, states)
        known = all(map(predates_zip, files))
    network.corners = corners or "aligned"
    corners_known = bool(corners) or known or isinstance(network, PfafnLite)
    source = " with ".join(map(str, paths))
    return Checkpoint(
        network, _hash(network), source, corners_known, TRAINED_SIZE if known else None
    )


def _refuse_other_networks(file: Path, state: State) -> None:
    def inputs(key: str, ours: int) -> int:
        return state[key].shape[1] if key in state and state[key].ndim == 4 else ours

    if inputs(_PERSON_INPUT, 3) > 3 or inputs(_GENERATOR_INPUT, 7) > 7:
        raise CheckpointError(
            f"{file} is a teacher network (PBAFN), which needs human parsing and pose; "
            "use the student's files (PFAFN_*)"
        )
    for prefix, name in _OTHER_NETWORKS.items():
        if any(key.startswith(prefix) for key in state):
            raise CheckpointError(f"{file} is a {name} checkpoint; metafit runs PF-AFN")


def _load_lite(file: Path, state: State) -> TryOnNetwork:
    if half := _half(state):
        other = "gen" if half == "warp network" else "warp"
        raise CheckpointError(
            f"{file} is one half of a PF-AFN checkpoint, its {half}, with no "
            f"{other}_model_final.pth; give a folder of both, or --warp and --gen"
        )
    if not any(key.startswith(("person_encoder.", "heads.")) for key in state):
        raise CheckpointError(f"{file} holds another network than PF-AFN ({_sample(state)})")
    return _instantiate(PfafnLite, state, str(file), {})


def _load_released(files: Sequence[Path], states: Sequence[State]) -> TryOnNetwork:
    halves = (
        ("warp network", dict(released_keys.warp_layers())),
        ("generator", dict(released_keys.generator_layers())),
    )
    renamed: dict[str, Tensor] = {}
    their_names: dict[str, str] = {}
    for file, state, (half, our_names) in zip(files, states, halves, strict=True):
        split_keys = {key: key.rpartition(".") for key in state if key != _LOSS_FILTER}
        unknown = [key for key, (layer, _, _) in split_keys.items() if layer not in our_names]
        if (found := _half(state)) is None:
            raise CheckpointError(f"{file} holds another {half} than PF-AFN's ({_sample(state)})")
        if found != half:
            raise CheckpointError(
                f"{file} holds PF-AFN's {found}, not its {half}; are the files the wrong way round?"
            )
        if unknown:
            raise CheckpointError(f"{file} has {unknown[0]}, which PF-AFN's {half} does not")
        for key, (layer, _, tensor) in split_keys.items():
            renamed[f"{our_names[layer]}.{tensor}"] = state[key]
        their_names |= {ours: theirs for theirs, ours in our_names.items()}
    return _instantiate(Pfafn, renamed, " with ".join(map(str, files)), their_names)


def _half(state: State) -> str | None:
    """Which of PF-AFN's two files this is, if either. Other U-Nets nest their keys alike."""
    if any(key.startswith("aflow_net.") for key in state):
        return "warp network"
    if any(re.match(r"model\.model\.\d+\.block\.", key) for key in state):
        return "generator"
    return None


def _sample(state: State) -> str:
    return f"its first tensor is {next(iter(state), 'missing')}"


def _instantiate(
    architecture: type[TryOnNetwork], state: State, source: str, their_names: Mapping[str, str]
) -> TryOnNetwork:
    def refusal(key: str, fault: str) -> CheckpointError:
        layer, _, tensor = key.rpartition(".")
        return CheckpointError(
            f"{source} is not a whole {architecture.architecture} checkpoint: "
            f"{their_names.get(layer, layer)}.{tensor} {fault}"
        )

    try:
        with torch.device("meta"):  # no initial weights exist, so none can be left in place
            network = architecture.shaped_like(state)
    except KeyError as error:
        raise refusal(error.args[0], "is missing") from error

    slots = network.state_dict()
    for key in state.keys() - slots.keys():
        raise refusal(key, "does not belong in it")
    for key, slot in slots.items():
        if key.endswith("num_batches_tracked"):
            slots[key] = torch.tensor(0)
        elif key not in state:
            raise refusal(key, "is missing")
        elif state[key].shape != slot.shape:
            raise refusal(key, f"has shape {list(state[key].shape)}, not {list(slot.shape)}")
        else:
            slots[key] = state[key]
    network.load_state_dict(slots, assign=True)
    return network.eval().requires_grad_(False)


def _hash(network: TryOnNetwork) -> str:
    """Over values alone, in layer order, so that renaming a layer keeps stored hashes valid."""
    digest = hashlib.sha256()
    for tensor in network.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()
