"""The base class and shared layers of the networks that warp a garment onto a person."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from metafit.bundle.measures import Arrays
from metafit.bundle.signature import Cut, Input, Output, Signature, Size
from metafit.errors import CheckpointError
from metafit.models.network import AsInFile, Network, State, Training, WeightFile

LEVELS = 5
COST_CHANNELS = 49
VITON_SIZE = (256, 192)
"""The (height, width) of VITON, the data set that the published networks were trained on."""


class WarpingNetwork(Network):
    """Two encoders make pyramids, a flow warps the garment, and a generator blends it in."""

    architecture, job = "custom", "tryon"

    person_encoder: nn.Module
    garment_encoder: nn.Module
    """Each gives a feature pyramid, coarsest level first."""
    generator: nn.Module
    """Gives the rendered picture, and how much of the warped garment to lay over it."""

    def __init__(self) -> None:
        super().__init__()
        self.last_trained_at: list[Size] = []
        """The size of its last call with gradients; a list, which DataParallel's copies share."""
        self.register_forward_hook(_note_training_size)

    @classmethod
    def state_in(cls, files: Sequence[WeightFile]) -> tuple[State, AsInFile]:
        """Collect the tensors of a checkpoint's files under this network's names."""
        if len(files) > 1:
            raise CheckpointError(f"a {cls.architecture} checkpoint is one file; give only that")
        return files[0].state, str

    def trained_as(self, files: Sequence[WeightFile]) -> Training:
        return Training(None, VITON_SIZE, "unknown")

    @classmethod
    def signature(cls, size: Size) -> Signature:
        return Signature(
            inputs=(
                Input("person", "person", size),
                Input("garment", "garment", size),
                Input("mask", "garment", size, "mask"),
            ),
            outputs=(
                Output("tryon", "picture", pixels="picture"),
                Output("flow", "flow"),
                Output("warped_garment", "map"),
                Output("warped_mask", "mask"),
                Output("blend_mask", "map"),
            ),
            cuts=(
                Cut("person", photo="person"),
                Cut("garment", photo="garment"),
                Cut("warp", makes=("flow", "warped_garment", "warped_mask")),
                Cut("generate"),
            ),
        )

    @classmethod
    def probe(cls, size: Size) -> Arrays:
        from metafit.models.drawn_probe import figure_and_shirt  # a GPU machine may lack Pillow

        return figure_and_shirt(size)

    def estimate_flow(self, person: Sequence[Tensor], garment: Sequence[Tensor]) -> Tensor:
        raise NotImplementedError

    def blend_mask(self, opacity: Tensor, warped_mask: Tensor) -> Tensor:
        return opacity * warped_mask

    def forward(self, person: Tensor, garment: Tensor, mask: Tensor) -> dict[str, Tensor]:
        garment = garment * mask
        pyramids = {"person": self.person_encoder(person), "garment": self.garment_encoder(garment)}

        flow = self.estimate_flow(*pyramids.values())
        warped_garment = self.sampler.sample(garment, flow)
        warped_mask = self.sampler.sample(mask, flow, padding="zeros")

        rendered, opacity = self.generator(person, warped_garment, warped_mask)
        blend_mask = self.blend_mask(opacity, warped_mask)
        return {
            "tryon": composite(warped_garment, rendered, blend_mask),
            "flow": flow,
            "warped_garment": warped_garment,
            "warped_mask": warped_mask,
            "blend_mask": blend_mask,
            **{
                f"{photo}_features_{level}": features
                for photo, pyramid in pyramids.items()
                for level, features in enumerate(pyramid)
            },
        }


def _note_training_size(network: WarpingNetwork, _: object, made: object) -> None:
    picture = made.get("tryon") if isinstance(made, dict) else None
    exporting = torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    if isinstance(picture, Tensor) and picture.requires_grad and not exporting:
        network.last_trained_at[:] = [(picture.shape[-2], picture.shape[-1])]


def composite(warped_garment: Tensor, rendered: Tensor, blend_mask: Tensor) -> Tensor:
    return warped_garment * blend_mask + rendered * (1 - blend_mask)


def leaky(x: Tensor) -> Tensor:
    return functional.leaky_relu(x, 0.1)


def conv3x3(inputs: int, outputs: int, *, stride: int = 1, bias: bool = False) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=bias)


class OffsetHead(nn.Module):
    """Predicts a displacement in pixels."""

    def __init__(self, inputs: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(
            conv3x3(before, after, bias=True) for before, after in pairwise([inputs, *widths])
        )
        self.offset = conv3x3(widths[-1], 2, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        for conv in self.hidden:
            x = leaky(conv(x))
        offset: Tensor = self.offset(x)
        return offset


def output_widths(state: State, pattern: str, count: int = LEVELS) -> list[int]:
    """List the output channels of the layers `pattern.format(0)`, `.format(1)` and so on."""
    return [state[f"{pattern.format(index)}.weight"].shape[0] for index in range(count)]
