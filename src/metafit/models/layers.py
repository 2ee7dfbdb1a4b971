"""Small layers that both architectures use."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

COST_CHANNELS = 49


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
