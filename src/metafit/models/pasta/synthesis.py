"""The generator's two passes: one finds where the new clothes lie, and one paints the picture."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from metafit.models.pasta.layers import (
    ROOT_2,
    Conv,
    Head,
    Residual,
    SpadeBlock,
    Styled,
    doubled,
    per_item,
)

CANVAS, LEFT, RIGHT = 512, 96, 416
CLASSES = 7
_TOP, _TROUSERS, _SKIRT, _DRESS = 1, 2, 3, 4
_MARGIN = 4  # The last three convolutions reach 3 columns, and Winograd's tiles are 4 wide.


class Block(nn.Module):
    def __init__(self, side: int, width: int, *, noise: bool, classes: int = 0) -> None:
        """`width` is the number of channels of the block at 512 × 512."""
        super().__init__()
        inputs, outputs, style = (min(8, n) * width for n in (1024 // side, 512 // side, 8))
        self.side = side
        if side > 8:
            self.conv0 = Styled(inputs, outputs, side, style, up=True, noise=noise)
        else:
            self.const = nn.Parameter(torch.empty(outputs, side, side))  # never read
        self.conv1 = Styled(outputs, outputs, side, style, up=False, noise=noise)
        self.torgb = Head(outputs, style, classes)
        if side >= 64:
            self.merge_conv = Conv(outputs + width, outputs, 1)

    def forward(self, x: Tensor, style: Tensor, kept: Mapping[int, Tensor]) -> Tensor:
        x = self.styled(x, style)
        return self.merge_conv(torch.cat([x, kept[self.side]], 1)) if self.side in kept else x

    def styled(self, x: Tensor, style: Tensor) -> Tensor:
        return torch.as_tensor(self.conv1(self.conv0(x, style) if self.side > 8 else x, style))


class LayoutBlock(Block):
    def forward(self, x: Tensor, style: Tensor, kept: Mapping[int, Tensor]) -> Tensor:
        """Score each class. Only the head reads the merged map, so the two are folded together."""
        head, (weight, bias) = self.torgb, self.merge_conv.scaled()
        assert bias is not None
        matrices = head.matrices(style, head.m_weight1)
        of_x, of_kept = (
            matrices @ half for half in (weight[:, : len(bias), 0, 0], weight[:, len(bias) :, 0, 0])
        )
        offsets = (matrices @ bias[:, None] + head.m_bias1[:, None])[..., None]
        scores = per_item(of_x, self.styled(x, style)) + per_item(of_kept, kept[CANVAS]) + offsets
        return torch.as_tensor(head.clamp(scores))


class TextureBlock(Block):
    def __init__(self, width: int, *, noise: bool) -> None:
        super().__init__(CANVAS, width, noise=noise)
        self.spade_b512 = SpadeBlock(width, 1)

    def colours(self, x: Tensor, style: Tensor, layout: Tensor) -> Tensor:
        """Compute RGB in the photo's columns, with the last two convolutions in the head."""
        block, head = self.spade_b512, self.torgb
        short, long = block.branches(x, layout, slice(LEFT - _MARGIN, RIGHT + _MARGIN))
        matrices = head.matrices(style, head.weight)
        by_tap = block.conv1.scaled()[0].permute(0, 2, 3, 1).flatten(1)
        taps = per_item((matrices @ by_tap).view(len(x), 27, -1), long)
        centres = per_item(matrices @ block.skip.scaled()[0].flatten(1), short)
        # A fixed convolution moves each tap's map to its place, and adds them up.
        eye = torch.eye(27, dtype=x.dtype, device=x.device).view(3, 9, 27).mT.reshape(3, 27, 3, 3)
        sums = torch.cat([eye, eye[:, 4::9]], 1)
        colours = functional.conv2d(torch.cat([taps, centres], 1), sums, head.bias, padding=1)
        return torch.as_tensor(head.clamp(colours[..., _MARGIN:-_MARGIN]))


class Spreading(nn.Module):
    """Fills the parts of a garment's region that no patch covers with its mean features."""

    def forward(self, features: Tensor, region: Tensor, seen: Tensor) -> Tensor:
        known, count = features * seen, seen.sum((2, 3), keepdim=True)
        mean = known.sum((2, 3), keepdim=True) / torch.where(count > 10, count, 65536.0)
        return (known + mean * (region - seen)).to(features.dtype)


class Synthesis(nn.Module):
    def __init__(self, width: int, *, noise: bool) -> None:
        super().__init__()
        for side in (8, 16, 32, 64, 128, 256):
            self.add_module(f"b{side}", Block(side, width, noise=noise))
        self.b512 = LayoutBlock(CANVAS, width, noise=noise, classes=CLASSES)
        self.spade_b256_1, self.spade_b256_2 = (SpadeBlock(2 * width, 2 * width) for _ in range(2))
        self.texture_b512 = TextureBlock(width, noise=noise)
        self.spade_encoder = nn.ModuleList(
            [
                Conv(3, width, 7),
                Residual(width, width, down=False),
                Residual(width, 2 * width, down=True),
            ]
        )
        self.spreading = Spreading()

    def coarse(
        self, x: Tensor, style: Tensor, kept: Mapping[int, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return features and RGB at 256 × 256, and the layout's scores."""
        rgb = None
        for block in self.children():
            if type(block) is Block:
                x = block(x, style, kept)
                rgb = block.torgb(x, style) if rgb is None else doubled(rgb) + block.torgb(x, style)
        assert rgb is not None
        return x, rgb, self.b512(x, style, kept)

    def guide(self, upper: Tensor, lower: Tensor, layout: Tensor) -> Tensor:
        """Encode the two pasted garments, each where the layout puts it."""
        top = self._garment(upper, (layout == _TOP) | (layout == _DRESS))
        return top + self._garment(lower, (layout == _TROUSERS) | (layout == _SKIRT))

    def fine(
        self, x: Tensor, guide: Tensor, style: Tensor, kept: Mapping[int, Tensor], layout: Tensor
    ) -> Tensor:
        x = self.spade_b256_2(self.spade_b256_1(x, guide), guide)
        return self.texture_b512.colours(self.texture_b512(x, style, kept), style, layout)

    def _garment(self, pasted: Tensor, inside: Tensor) -> Tensor:
        stem, first, second = self.spade_encoder
        region = inside.to(pasted.dtype)
        features = second(first(stem(region * pasted + (region - 1), ROOT_2).relu()))
        not_black = pasted[..., ::2, ::2].amax(1, keepdim=True) > -1 + 1 / 255
        region = region[..., ::2, ::2].float()
        return torch.as_tensor(self.spreading(features, region, region * not_black.float()))
