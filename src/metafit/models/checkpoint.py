"""From the files that a user brings to a network with every weight loaded."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from metafit.errors import CheckpointError
from metafit.models import released_keys
from metafit.models.lite import PfafnLite
from metafit.models.network import TryOnNetwork
from metafit.models.pfafn import Pfafn
from metafit.models.weight_files import find_weight_files, read_tensors

log = logging.getLogger(__name__)

BUILT_IN = Path(__file__).with_name("builtin.safetensors")

State = Mapping[str, Tensor]

_OTHER_NETWORKS = {
    "aflow_net.netStyle": "Flow-Style-VTON",
    "image_mobile": "DM-VTON",
    "cond_mobile": "DM-VTON",
}
_TEACHER_INPUTS = {"cond_features.encoders.0.0.block.2.weight": 45, "model.model.0.weight": 8}
_LOSS_FILTER = "aflow_net.weight"


@dataclass(frozen=True)
class Checkpoint:
    network: TryOnNetwork
    sha256: str
    """Of the weights, not the files: saving them again in another container keeps it."""


def load_checkpoint(*paths: Path) -> Checkpoint:
    """Load a folder, one `pfafn-lite` file, a warp and a generator file, or the built-in model."""
    if not paths:
        log.warning("no checkpoint given: using the built-in demonstration model (pfafn-lite)")
        paths = (BUILT_IN,)
    files = find_weight_files(paths[0]) if len(paths) == 1 and paths[0].is_dir() else paths
    states = []
    for file in files:
        states.append(read_tensors(file))
        _refuse_other_networks(file, states[-1])
    network = _load_lite(files[0], states[0]) if len(files) == 1 else _load_released(files, states)
    return Checkpoint(network, _hash(network))


def _refuse_other_networks(file: Path, state: State) -> None:
    for prefix, name in _OTHER_NETWORKS.items():
        if any(key.startswith(prefix) for key in state):
            raise CheckpointError(f"{file} is a {name} checkpoint; metafit runs PF-AFN")
    for key, channels in _TEACHER_INPUTS.items():
        if key in state and state[key].shape[1:2] == (channels,):
            raise CheckpointError(
                f"{file} is the teacher network (PBAFN), which needs human parsing and pose; "
                "use the student's files (PFAFN_*)"
            )


def _load_lite(file: Path, state: State) -> TryOnNetwork:
    if any(key.startswith(("aflow_net.", "model.model.")) for key in state):
        raise CheckpointError(
            f"{file} is one half of a PF-AFN checkpoint; give its folder, or --warp and --gen"
        )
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
        if len(unknown) == len(split_keys):
            raise CheckpointError(
                f"{file} does not hold PF-AFN's {half}; are the two files the wrong way round?"
            )
        if unknown:
            raise CheckpointError(f"{file} has {unknown[0]}, which PF-AFN's {half} does not")
        for key, (layer, _, tensor) in split_keys.items():
            renamed[f"{our_names[layer]}.{tensor}"] = state[key]
        their_names |= {ours: theirs for theirs, ours in our_names.items()}
    return _instantiate(Pfafn, renamed, " with ".join(map(str, files)), their_names)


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
