"""The U-Net that blends a warped garment into a photo."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from metafit.models.layers import conv3x3
from metafit.models.sampling import upsample_nearest

LayerOfWidth = Callable[[int], nn.Module]


class Level(nn.Sequential):
    def __init__(self, conv: nn.Conv2d, norm: LayerOfWidth, block: LayerOfWidth) -> None:
        super().__init__()
        width = conv.out_channels
        self.conv = conv
        self.norm = norm(width)
        self.relu = nn.ReLU()
        self.blocks = nn.Sequential(block(width), block(width))


class Generator(nn.Module):
    """Gives the rendered picture, and how much of the warped garment to lay over it."""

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


def composite(warped_garment: Tensor, rendered: Tensor, blend_mask: Tensor) -> Tensor:
    return warped_garment * blend_mask + rendered * (1 - blend_mask)
