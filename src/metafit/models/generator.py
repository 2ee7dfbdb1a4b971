"""The U-Net that blends a warped garment into a photo."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Self

import torch
from torch import Tensor, nn

from metafit.models.network import State, WeightFile
from metafit.models.sampling import upsample_nearest
from metafit.models.warping import LEVELS, conv3x3, output_widths

Names = Iterator[tuple[str, str]]
"""Pairs of the authors' name for a layer, or for a group of layers, and ours."""
LayerOfWidth = Callable[[int], nn.Module]


class Level(nn.Sequential):
    def __init__(self, conv: nn.Conv2d, norm: LayerOfWidth, block: LayerOfWidth) -> None:
        super().__init__()
        width = conv.out_channels
        self.conv = conv
        self.norm = norm(width)
        self.relu = nn.ReLU()
        self.blocks = nn.Sequential(block(width), block(width))


class UNet(nn.Module):
    def __init__(
        self, widths: Sequence[int], block: LayerOfWidth, norm: LayerOfWidth = nn.BatchNorm2d
    ) -> None:
        super().__init__()
        innermost = len(widths) - 1
        self.down = nn.ModuleList(
            Level(
                conv3x3(inputs, width, stride=2),
                norm if 0 < depth < innermost else nn.Identity,
                block,
            )
            for depth, (inputs, width) in enumerate(zip([7, *widths], widths, strict=False))
        )
        self.up = nn.ModuleList(
            Level(
                conv3x3(widths[depth] * (1 if depth == innermost else 2), widths[depth - 1]),
                norm,
                block,
            )
            for depth in range(innermost, 0, -1)
        )
        self.output = conv3x3(2 * widths[0], 4)

    def forward(
        self, person: Tensor, warped_garment: Tensor, warped_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        x = torch.cat([person, warped_garment, warped_mask], 1)
        skips = []
        for level in self.down:
            x = level(x)
            skips.append(x)
        for level, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            x = torch.cat([skip, level(upsample_nearest(x))], 1)
        x = self.output(upsample_nearest(x))
        return torch.tanh(x[:, :3]), torch.sigmoid(x[:, 3:])


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.norm1 = conv3x3(width, width), nn.BatchNorm2d(width)
        self.conv2, self.norm2 = conv3x3(width, width), nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        hidden = torch.relu(self.norm1(self.conv1(x)))
        return torch.relu(x + self.norm2(self.conv2(hidden)))


class ResidualGenerator(UNet):
    """PF-AFN's generator: a U-Net of residual blocks."""

    def __init__(self, widths: Sequence[int] = (64, 128, 256, 512, 512)) -> None:
        super().__init__(widths, ResidualBlock)

    @staticmethod
    def recognises(file: WeightFile) -> bool:
        """Look for residual blocks, since other U-Nets nest their keys alike."""
        return any(re.match(r"model\.model\.\d+\.block\.", key) for key in file.state)

    @classmethod
    def shaped_like(cls, state: State) -> Self:
        return cls(output_widths(state, "generator.down.{}.conv"))

    @classmethod
    def names(cls, depth: int = 0, prefix: str = "model.model") -> Names:
        """Pair the authors' layer names with ours. Their levels are lists nested in each other."""
        slots = (f"{prefix}.{position}" for position in count())
        innermost = depth == LEVELS - 1
        yield from _level(slots, f"generator.down.{depth}", has_norm=depth > 0 and not innermost)
        if not innermost:
            yield from cls.names(depth + 1, f"{next(slots)}.model")
        next(slots)  # the upsampling
        if depth == 0:
            yield next(slots), "generator.output"
        else:
            yield from _level(slots, f"generator.up.{LEVELS - 1 - depth}", has_norm=True)


def _level(slots: Iterator[str], ours: str, *, has_norm: bool) -> Names:
    yield next(slots), f"{ours}.conv"
    if has_norm:
        yield next(slots), f"{ours}.norm"
    next(slots)  # the ReLU
    for block in range(2):
        theirs = next(slots)
        for position, layer in {0: "conv1", 1: "norm1", 3: "conv2", 4: "norm2"}.items():
            yield f"{theirs}.block.{position}", f"{ours}.blocks.{block}.{layer}"
