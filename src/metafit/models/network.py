"""The base class of all networks, and the weight files that they are loaded from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from metafit.backends import Precision
from metafit.bundle.measures import Arrays
from metafit.bundle.signature import Corners, OldClothes, Signature, Size
from metafit.errors import BuildError, CheckpointError
from metafit.models.sampling import Sampler
from metafit.models.saved_format import Saved
from metafit.models.snapshots import PickledModule
from metafit.plugins.torch_ops import correlation

State = Mapping[str, Tensor]
Correlate = Callable[[Tensor, Tensor], Tensor]
AsInFile = Callable[[str], str]
"""Gives the name that one of a network's tensors has in its files, for messages."""
Container = Literal["zip", "legacy", "safetensors", "snapshot"]
"""A file's format. `torch.save` writes "zip", and wrote "legacy" before PyTorch 1.6."""


@dataclass(frozen=True)
class WeightFile:
    """The tensors of one checkpoint file."""

    path: Path
    state: State
    container: Container
    modules: Mapping[str, PickledModule] = field(default_factory=dict)
    """A snapshot's pickled modules by their dotted names; empty for other containers."""
    saved: Saved | None = None
    """The record in a file that `save_checkpoint` wrote."""

    def has(self, *prefixes: str) -> bool:
        return any(key.startswith(prefixes) for key in self.state)

    @property
    def hint(self) -> str:
        return f"its first tensor is {next(iter(self.state), 'missing')}"


@dataclass(frozen=True)
class Training:
    """The corners and the (height, width) that a checkpoint was trained with, as far as known."""

    corners: Corners | None
    """None if the user has to give it."""
    size: Size
    size_is: Literal["unknown", "usual", "known", "fixed"]
    """An unknown size is asked for, and a usual one is a default. Any other than a known size, or
    one that the weights' shapes fix, is refused."""
    assumed: bool = False
    """Whether this rests only on the files looking like the authors' release."""
    recorded: bool = False
    """Whether the file itself says so."""


