"""StyleGAN2's layers, and SPADE's, in forms that export with fixed weights and take a batch."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

ROOT_2 = math.sqrt(2)
TAPS = [[a * b / 64 for b in (1, 3, 3, 1)] for a in (1, 3, 3, 1)]


def _filters(x: Tensor) -> Tensor:
    """Repeat `TAPS` for each channel, on the device: a CUDA graph cannot capture an upload."""
    taps = (4 - (2 * torch.arange(4, dtype=x.dtype, device=x.device) - 3).abs()) / 8
    return (taps[:, None] * taps).repeat(x.shape[1], 1, 1, 1)


def blur(x: Tensor, padding: int, stride: int = 1) -> Tensor:
    return functional.conv2d(x, _filters(x), None, stride, padding, groups=x.shape[1])


def doubled(x: Tensor) -> Tensor:
    """Upsample 2× bilinearly, with zeros beyond the edge."""
    return functional.conv_transpose2d(x, 4 * _filters(x), None, 2, 1, groups=x.shape[1])


def per_item(matrices: Tensor, x: Tensor) -> Tensor:
    """A 1 × 1 convolution with each item's own weights."""
    return (matrices @ x.flatten(2)).view(len(x), -1, *x.shape[2:])


class Weighted(nn.Module):
    """A layer whose weights are stored with variance 1, and scaled when used (equalised rate)."""

    def __init__(self, *shape: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(shape[0])) if bias else None
        self.gain = 1 / math.sqrt(math.prod(shape[1:]))

    def scaled(self, gain: float = 1) -> tuple[Tensor, Tensor | None]:
        return self.weight * (self.gain * gain), None if self.bias is None else self.bias * gain


class Linear(Weighted):
    def forward(self, x: Tensor, gain: float = 1) -> Tensor:
        return functional.linear(x, *self.scaled(gain))


class Conv(Weighted):
    def __init__(
        self, inputs: int, outputs: int, kernel: int, *, down: bool = False, bias: bool = True
    ) -> None:
        super().__init__(outputs, inputs, kernel, kernel, bias=bias)
        self.down, self.padding = down, kernel // 2

    def forward(self, x: Tensor, gain: float = 1) -> Tensor:
        """An activation's `gain` goes into the weights, which saves a pass over the map."""
        if not self.down:
            return functional.conv2d(x, *self.scaled(gain), padding=self.padding)
        if self.padding:
            return functional.conv2d(blur(x, 2), *self.scaled(gain), stride=2)
        return functional.conv2d(blur(x, 1, stride=2), *self.scaled(gain))


class Modulation(nn.Module):
    """Scales a styled convolution's input, and gives the scales for its output."""

    def forward(
        self, x: Tensor, style: Tensor, weight: Tensor, gain: float
    ) -> tuple[Tensor, Tensor]:
        squares = style * style
        demodulation = 1 / (squares @ (weight * weight).sum((2, 3)).T + 1e-8).sqrt()
        # With the style at unit size, FP16 does not overflow between the two.
        size = (squares.mean(1, keepdim=True) + 1e-8).sqrt()
        return x * (style / size)[..., None, None], (demodulation * size * gain)[..., None, None]


class Activation(nn.Module):
    """The steps after a styled convolution: demodulation, bias, noise, leaky ReLU and clamp."""

    def __init__(self) -> None:
        super().__init__()
        self.clamp = nn.Hardtanh(-256, 256)

    def forward(self, x: Tensor, scales: Tensor, bias: Tensor, noise: Tensor | None) -> Tensor:
        # Side by side, bias and noise would be folded into one constant as large as the map.
        x = (x + ROOT_2 * bias[:, None, None] / scales) * scales
        x = x if noise is None else x + ROOT_2 * noise[None, None]
        return torch.as_tensor(self.clamp(functional.leaky_relu(x, 0.2)))


