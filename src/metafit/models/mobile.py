"""MobileNetV2's layers, and DM-VTON's generator, which is made of them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn

from metafit.models.generator import Names
from metafit.models.network import State, WeightFile
from metafit.models.sampling import upsample_nearest
from metafit.models.warping import conv3x3

_EXPANSION = 6
_STRIDES = (2, 2, 2, 1, 2, 1)
_SKIPS = (5, 3, 2, 1)
"""The encoder layers that have skip connections to the decoder, coarsest first."""


def stem(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU6())


def block(inputs: int, outputs: int, stride: int = 1, expansion: int = _EXPANSION) -> nn.Sequential:
    """Make an inverted bottleneck. It has no skip connection, as all here change the width."""
    hidden = inputs * expansion
    return nn.Sequential(*stem(inputs, hidden, 1), *_short_block(hidden, outputs, stride))


def _short_block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    depthwise, projection = stem(inputs, inputs, 3, stride, inputs), stem(inputs, outputs, 1)
    return nn.Sequential(*depthwise, *list(projection)[:-1])


class MobileGenerator(nn.Module):
    def __init__(self, widths: Sequence[int] = (32, 16, 24, 32, 64, 96, 160, 320, 512)) -> None:
        super().__init__()
        blocks = zip(pairwise(widths[1:-1]), _STRIDES, strict=True)
        self.down = nn.ModuleList(
            [
                stem(7, widths[0], 3, stride=2),
                _short_block(widths[0], widths[1]),
                *(block(inputs, outputs, stride) for (inputs, outputs), stride in blocks),
                stem(widths[-2], widths[-1], 1),
            ]
        )
        skips = [widths[layer] for layer in _SKIPS]
        self.up = nn.ModuleList(
            nn.ConvTranspose2d(inputs, outputs, 4, stride=2, padding=1)
            for inputs, outputs in pairwise([widths[-1], *skips])
        )
        self.merge = nn.ModuleList(block(2 * width, width) for width in skips)
        self.output = conv3x3(skips[-1], 4)

    @staticmethod
    def recognises(file: WeightFile) -> bool:
        return file.has("backbone.features.") and file.has("invres")

    @classmethod
    def shaped_like(cls, state: State) -> Self:
        last_convolutions = ("0.0", "1.3", *(f"{layer}.6" for layer in range(2, 8)), "8.0")
        return cls([len(state[f"generator.down.{conv}.weight"]) for conv in last_convolutions])

    @classmethod
    def names(cls) -> Names:
        for layer in range(9):
            inner = "" if layer in (0, 8) else ".conv"
            yield f"backbone.features.{layer}{inner}", f"generator.down.{layer}"
        for step in range(len(_SKIPS)):
            yield f"dconv{step + 1}", f"generator.up.{step}"
            yield f"invres{step + 1}.conv", f"generator.merge.{step}"
        yield "conv_last", "generator.output"

    def forward(
        self, person: Tensor, warped_garment: Tensor, warped_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        x = torch.cat([person, warped_garment, warped_mask], 1)
        passed = []
        for layer in self.down:
            passed.append(x := layer(x))
        for skip, up, merge in zip(_SKIPS, self.up, self.merge, strict=True):
            x = merge(torch.cat([passed[skip], up(x)], 1))
        x = self.output(upsample_nearest(x))
        return torch.tanh(x[:, :3]), torch.sigmoid(x[:, 3:])
