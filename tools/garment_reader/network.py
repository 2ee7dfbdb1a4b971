"""MobileNetV3-Large, with a light decoder for the mask and a linear layer for the kind."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from metafit.images.garment_reader import Kind
from tools.garment_reader.depthwise import Depthwise

Weights = Mapping[str, Tensor]

ENCODER = "timm/mobilenetv3_large_100.ra_in1k"
_BLOCKS_PER_STAGE = (1, 2, 3, 4, 2, 3)
_HALVING_STAGES = (1, 2, 3, 5)
_FIRST_HARDSWISH_STAGE = 3


class _Conv(nn.Module):
    """A pretrained convolution with its batch norm, whose statistics are frozen, folded in."""

    scale: Tensor

    def __init__(self, weights: Weights, conv: str, norm: str, stride: int = 1) -> None:
        super().__init__()
        scale = weights[f"{norm}.weight"] * (weights[f"{norm}.running_var"] + 1e-5).rsqrt()
        self.register_buffer("scale", scale.view(-1, 1, 1, 1))
        self.weight = nn.Parameter(weights[f"{conv}.weight"].clone())
        self.bias = nn.Parameter(weights[f"{norm}.bias"] - scale * weights[f"{norm}.running_mean"])
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight * self.scale
        groups = x.shape[1] // self.weight.shape[1]
        if self.training and self.weight.shape[1] == 1:
            return Depthwise.apply(x, weight, self.bias, self.stride)  # type: ignore[no-any-return, no-untyped-call]
        padding = self.weight.shape[-1] // 2
        return functional.conv2d(x, weight, self.bias, self.stride, padding, groups=int(groups))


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
            self.layers.append(_Conv(weights, f"{name}.{conv}", f"{name}.bn{number}", step))
            if number < len(convs):
                self.layers.append(activation())
            if conv == "conv_dw" and f"{name}.se.conv_reduce.weight" in weights:
                self.layers.append(_SqueezeExcite(weights, f"{name}.se"))
        self.residual = index > 0 or stage == 0

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.layers(x)
        return x + y if self.residual else y


def _stage(weights: Weights, stage: int) -> nn.Sequential:
    return nn.Sequential(*(_Block(weights, stage, i) for i in range(_BLOCKS_PER_STAGE[stage])))


class EarlyStages(nn.Module):
    """The encoder's first stages, which are never trained: features at 1/2, 1/4, 1/8 and 1/16."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.stem = nn.Sequential(_Conv(weights, "conv_stem", "bn1", 2), nn.Hardswish())
        self.stages = nn.ModuleList(_stage(weights, stage) for stage in range(4))

    def forward(self, photo: Tensor) -> list[Tensor]:
        features = [self.stem(photo)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return features[1:]


def _normed(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs, momentum=0.03))


def _doubled(x: Tensor) -> Tensor:
    return functional.interpolate(x, scale_factor=2.0, mode="nearest")


class _Level(nn.Module):
    """One doubling of the decoder, joined by the encoder's features of the new size."""

    def __init__(self, inputs: int, skip: int, width: int, outputs: int) -> None:
        super().__init__()
        self.below, self.beside = nn.Conv2d(inputs, width, 1), _normed(skip, width, 1)
        self.mix = _normed(width, outputs, 3)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return torch.relu_(self.mix(torch.relu_(_doubled(self.below(x)) + self.beside(skip))))


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.start, self.context = _normed(160, 64, 3), nn.Conv2d(960, 64, 1)
        self.sixteenth = _Level(64, 112, 64, 64)
        self.eighth = _Level(64, 40, 40, 40)
        self.quarter = _Level(40, 24, 24, 24)
        self.half_size = _Level(24, 16 + 12, 16, 8)
        self.coarse, self.fine = nn.Conv2d(24, 1, 1), nn.Conv2d(8, 4, 1)

    def forward(self, photo: Tensor, features: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The mask's logits at full size, and a first guess at a quarter of it."""
        half, quarter, eighth, sixteenth, deepest, pooled = features
        # OpenCV 5 cannot broadcast what is added to a convolution's result.
        size = [int(side) for side in deepest.shape[2:]]
        x = torch.relu(self.start(deepest) + functional.interpolate(self.context(pooled), size))
        x = self.quarter(self.eighth(self.sixteenth(x, sixteenth), eighth), quarter)
        coarse = 3 * self.coarse(x)
        x = self.half_size(x, torch.cat([half, 8 * functional.pixel_unshuffle(photo, 2)], 1))
        guess = functional.interpolate(coarse, scale_factor=2.0, mode="bilinear")
        return functional.pixel_shuffle(3 * self.fine(x) + torch.cat([guess] * 4, 1), 2), coarse


class Reader(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.early = EarlyStages(weights).requires_grad_(False)
        widen = nn.Sequential(_Conv(weights, "blocks.6.0.conv", "blocks.6.0.bn1"), nn.Hardswish())
        self.late = nn.ModuleList([_stage(weights, 4), _stage(weights, 5), widen])
        self.kind = nn.Conv2d(960, len(Kind), 1)
        self.decoder = Decoder()

    def encode(self, early: list[Tensor]) -> list[Tensor]:
        """The decoder's features. The last is the pooled vector, from which the kind is read."""
        sixteenth = self.late[0](early[-1])
        deepest = self.late[1](sixteenth)
        pooled = functional.adaptive_avg_pool2d(self.late[2](deepest), 1)
        return [*early[:-1], sixteenth, deepest, pooled]

    def forward(self, photo: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encode(self.early(photo))
        return self.decoder(photo, features)[0], self.kind(features[-1])
