"""`pfafn-lite`: PF-AFN's two stages with plain encoders and one additive flow head a level."""

import filecmp
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from metafit.models.generator import UNet
from metafit.models.network import State, Training, WeightFile
from metafit.models.sampling import upsample_bilinear, upsample_nearest
from metafit.models.warping import (
    COST_CHANNELS,
    LEVELS,
    VITON_SIZE,
    WarpingNetwork,
    conv3x3,
    output_widths,
)
from metafit.plugins.torch_ops import correlation, offset_to_flow

BUILT_IN = Path(__file__).with_name("builtin.safetensors")

# Coarsest level first. The encoders are shallow, so seeing the whole pose falls to the heads.
HEAD_DILATIONS = ((1, 2, 1, 1), (1, 2, 4, 1), (1, 2, 4, 1), (1, 2, 1), (1,))


def _normalised(conv: nn.Conv2d) -> nn.Sequential:
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU())


class PyramidLevel(nn.Module):
    def __init__(self, coarser_width: int, width: int) -> None:
        super().__init__()
        self.lateral = nn.Conv2d(width, width, 1)
        self.project = (
            nn.Identity()
            if coarser_width == width
            else nn.Conv2d(coarser_width, width, 1, bias=False)
        )
        self.smooth = conv3x3(width, width, bias=True)

    def forward(self, features: Tensor, coarser: Tensor) -> Tensor:
        merged: Tensor = self.smooth(
            self.lateral(features) + upsample_nearest(self.project(coarser))
        )
        return merged


class Encoder(nn.Module):
    """Turns a picture into a feature pyramid, coarsest level first."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            _normalised(conv3x3(inputs, width, stride=2))
            for inputs, width in pairwise([3, *widths])
        )
        self.pyramid = nn.ModuleList(PyramidLevel(*pair) for pair in pairwise(widths[::-1]))

    def forward(self, x: Tensor, levels: int = LEVELS) -> list[Tensor]:
        encoded = []
        for level in self.levels:
            x = level(x)
            encoded.append(x)
        pyramid = [encoded.pop()]
        for level in self.pyramid[: levels - 1]:
            pyramid.append(level(encoded.pop(), pyramid[-1]))
        return pyramid


class FlowHead(nn.Module):
    """Predicts a displacement in pixels."""

    def __init__(self, inputs: int, width: int, dilations: Sequence[int]) -> None:
        super().__init__()
        self.reduce = _normalised(nn.Conv2d(inputs, width, 1, bias=False))
        self.context = nn.ModuleList(
            _normalised(nn.Conv2d(width, width, 3, padding=step, dilation=step, bias=False))
            for step in dilations
        )
        self.offset = conv3x3(width, 2, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        x = self.reduce(x)
        for layer in self.context:
            x = x + layer(x)
        offset: Tensor = self.offset(x)
        return offset


class GeneratorBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1, padding_mode="reflect", bias=False)
        self.norm1 = nn.InstanceNorm2d(width, affine=True)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, padding_mode="reflect", bias=False)
        self.norm2 = nn.InstanceNorm2d(width, affine=True)

    def forward(self, x: Tensor) -> Tensor:
        hidden = torch.relu(self.norm1(self.conv1(x)))
        return torch.add(x, self.norm2(self.conv2(hidden)))


class PfafnLite(WarpingNetwork):
    """metafit's own small try-on network, and the architecture of the built-in model.

    Call it with a person and a garment (N × 3 × H × W, from −1 to 1) and the garment's mask
    (N × 1 × H × W, 0 or 1). It returns a dict whose "tryon" is the picture.
    """

    architecture = "pfafn-lite"

    def __init__(
        self,
        encoder_widths: Sequence[int] = (64, 128, 256, 256, 256),
        head_widths: Sequence[int] = (128, 128, 128, 128, 128),
        generator_widths: Sequence[int] = (64, 128, 256, 512, 512),
    ) -> None:
        """Encoder and generator widths go from fine to coarse, the heads' from coarse to fine."""
        super().__init__()
        self.person_encoder = Encoder(encoder_widths)
        self.garment_encoder = Encoder(encoder_widths)
        self.heads = nn.ModuleList(
            FlowHead(COST_CHANNELS + features + 2, width, dilations)
            for features, width, dilations in zip(
                encoder_widths[::-1], head_widths, HEAD_DILATIONS, strict=True
            )
        )
        self.generator: UNet = UNet(generator_widths, GeneratorBlock)
        # No norm follows these two. Without biases they could not undo the tanh, which they must
        # do to hand the person through unchanged.
        outer = generator_widths[0]
        self.generator.down[0].conv = conv3x3(7, outer, stride=2, bias=True)
        self.generator.output = conv3x3(2 * outer, 4, bias=True)

    @classmethod
    def recognises(cls, file: WeightFile) -> bool:
        return file.has("person_encoder.", "heads.0.reduce.")

    @classmethod
    def shaped_like(cls, state: State) -> Self:
        return cls(
            output_widths(state, "person_encoder.levels.{}.0"),
            output_widths(state, "heads.{}.reduce.0"),
            output_widths(state, "generator.down.{}.conv"),
        )

    def trained_as(self, files: Sequence[WeightFile]) -> Training:
        built_in = filecmp.cmp(files[0].path, BUILT_IN, shallow=False)
        return Training("aligned", VITON_SIZE, "known" if built_in else "usual")

    def displacements(
        self,
        person: Sequence[Tensor],
        garment: Sequence[Tensor],
        correlate: Callable[[Tensor, Tensor], Tensor] = correlation,
    ) -> list[Tensor]:
        """Predict each level's displacement in pixels, already doubled for the next level."""
        levels: list[Tensor] = []
        for head, features, source in zip(self.heads, person, garment, strict=False):
            if levels:
                coarse = levels[-1]
                source = self.sampler.sample(source, offset_to_flow(coarse))
            else:
                coarse = features[:, :2].float() * 0  # zeros that follow the batch size
            evidence = [correlate(features, source), features, coarse.to(features.dtype)]
            levels.append(2 * upsample_bilinear(coarse + head(torch.cat(evidence, 1))))
        return levels

    def estimate_flow(self, person: Sequence[Tensor], garment: Sequence[Tensor]) -> Tensor:
        return offset_to_flow(self.displacements(person, garment, self.correlate)[-1])

    def blend_mask(self, opacity: Tensor, warped_mask: Tensor) -> Tensor:
        return opacity
