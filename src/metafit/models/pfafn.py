"""PF-AFN as its released checkpoints hold it (Ge et al., CVPR 2021)."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn

from metafit.models.generator import Generator, composite
from metafit.models.layers import COST_CHANNELS, OffsetHead, conv3x3, leaky
from metafit.models.network import Correlate, TryOnNetwork, named_features, output_widths
from metafit.models.sampling import Sampler, offset_to_flow, upsample_flow, upsample_nearest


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


class FlowLevel(nn.Module):
    """Improves the coarser level's flow twice, by matching and then by looking, and doubles it."""

    def __init__(self, pyramid_width: int, head_widths: Sequence[int]) -> None:
        super().__init__()
        self.match = OffsetHead(COST_CHANNELS, head_widths)
        self.refine = OffsetHead(2 * pyramid_width, head_widths)

    def forward(
        self,
        person: Tensor,
        garment: Tensor,
        coarse: Tensor | None,
        correlate: Correlate,
        sampler: Sampler,
    ) -> Tensor:
        warped = garment if coarse is None else sampler.sample(garment, coarse)
        offset = self.match(leaky(correlate(warped, person)))
        flow = offset_to_flow(offset) if coarse is None else sampler.compose(coarse, offset)
        offset = self.refine(torch.cat([sampler.sample(garment, flow), person], 1))
        return upsample_flow(sampler.compose(flow, offset))


class GeneratorBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.norm1 = conv3x3(width, width), nn.BatchNorm2d(width)
        self.conv2, self.norm2 = conv3x3(width, width), nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        hidden = torch.relu(self.norm1(self.conv1(x)))
        return torch.relu(x + self.norm2(self.conv2(hidden)))


class Pfafn(TryOnNetwork):
    architecture = "pfafn"

    def __init__(
        self,
        encoder_widths: Sequence[int] = (64, 128, 256, 256, 256),
        pyramid_width: int = 256,
        head_widths: Sequence[int] = (128, 64, 32),
        generator_widths: Sequence[int] = (64, 128, 256, 512, 512),
    ) -> None:
        super().__init__()
        self.person_encoder = Encoder(encoder_widths, pyramid_width)
        self.garment_encoder = Encoder(encoder_widths, pyramid_width)
        self.flow = nn.ModuleList(FlowLevel(pyramid_width, head_widths) for _ in encoder_widths)
        self.generator = Generator(generator_widths, GeneratorBlock)

    @classmethod
    def shaped_like(cls, state: Mapping[str, Tensor]) -> Self:
        return cls(
            output_widths(state, "person_encoder.levels.{}.0.conv"),
            output_widths(state, "person_encoder.smooth.{}")[0],
            output_widths(state, "flow.0.match.hidden.{}", 3),
            output_widths(state, "generator.down.{}.conv"),
        )

    def forward(self, person: Tensor, garment: Tensor, mask: Tensor) -> dict[str, Tensor]:
        garment = garment * mask
        person_pyramid = self.person_encoder(person)
        garment_pyramid = self.garment_encoder(garment)

        flow = None
        for level, *features in zip(self.flow, person_pyramid, garment_pyramid, strict=True):
            flow = level(*features, flow, self.correlate, self.sampler)
        assert flow is not None
        warped_garment = self.sampler.sample(garment, flow)
        warped_mask = self.sampler.sample(mask, flow, padding="zeros")

        rendered, opacity = self.generator(person, warped_garment, warped_mask)
        blend_mask = opacity * warped_mask
        return {
            "tryon": composite(warped_garment, rendered, blend_mask),
            "flow": flow,
            "warped_garment": warped_garment,
            "warped_mask": warped_mask,
            "blend_mask": blend_mask,
            **named_features(person_pyramid, garment_pyramid),
        }
