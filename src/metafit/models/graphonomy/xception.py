"""Graphonomy's backbone."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def convolution(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


class Separable(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, stride: int = 1, dilation: int = 1, relu: bool = False
    ) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(inputs, inputs, 3, stride, dilation, dilation, inputs, False)
        self.depthwise_bn = nn.BatchNorm2d(inputs)
        self.pointwise = convolution(inputs, outputs)
        self.pointwise_bn = nn.BatchNorm2d(outputs)
        self.activation = nn.ReLU() if relu else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = self.activation(self.depthwise_bn(self.depthwise(x)))
        return torch.as_tensor(self.activation(self.pointwise_bn(self.pointwise(x))))


class Block(nn.Module):
    def __init__(
        self,
        widths: Sequence[int],
        stride: int = 1,
        names: tuple[str, str, str] = ("rep.1", "rep.3", "rep.5"),
    ) -> None:
        """`widths` are the input's channels, followed by each layer's."""
        super().__init__()
        (inputs, *_, outputs), self._names = widths, names
        layers = map(Separable, widths, widths[1:], (1, 1, stride))
        for name, layer in zip(names, layers, strict=True):
            if not hasattr(self, group := name.partition(".")[0]):
                self.add_module(group, nn.Module())
            self.set_submodule(name, layer)
        projects = inputs != outputs or stride > 1
        self.skip = convolution(inputs, outputs, 1, stride) if projects else nn.Identity()
        self.skipbn = nn.BatchNorm2d(outputs) if projects else nn.Identity()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the block's output, and its second layer's."""
        first, second, third = map(self.get_submodule, self._names)
        x = x.relu()
        inner = second(first(x).relu())
        return third(inner.relu()) + self.skipbn(self.skip(x)), inner


class Xception(nn.Module):
    def __init__(self, width: int, middle: int, blocks: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = convolution(3, width, 3, 2), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = convolution(width, 2 * width, 3), nn.BatchNorm2d(2 * width)
        body = [
            Block([2 * width, *[4 * width] * 3], 2, ("rep.0", "rep.2", "rep.4")),
            Block([4 * width, *[8 * width] * 3], 2, ("rep.1", "rep.3", "block2_lastconv.1")),
            Block([8 * width, *[middle] * 3], 2),
            *(Block([middle] * 4) for _ in range(blocks - 4)),
            Block([middle, middle, 32 * width, 32 * width]),
        ]
        for number, block in enumerate(body, 1):
            self.add_module(f"block{number}", block)
        self.conv3 = Separable(32 * width, 48 * width, dilation=2, relu=True)
        self.conv4 = Separable(48 * width, 48 * width, dilation=2, relu=True)
        self.conv5 = Separable(48 * width, 64 * width, dilation=2, relu=True)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return deep features at 1/16 of the size, and low-level ones at 1/4."""
        x = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        first, second, *others = (block for block in self.children() if isinstance(block, Block))
        x, low = second(first(x)[0])
        for block in others:
            x, _ = block(x)
        return self.conv5(self.conv4(self.conv3(x))), low
