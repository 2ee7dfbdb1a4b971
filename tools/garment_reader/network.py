"""MobileNetV3-Large, with a light decoder for the mask and a linear layer for the kind."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from metafit.images.garment_reader import Kind

Weights = Mapping[str, Tensor]

_BLOCKS_PER_STAGE = (1, 2, 3, 4, 2, 3)
_HALVING_STAGES = (1, 2, 3, 5)
_FIRST_HARDSWISH_STAGE = 3
# OpenCV 4 is slow at 5 × 5 depthwise kernels, so those on large maps are folded to 3 × 3.
_FOLDED_STAGE = 2
_FOLD = torch.tensor([[1.0, 1, 0, 0, 0], [0, 0, 1, 0, 0], [0, 0, 0, 1, 1]])


def _normed(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs, momentum=0.03))


def _pretrained(weights: Weights, conv: str, norm: str, stride: int = 1) -> nn.Module:
    kernel = weights[f"{conv}.weight"].float()
    if conv.startswith(f"blocks.{_FOLDED_STAGE}.") and kernel.shape[-1] == 5:
        kernel = _FOLD @ kernel @ _FOLD.T
    outputs, inputs, size, _ = kernel.shape
    groups = outputs if inputs == 1 else 1
    layer = _normed(inputs * groups, outputs, size, stride, groups)
    state = {f"1.{key}": weights[f"{norm}.{key}"] for key in layer[1].state_dict()}
    layer.load_state_dict({"0.weight": kernel, **state})
    return layer


class _SqueezeExcite(nn.Module):
    def __init__(self, weights: Weights, name: str) -> None:
        super().__init__()
        inner, outer = weights[f"{name}.conv_reduce.weight"].shape[:2]
        self.conv_reduce, self.conv_expand = nn.Conv2d(outer, inner, 1), nn.Conv2d(inner, outer, 1)
        self.load_state_dict({key: weights[f"{name}.{key}"] for key in self.state_dict()})

    def forward(self, x: Tensor) -> Tensor:
        squeezed = self.conv_reduce(functional.adaptive_avg_pool2d(x, 1)).relu()
        return x * functional.hardsigmoid(self.conv_expand(squeezed))


class _Block(nn.Module):
    def __init__(self, weights: Weights, stage: int, index: int) -> None:
        super().__init__()
        name = f"blocks.{stage}.{index}"
        stride = 2 if index == 0 and stage in _HALVING_STAGES else 1
        activation = nn.Hardswish if stage >= _FIRST_HARDSWISH_STAGE else nn.ReLU
        convs = ("conv_pw", "conv_dw", "conv_pwl") if stage else ("conv_dw", "conv_pw")
        self.layers = nn.Sequential()
        for number, conv in enumerate(convs, 1):
            step = stride if conv == "conv_dw" else 1
            self.layers.append(_pretrained(weights, f"{name}.{conv}", f"{name}.bn{number}", step))
            if number < len(convs):
                self.layers.append(activation())
            if conv == "conv_dw" and f"{name}.se.conv_reduce.weight" in weights:
                self.layers.append(_SqueezeExcite(weights, f"{name}.se"))
        self.residual = index > 0 or stage == 0

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.layers(x)
        return x + y if self.residual else y


class Encoder(nn.Module):
    """The layers of timm's `mobilenetv3_large_100`, whose weights give their sizes."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.stem = nn.Sequential(_pretrained(weights, "conv_stem", "bn1", 2), nn.Hardswish())
        self.stages = nn.ModuleList(
            nn.Sequential(*(_Block(weights, stage, index) for index in range(blocks)))
            for stage, blocks in enumerate(_BLOCKS_PER_STAGE)
        )
        self.widen = _pretrained(weights, "blocks.6.0.conv", "blocks.6.0.bn1")

    def forward(self, photo: Tensor) -> list[Tensor]:
        """Features at 1/2, 1/4, 1/8, 1/16 and 1/32 of the photo's size, and a pooled vector."""
        features = [self.stem(photo)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        _, half, quarter, eighth, _, sixteenth, deepest = features
        pooled = functional.adaptive_avg_pool2d(functional.hardswish(self.widen(deepest)), 1)
        return [half, quarter, eighth, sixteenth, deepest, pooled]


class _Level(nn.Module):
    """One doubling of the decoder, joined by the encoder's features of the new size."""

    def __init__(self, inputs: int, skip: int, width: int, outputs: int) -> None:
        super().__init__()
        self.below, self.beside = nn.Conv2d(inputs, width, 1), _normed(skip, width, 1)
        self.mix = _normed(width, outputs, 3)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        doubled = functional.interpolate(self.below(x), scale_factor=2.0, mode="nearest")
        return torch.relu(self.mix(torch.relu(doubled + self.beside(skip))))


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.start, self.context = _normed(160, 64, 3), nn.Conv2d(960, 64, 1)
        self.sixteenth = _Level(64, 112, 64, 64)
        self.eighth = _Level(64, 40, 40, 40)
        self.quarter = _Level(40, 24, 24, 24)
        self.detail = _normed(3, 16, 2, stride=2)
        self.half_size = _Level(24, 16 + 16, 16, 16)
        self.coarse, self.fine = nn.Conv2d(24, 1, 1), nn.Conv2d(16, 4, 1)

    def forward(self, photo: Tensor, features: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The mask's logits at full size, and a first guess at a quarter of it."""
        half, quarter, eighth, sixteenth, deepest, pooled = features
        # OpenCV 5 cannot broadcast what is added to a convolution's result.
        size = [int(side) for side in deepest.shape[2:]]
        x = torch.relu(self.start(deepest) + functional.interpolate(self.context(pooled), size))
        x = self.quarter(self.eighth(self.sixteenth(x, sixteenth), eighth), quarter)
        coarse = 3 * self.coarse(x)
        x = self.half_size(x, torch.cat([half, self.detail(photo).relu()], 1))
        guess = functional.interpolate(coarse, scale_factor=2.0, mode="bilinear")
        return functional.pixel_shuffle(3 * self.fine(x) + torch.cat([guess] * 4, 1), 2), coarse


class Reader(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.encoder, self.decoder = Encoder(weights), Decoder()
        self.kind = nn.Sequential(nn.Dropout(0.2), nn.Conv2d(960, len(Kind), 1))

    def forward(self, photo: Tensor) -> tuple[Tensor, ...]:
        """The mask's logits and the kinds' scores; in training, the first guess as well."""
        features = self.encoder(photo)
        logits, coarse = self.decoder(photo, features)
        scores = self.kind(features[-1])
        return (logits, scores, coarse) if self.training else (logits, scores)