class Network(nn.Module):
    """A PyTorch module that metafit can load and export.

    `forward` takes the signature's inputs and returns its outputs by name. Further tensors that it
    returns are compared with the bundle's too, if they pass between stages.
    """

    architecture: ClassVar[str]
    job: ClassVar[str]
    """Its name in a bundle, by which a pipeline finds it."""
    fp32_modules: tuple[str, ...] = ()
    """Modules that stay in FP32, like all between the last convolutions and an output."""
    touchy_modules: ClassVar[tuple[str, ...]] = ()
    """Modules to try in FP32 first if FP16 is too inexact, which may save a long search."""
    precisions: ClassVar[tuple[Precision, ...]] = get_args(Precision)
    size_step: ClassVar[int] = 32
    """Height and width must be multiples of this."""
    unused_keys: ClassVar[tuple[str, ...]] = ()
    """Keys in its checkpoints that are ignored, even if they hold NaN."""

    notice = ""
    """The licence notice that a bundle of this network must carry."""
    changed_source: Sequence[str] = ()
    """The classes and functions whose source, stored in the checkpoint, is not as published."""
    old_clothes: OldClothes = "remove"
    """Its bundles' default: "keep" lays the new top over the old, if it paints skin badly."""
    loaded_as: Training | None = None
    """The training settings of the checkpoint that it was loaded from."""
    arguments: dict[str, Any]
    """What its constructor was given, by position or name."""

    # Benchmarks put other implementations here, to time the network with and without our kernels.
    correlate: Correlate = staticmethod(correlation)
    sampler: Sampler = Sampler()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        network = super().__new__(cls)
        vars(network)["arguments"] = {str(at): x for at, x in enumerate(args)} | kwargs
        return network

    @classmethod
    def signature(cls, size: Size) -> Signature:
        raise NotImplementedError

    @classmethod
    def probe(cls, size: Size) -> Arrays:
        """Draw the self-check's input pixels. They ship in the bundle, so no real photo is used."""
        raise NotImplementedError

    @classmethod
    def recognises(cls, file: WeightFile) -> bool:
        """Tell by its keys whether a file holds this architecture, or a half of it."""
        return False

    @classmethod
    def shaped_like(cls, state: State) -> Self:
        """Make a network with the layer widths of `state`, without loading it."""
        raise NotImplementedError

    def trained_as(self, files: Sequence[WeightFile]) -> Training:
        raise NotImplementedError

    @classmethod
    def load(cls, files: Sequence[WeightFile]) -> Self:
        """Load the network from a checkpoint's files; by default there is one."""
        if len(files) > 1:
            raise CheckpointError(f"a {cls.architecture} checkpoint is one file; give only that")
        return cls.from_file(files[0])

    @classmethod
    def from_file(cls, file: WeightFile) -> Self:
        return cls.filled(file.state, str(file.path))

    @classmethod
    def filled(cls, state: State, source: str, as_in_file: AsInFile = str) -> Self:
        """Make the network from `state`, refusing any missing, extra or misshapen tensor."""
        refusal = f"{source} is not a whole {cls.architecture} checkpoint"
        try:
            with torch.device("meta"):  # no initial weights exist, so none can be left in place
                network = cls.shaped_like(state)
        except KeyError as error:
            raise CheckpointError(f"{refusal}: {as_in_file(error.args[0])} is missing") from error
        advice = ".\nIf a subclass has it, give --network."
        network.load_state_dict(network.matched(state, refusal, as_in_file, advice), assign=True)
        return network.eval()

    def matched(
        self, state: State, refusal: str, as_in_file: AsInFile, if_extra: str = ""
    ) -> dict[str, Tensor]:
        """Pick a tensor for each of this network's. Errors start with `refusal`."""

        def error(key: str, fault: str) -> CheckpointError:
            return CheckpointError(f"{refusal}: {as_in_file(key)} {fault}")

        slots = self.state_dict()
        for key in sorted(state.keys() - slots.keys() - set(self.unused_keys)):
            if state[key].is_floating_point() and not key.endswith("num_batches_tracked"):
                raise error(key, f"does not belong in it{if_extra}")
        for key, slot in slots.items():
            if key.endswith("num_batches_tracked"):
                count = state.get(key)
                is_count = count is not None and (count.dtype, count.ndim) == (torch.int64, 0)
                slots[key] = count if is_count else torch.tensor(0)
            elif key not in state:
                raise error(key, "is missing")
            elif state[key].shape != slot.shape:
                raise error(key, f"has shape {list(state[key].shape)}, not {list(slot.shape)}")
            else:
                slots[key] = state[key].to(slot.dtype)
        return slots

    @property
    def corners(self) -> Corners:
        return self.sampler.corners

    @corners.setter
    def corners(self, corners: Corners) -> None:
        self.sampler = replace(self.sampler, corners=corners)

    @classmethod
    def inputs(cls, pixels: Arrays) -> dict[str, Tensor]:
        """Convert one item's uint8 pixels to the tensors that `forward` takes."""
        height, width, _ = next(iter(pixels.values())).shape
        scaled = {}
        for x in cls.signature((height, width)).inputs:
            levels = torch.tensor(pixels[x.pixels]).permute(2, 0, 1)[None].contiguous()
            is_mask = x.kind == "mask"
            scaled[x.name] = (levels >= 128).float() if is_mask else levels / x.divisor + x.offset
        return scaled

    def answer(self, pixels: Arrays) -> dict[str, NDArray[Any]]:
        """Run one item in PyTorch, for the reference that a bundle is compared with."""
        inputs = self.inputs(pixels)
        with torch.inference_mode():
            made = self(*inputs.values())
        needed = [x.name for x in self.signature(next(iter(pixels.values())).shape[:2]).outputs]
        named = isinstance(made, dict) and all(name in made for name in needed)
        if not (named and all(isinstance(x, Tensor) and x.ndim for x in made.values())):
            raise BuildError(
                f"in eval mode, {type(self).__name__}.forward must return a dict of batches of "
                f"tensors, among them {', '.join(needed)}"
            )
        return {name: value[0].numpy() for name, value in made.items()}
