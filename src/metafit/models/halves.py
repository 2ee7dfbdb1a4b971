"""Checkpoints in two files, a warp network's and a generator's, under their authors' names."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from metafit.errors import CheckpointError
from metafit.models.generator import Names, ResidualGenerator
from metafit.models.mobile import MobileGenerator
from metafit.models.network import AsInFile, Container, State, Training, WeightFile
from metafit.models.warping import VITON_SIZE, WarpingNetwork

GENERATORS = (ResidualGenerator, MobileGenerator)
"""Any warp network may have been trained with any of these generators."""

_STUDENT_CHANNELS = {
    "cond_features.encoders.0.0.block.2.weight": 3,
    "cond_mobile.first_layer.0.weight": 3,
    "model.model.0.weight": 7,
    "backbone.features.0.0.weight": 7,
}


class TwoFileNetwork(WarpingNetwork):
    """A published network. Its constructor's defaults are the widths of the authors' release."""

    released_names: ClassVar[tuple[str, str]]
    released_container: ClassVar[Container]
    unused_keys = ("aflow_net.weight",)  # a filter of the training loss

    @classmethod
    def warp_names(cls) -> Names:
        raise NotImplementedError

    @classmethod
    def load(cls, files: Sequence[WeightFile]) -> Self:
        state, as_in_file = cls.state_in(files)
        return cls.filled(state, " with ".join(str(file.path) for file in files), as_in_file)

    @classmethod
    def state_in(cls, files: Sequence[WeightFile]) -> tuple[State, AsInFile]:
        if files[0].saved or files[0].has("person_encoder."):  # our own names
            return super().state_in(files)
        if len(files) == 1 and _has_both(files[0]):
            files = [files[0], files[0]]
        files = [
            _half(file, bool(at)) if _has_both(file) else file for at, file in enumerate(files)
        ]
        if len(files) == 1:
            if half_of(files[0]) is None:
                raise CheckpointError(
                    f"{files[0].path} holds another network than {cls.__name__} ({files[0].hint})"
                )
            other = "warp" if half_of(files[0]) == "generator" else "gen"
            raise CheckpointError(
                f"{files[0].path} is one half of a checkpoint, its {half_of(files[0])}, with no "
                f"{other}_model_final.pth or the like; give a folder of both, or --warp and --gen"
            )
        for file, half in zip(files, ("warp network", "generator"), strict=True):
            if (found := half_of(file)) is None:
                raise CheckpointError(
                    f"{file.path} holds another {half} than those that metafit runs ({file.hint})"
                )
            if found != half:
                raise CheckpointError(
                    f"{file.path} holds a {found}, not a {half}; are the files the wrong way round?"
                )
        generator = next(kind for kind in GENERATORS if kind.recognises(files[1]))
        state: dict[str, Tensor] = {}
        theirs: dict[str, str] = {}
        for file, names in zip(files, (cls.warp_names(), generator.names()), strict=True):
            ours = dict(names)
            state |= {renamed(ours, key): value for key, value in file.state.items()}
            theirs |= {our_name: their_name for their_name, our_name in ours.items()}
        return state, partial(renamed, theirs)

    def trained_as(self, files: Sequence[WeightFile]) -> Training:
        """Assume the release's settings only for its own file names in its own container.

        The container alone is no evidence: PyTorch changed the corners in 1.3 and the container in
        1.6, and DM-VTON's training leaves corners unaligned unless it is given a switch.
        """
        release = [(name, self.released_container) for name in self.released_names]
        if [(file.path.name, file.container) for file in files] != release:
            return Training(None, VITON_SIZE, "unknown")
        released = next(kind for kind in type(self).__mro__ if "released_names" in vars(kind))
        with torch.device("meta"):
            same_widths = _shapes(released()) == _shapes(self)
        return Training("aligned", VITON_SIZE, "known" if same_widths else "usual", assumed=True)


def _shapes(network: nn.Module) -> list[torch.Size]:
    return [weight.shape for weight in network.parameters()]


def generator_like(state: State) -> nn.Module:
    """Make a generator of the kind and the widths that `state` holds."""
    is_mobile = any(key.startswith("generator.merge.") for key in state)
    return (MobileGenerator if is_mobile else ResidualGenerator).shaped_like(state)


def half_of(file: WeightFile) -> str | None:
    if file.has("aflow_net."):
        return "warp network"
    return "generator" if any(kind.recognises(file) for kind in GENERATORS) else None


def _has_both(file: WeightFile) -> bool:
    return file.has("aflow_net.") and any(kind.recognises(file) for kind in GENERATORS)


def _half(file: WeightFile, generator: bool) -> WeightFile:
    """Keep only the generator's tensors, or only the others."""
    roots = {theirs.partition(".")[0] for kind in GENERATORS for theirs, _ in kind.names()}
    kept = {k: x for k, x in file.state.items() if (k.partition(".")[0] in roots) == generator}
    return replace(file, state=kept)


def is_teacher(file: WeightFile) -> bool:
    """Tell a teacher by its extra input channels, for human parsing and pose."""
    weights = ((file.state.get(key), channels) for key, channels in _STUDENT_CHANNELS.items())
    return any(w is not None and w.ndim == 4 and w.shape[1] > channels for w, channels in weights)


def renamed(names: Mapping[str, str], key: str) -> str:
    """Replace the longest dotted prefix of `key` that is in `names`."""
    start = key
    while start and start not in names:
        start = start.rpartition(".")[0]
    return names.get(start, "") + key[len(start) :]