class Styled(Weighted):
    bias: nn.Parameter

    def __init__(
        self, inputs: int, outputs: int, side: int, style: int, *, up: bool, noise: bool
    ) -> None:
        super().__init__(outputs, inputs, 3, 3)
        self.affine, self.up, self.noise = Linear(inputs, style), up, noise
        self.modulation, self.activation = Modulation(), Activation()
        if noise:
            self.noise_strength = nn.Parameter(torch.empty(()))
            self.noise_const = nn.Parameter(torch.empty(side, side))

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        gain, (weight, _) = ROOT_2 * (4 if self.up else 1) / self.gain, self.scaled()
        x, scales = self.modulation(x, self.affine(style), self.weight, gain)
        if self.up:
            x = blur(functional.conv_transpose2d(x, weight.transpose(0, 1), stride=2), 1)
        else:
            x = functional.conv2d(x, weight, padding=1)
        noise = self.noise_strength * self.noise_const if self.noise else None
        return torch.as_tensor(self.activation(x, scales, self.bias, noise))


class Head(Weighted):
    """Maps features to RGB and, if it has `classes`, to the layout's scores."""

    bias: nn.Parameter

    def __init__(self, inputs: int, style: int, classes: int = 0) -> None:
        super().__init__(3, inputs, 1, 1)
        self.affine, self.clamp = Linear(inputs, style), nn.Hardtanh(-256, 256)
        if classes:
            self.m_weight1 = nn.Parameter(torch.empty(classes, inputs, 1, 1))
            self.m_bias1 = nn.Parameter(torch.empty(classes))

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        scaled = x * self.affine(style)[..., None, None]
        return torch.as_tensor(self.clamp(functional.conv2d(scaled, *self.scaled())))

    def matrices(self, style: Tensor, weight: Tensor) -> Tensor:
        """Give each item's modulated weights, to fold into the convolution before the head."""
        return torch.as_tensor(self.gain * weight.flatten(1) * self.affine(style)[:, None])


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, *, down: bool) -> None:
        super().__init__()
        self.conv0, self.conv1 = Conv(inputs, outputs, 3, down=down), Conv(outputs, outputs, 3)
        self.skip = Conv(inputs, outputs, 1, down=down, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        # The block's own 1 / √2 cancels the second ReLU's gain.
        return torch.add(self.skip(x, 1 / ROOT_2), self.conv1(self.conv0(x, ROOT_2).relu()).relu())


class Spade(nn.Module):
    """Scales and shifts a normalised map, pixel by pixel, as its guide says."""

    def __init__(self, width: int, guide: int) -> None:
        super().__init__()
        self.conv_mlp = Conv(guide, width, 3, bias=False)
        self.conv_gamma, self.conv_beta = (Conv(width, width, 3, bias=False) for _ in range(2))

    def forward(self, normalised: Tensor, guide: Tensor) -> Tensor:
        hidden = self.conv_mlp(guide).relu()
        return torch.relu(normalised * (1 + self.conv_gamma(hidden)) + self.conv_beta(hidden))


class SpadeBlock(nn.Module):
    def __init__(self, width: int, guide: int) -> None:
        super().__init__()
        self.conv, self.conv0, self.conv1 = (Conv(width, width, 3, bias=False) for _ in range(3))
        self.skip = Conv(width, width, 1, bias=False)
        self.spade_skip, self.spade0, self.spade1 = (Spade(width, guide) for _ in range(3))
        self.norm = nn.InstanceNorm2d(width)

    def forward(self, x: Tensor, guide: Tensor) -> Tensor:
        short, long = self.branches(x, guide)
        return torch.add(self.skip(short), self.conv1(long))

    def branches(
        self, x: Tensor, guide: Tensor, columns: slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        """Give the inputs of `skip` and `conv1`. The outer two `columns` a side are not valid."""
        x = self.norm(self.conv(x))
        y = self.norm(self.conv0(self.spade0(x, guide), ROOT_2))
        x, y, guide = x[..., columns], y[..., columns], guide[..., columns]
        return self.spade_skip(x, guide), self.spade1(y, guide)
