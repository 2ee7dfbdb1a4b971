"""What the build knows of a network."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from metafit.backends import Precision
from metafit.bundle.measures import Arrays
from metafit.bundle.signature import Corners, Signature, Size
from metafit.errors import CheckpointError
from metafit.models.sampling import Sampler
from metafit.models.snapshots import PickledModule
from metafit.plugins.torch_ops import correlation

State = Mapping[str, Tensor]
Correlate = Callable[[Tensor, Tensor], Tensor]
Container = Literal["zip", "legacy", "safetensors", "snapshot"]
"""A file's format. `torch.save` writes "zip", and wrote "legacy" before PyTorch 1.6."""


@dataclass(frozen=True)
class WeightFile:
    path: Path
    state: State
    container: Container
    modules: Mapping[str, PickledModule] = field(default_factory=dict)
    """By path, for a snapshot, which stores whole modules."""

    def has(self, *prefixes: str) -> bool:
        return any(key.startswith(prefixes) for key in self.state)

    @property
    def hint(self) -> str:
        return f"its first tensor is {next(iter(self.state), 'missing')}"


@dataclass(frozen=True)
class Training:
    """What a checkpoint's files tell of how it was trained."""

    corners: Corners | None
    """None if only its owner can say."""
    size: Size
    size_is: Literal["unknown", "usual", "known", "fixed"]
    """An unknown size is asked for, and a usual one is a default. Any other than a known size, or
    one that the weights' shapes fix, is refused."""
    assumed: bool = False
    """Whether this rests only on the files looking like the authors' release."""


class Network(nn.Module):
    """`forward` takes the signature's inputs, and gives its outputs by name.

    Any further tensors that it gives are compared with PyTorch too, where they pass between stages.
    """

    architecture: ClassVar[str]
    job: ClassVar[str]
    """Its name in a bundle, by which a pipeline finds it."""
    fp32_modules: tuple[str, ...] = ()
    """They stay in FP32, as does whatever lies between the last convolutions and an output."""
    touchy_modules: ClassVar[tuple[str, ...]] = ()
    """If FP16 misses its floor, they return to FP32 first, which may save a long search."""
    precisions: ClassVar[tuple[Precision, ...]] = get_args(Precision)
    size_step: ClassVar[int] = 32
    """A size's sides are multiples of it."""
    unused_keys: ClassVar[tuple[str, ...]] = ()
    """Its checkpoints have them, and they may hold anything."""

    notice = ""
    """What its licence asks a bundle to carry."""
    changed_source: Sequence[str] = ()
    """The classes and functions whose source, stored in the checkpoint, is not as published."""

    # Benchmarks put other implementations here, to time the network with and without our kernels.
    correlate: Correlate = correlation
    sampler: Sampler = Sampler()

    @classmethod
    def signature(cls, size: Size) -> Signature:
        raise NotImplementedError

    @classmethod
    def probe(cls, size: Size) -> Arrays:
        """Each input's pixels. A bundle gets shipped with them, so they are nobody's photo."""
        raise NotImplementedError

    @classmethod
    def recognises(cls, file: WeightFile) -> bool:
        raise NotImplementedError

    @classmethod
    def shaped_like(cls, state: State) -> Self:
        """A network with the widths of `state`, which it has yet to load."""
        raise NotImplementedError

    def trained_as(self, files: Sequence[WeightFile]) -> Training:
        raise NotImplementedError

    @classmethod
    def load(cls, files: Sequence[WeightFile]) -> Self:
        """Unless a network says otherwise, its checkpoint is one file with its own keys."""
        return cls.filled(cls.only(files).state, str(files[0].path))

    @classmethod
    def only(cls, files: Sequence[WeightFile]) -> WeightFile:
        if len(files) > 1:
            raise CheckpointError(f"a {cls.architecture} checkpoint is one file; give only that")
        return files[0]

    @classmethod
    def filled(cls, state: State, source: str, as_in_file: Callable[[str], str] = str) -> Self:
        """With every weight from `state`, and none of it left over."""

        def refusal(key: str, fault: str) -> CheckpointError:
            return CheckpointError(
                f"{source} is not a whole {cls.architecture} checkpoint: {as_in_file(key)} {fault}"
            )

        try:
            with torch.device("meta"):  # no initial weights exist, so none can be left in place
                network = cls.shaped_like(state)
        except KeyError as error:
            raise refusal(error.args[0], "is missing") from error

        slots = network.state_dict()
        for key in sorted(state.keys() - slots.keys() - set(cls.unused_keys)):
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

    @property
    def corners(self) -> Corners:
        return self.sampler.corners

    @corners.setter
    def corners(self, corners: Corners) -> None:
        self.sampler = Sampler(corners)

    @classmethod
    def inputs(cls, pixels: Arrays) -> dict[str, Tensor]:
        """One item's pixels as `forward` takes them."""
        height, width, _ = next(iter(pixels.values())).shape
        scaled = {}
        for x in cls.signature((height, width)).inputs:
            levels = torch.tensor(pixels[x.pixels]).permute(2, 0, 1)[None].contiguous()
            is_mask = x.kind == "mask"
            scaled[x.name] = (levels >= 128).float() if is_mask else levels / x.divisor + x.offset
        return scaled

    def answer(self, pixels: Arrays) -> dict[str, NDArray[Any]]:
        """What a bundle is compared with."""
        with torch.inference_mode():
            made = self(*self.inputs(pixels).values())
        return {name: value[0].numpy() for name, value in made.items()}
