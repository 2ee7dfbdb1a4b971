"""PF-AFN as its released checkpoints hold it (Ge et al., CVPR 2021)."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise, product
from typing import Self

import torch
from torch import Tensor, nn

from metafit.models.generator import Names, ResidualGenerator
from metafit.models.halves import TwoFileNetwork, generator_like, half_of
from metafit.models.network import State, WeightFile
from metafit.models.sampling import Sampler, upsample_bilinear, upsample_nearest
from metafit.models.warping import (
    COST_CHANNELS,
    LEVELS,
    OffsetHead,
    conv3x3,
    leaky,
    output_widths,
)
from metafit.plugins.torch_ops import offset_to_flow


class PreActivatedConv(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(inputs)
        self.relu = nn.ReLU()
        self.conv = conv3x3(inputs, outputs, stride=stride)


class EncoderBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = PreActivatedConv(width, width)
        self.second = PreActivatedConv(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(x, self.second(self.first(x)))


class Encoder(nn.Module):
    """Turns a picture into a feature pyramid, coarsest level first."""

    def __init__(self, widths: Sequence[int], pyramid_width: int) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            nn.Sequential(
                PreActivatedConv(inputs, width, stride=2), EncoderBlock(width), EncoderBlock(width)
            )
            for inputs, width in pairwise([3, *widths])
        )
        self.lateral = nn.ModuleList(nn.Conv2d(width, pyramid_width, 1) for width in widths[::-1])
        self.smooth = nn.ModuleList(
            conv3x3(pyramid_width, pyramid_width, bias=True) for _ in widths
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        encoded = []
        for level in self.levels:
            x = level(x)
            encoded.append(x)
        pyramid: list[Tensor] = []
        for features, lateral, smooth in zip(encoded[::-1], self.lateral, self.smooth, strict=True):
            merged = lateral(features)
            if pyramid:
                merged = merged + upsample_nearest(pyramid[-1])
            pyramid.append(smooth(merged))
        return pyramid

    @staticmethod
    def names() -> Names:
        """Pair the authors' layer names with ours, for both encoders."""
        sides = (("cond", "person_encoder"), ("image", "garment_encoder"))
        for (side, encoder), level in product(sides, range(LEVELS)):
            yield f"{side}_FPN.adaptive.{level}", f"{encoder}.lateral.{level}"
            yield f"{side}_FPN.smooth.{level}", f"{encoder}.smooth.{level}"
            theirs, ours = f"{side}_features.encoders.{level}", f"{encoder}.levels.{level}"
            yield f"{theirs}.0.block.0", f"{ours}.0.norm"
            yield f"{theirs}.0.block.2", f"{ours}.0.conv"
            layers = {0: "first.norm", 2: "first.conv", 3: "second.norm", 5: "second.conv"}
            for block, (position, layer) in product((1, 2), layers.items()):
                yield f"{theirs}.{block}.block.{position}", f"{ours}.{block}.{layer}"


class FlowLevel(nn.Module):
    """Corrects the coarser level's flow by matching, then by refinement, and upsamples it."""

    def __init__(self, match: nn.Module, pyramid_width: int, head_widths: Sequence[int]) -> None:
        super().__init__()
        self.match = match
        self.refine = OffsetHead(2 * pyramid_width, head_widths)

    def forward(
        self,
        person: Tensor,
        garment: Tensor,
        coarse: Tensor | None,
        sampler: Sampler,
        evidence: Callable[[Tensor], object],
    ) -> Tensor:
        """`evidence` turns the garment, as warped so far, into what `match` reads."""
        warped = garment if coarse is None else sampler.sample(garment, coarse)
        offset = self.match(evidence(warped))
        flow = offset_to_flow(offset) if coarse is None else sampler.compose(coarse, offset)
        offset = self.refine(torch.cat([sampler.sample(garment, flow), person], 1))
        return upsample_bilinear(sampler.compose(flow, offset))


def head_names(theirs: str, ours: str) -> Names:
    """Pair the authors' layer names with ours, for one `OffsetHead` at every level."""
    layers = {0: "hidden.0", 2: "hidden.1", 4: "hidden.2", 6: "offset"}
    for level, (position, layer) in product(range(LEVELS), layers.items()):
        yield f"aflow_net.{theirs}.{level}.{position}", f"flow.{level}.{ours}.{layer}"


class CorrelatingNetwork(TwoFileNetwork):
    """PF-AFN's flow, which matches the two pyramids by their correlation, between any encoders."""

    def __init__(
        self,
        encoder: Callable[[], nn.Module],
        pyramid_width: int,
        head_widths: Sequence[int],
        generator: nn.Module,
    ) -> None:
        super().__init__()
        self.person_encoder, self.garment_encoder = encoder(), encoder()
        self.flow = nn.ModuleList(
            FlowLevel(OffsetHead(COST_CHANNELS, head_widths), pyramid_width, head_widths)
            for _ in range(LEVELS)
        )
        self.generator = generator

    @classmethod
    def warp_names(cls) -> Names:
        yield from head_names("netMain", "match")
        yield from head_names("netRefine", "refine")

    def estimate_flow(self, person: Sequence[Tensor], garment: Sequence[Tensor]) -> Tensor:
        flow: Tensor | None = None
        for level, features, source in zip(self.flow, person, garment, strict=True):
            flow = level(features, source, flow, self.sampler, partial(self._costs, features))
        assert flow is not None
        return flow

    def _costs(self, person: Tensor, warped: Tensor) -> Tensor:
        return leaky(self.correlate(warped, person))


class Pfafn(CorrelatingNetwork):
    architecture = "pfafn"
    released_names, released_container = ("warp_model_final.pth", "gen_model_final.pth"), "legacy"

    def __init__(
        self,
        encoder_widths: Sequence[int] = (64, 128, 256, 256, 256),
        pyramid_width: int = 256,
        head_widths: Sequence[int] = (128, 64, 32),
        generator: nn.Module | None = None,
    ) -> None:
        encoder = partial(Encoder, encoder_widths, pyramid_width)
        super().__init__(encoder, pyramid_width, head_widths, generator or ResidualGenerator())

    @classmethod
    def recognises(cls, file: WeightFile) -> bool:
        """Match either half or the whole. Its relatives match too, so they are tried first."""
        return half_of(file) is not None or file.has("person_encoder.smooth.")

    @classmethod
    def warp_names(cls) -> Names:
        yield from Encoder.names()
        yield from super().warp_names()

    @classmethod
    def shaped_like(cls, state: State) -> Self:
        return cls(
            output_widths(state, "person_encoder.levels.{}.0.conv"),
            output_widths(state, "person_encoder.smooth.{}")[0],
            output_widths(state, "flow.0.match.hidden.{}", 3),
            generator_like(state),
        )
