"""PASTA-GAN++'s generator: its three encoders, signature, probe and loading."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from metafit.bundle.measures import Arrays
from metafit.bundle.signature import Cut, Input, Output, Signature, Size
from metafit.models.drawn_probe import figure_and_shirt, textured_figure
from metafit.models.network import Network, State, Training, WeightFile
from metafit.models.pasta import checks
from metafit.models.pasta.layers import ROOT_2, Activation, Conv, Linear, Modulation, blur, doubled
from metafit.models.pasta.synthesis import CANVAS, CLASSES, LEFT, RIGHT, Spreading, Synthesis

WIDTH = 64
"""The released network's channels at 512 × 512. Every other width is a multiple."""

_SQUARE = CANVAS, CANVAS


class Dense(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.conv2d(x, self.linear.weight[..., None, None], self.linear.bias)
        x = x - _mean(x)
        return functional.leaky_relu(x / (_mean(x * x) + 1e-5).sqrt(), 0.01)


def _mean(x: Tensor) -> Tensor:
    """Average over pixels row by row, since OpenVINO's one long sum drifts on plain black."""
    return (x.sum(3, keepdim=True) / x.shape[3]).mean(2, keepdim=True)


class StyleEncoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.model = nn.Sequential(Conv(45, width, 1))
        for inputs, outputs in pairwise(width * n for n in (1, 2, 4, 8, 8, 8, 8)):
            self.model.extend([Dense(inputs), Conv(inputs, outputs, 3, down=outputs > inputs)])
        self.fc = Linear(8 * width, 8 * width)
        self.feat_enc = nn.ModuleList(
            [Conv(6, width, 3), *(Conv(width, width, 3, down=True) for _ in range(3))]
        )

    def forward(self, parts: Tensor) -> Tensor:
        return torch.as_tensor(self.fc(_mean(self.model(parts)).flatten(1)))

    def kept(self, x: Tensor) -> dict[int, Tensor]:
        """Encode the parts of the person that are kept; the keys are the maps' side lengths."""
        features = {}
        for layer in self.feat_enc:
            x = layer(x)
            features[x.shape[2]] = x
        return features


class Mapping(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.w_avg = nn.Parameter(torch.empty(width))  # never read
        self.embed, self.fc0 = Linear(width, width), Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x)
        x = x / ((x * x).mean(1, keepdim=True) + 1e-8).sqrt()
        return functional.leaky_relu(self.fc0(x, 0.01 * ROOT_2), 0.2)


class PoseEncoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        steps = pairwise(width * n for n in (1, 2, 4, 4, 4, 8, 8))
        self.model = nn.ModuleList([Conv(5, width, 1), *(Conv(*s, 3, down=True) for s in steps)])

    def forward(self, pose: Tensor) -> Tensor:
        first, second, *others = (layer for layer in self.model if isinstance(layer, Conv))
        (mix, offset), (weight, bias) = first.scaled(), second.scaled()
        assert offset is not None
        # The first two layers as one. The padding has no bias, so a channel of ones carries it.
        mix = torch.cat([mix.flatten(1), offset[:, None]], 1)
        composed = (weight.permute(0, 2, 3, 1) @ mix).permute(0, 3, 1, 2)
        pose = functional.pad(pose, (0, 0, 0, 0, 0, 1), value=1)
        x = functional.conv2d(blur(pose, 2), composed, bias, stride=2)
        for layer in others:
            x = layer(x)
        return x


class PastaGan(Network):
    architecture, job = "pasta-gan++", "outfit"
    precisions = ("fp32", "fp16")
    touchy_modules = ("const_encoding", *(f"synthesis.b{8 << level}" for level in range(6)))

    def __init__(self, width: int, *, noise: bool = True) -> None:
        super().__init__()
        self.synthesis, self.mapping = Synthesis(width, noise=noise), Mapping(8 * width)
        self.const_encoding, self.style_encoding = PoseEncoder(width), StyleEncoder(width)
        # An activation is five steps in one pass over a map; in FP16 their roundings cost 3 dB.
        exact = (
            StyleEncoder,
            Mapping,
            Linear,
            Modulation,
            Activation,
            nn.InstanceNorm2d,
            Spreading,
        )
        self.fp32_modules = tuple(n for n, m in self.named_modules() if isinstance(m, exact))

    def forward(
        self,
        kept: Tensor,
        skin: Tensor,
        skeleton: Tensor,
        parts: Tensor,
        kind: Tensor,
        waist: Tensor,
        upper: Tensor,
        lower: Tensor,
        given_layout: Tensor,
    ) -> dict[str, Tensor]:
        skin, kind, waist = (
            x.expand(-1, -1, *_SQUARE) for x in (skin.mean(2, keepdim=True), kind, waist)
        )
        features = self.style_encoding.kept(torch.cat([kept, skin], 1))
        style = self.mapping(self.style_encoding(parts))
        pose = self.const_encoding(torch.cat([skeleton, kind, waist], 1))
        x, rgb, scores = self.synthesis.coarse(pose, style, features)

        found = scores.argmax(1, keepdim=True).to(scores.dtype)
        layout = torch.where(given_layout < CLASSES, given_layout, found)
        guide = self.synthesis.guide(upper, lower, layout)
        details = self.synthesis.fine(x, guide, style, features, layout)
        tryon = doubled(rgb)[..., LEFT:RIGHT] + details
        return {"tryon": tryon, "layout_scores": scores, "coarse_rgb": rgb}

    @classmethod
    def signature(cls, size: Size) -> Signature:
        """Describe the inputs, of which the garment's are computed from both photos.

        `skin` has the two values in the middle of each channel, whose mean is the median. `kind` is
        0 for trousers, 1 for a skirt and 2 for a dress. `given_layout` is 255 to leave it free.
        """
        inputs = (
            Input("kept", "person", _SQUARE),
            Input("skin", "person", (2, 1), "planes", planes=3),
            Input("skeleton", "person", _SQUARE),
            Input("parts", "garment", (128, 128), "planes", planes=45),
            Input("kind", "garment", (1, 1), "planes", divisor=1),
            Input("waist", "garment", (CANVAS, 1), "planes"),
            Input("upper", "garment", _SQUARE),
            Input("lower", "garment", _SQUARE),
            Input("given_layout", "garment", _SQUARE, "planes", divisor=1, offset=0),
        )
        return Signature(
            inputs,
            (Output("tryon", "picture", "picture"), Output("layout_scores", "labels", "layout")),
            (
                Cut("person", "person"),
                Cut("layout", makes=("layout_scores", "coarse_rgb")),
                Cut("paint"),
            ),
            frame=(CANVAS, RIGHT - LEFT),
        )

    @classmethod
    def probe(cls, size: Size) -> Arrays:
        """Draw inputs with a fixed layout: one pixel of another class would outweigh rounding."""
        figure, shirt = textured_figure(_SQUARE), figure_and_shirt((128, 128))["garment_pixels"]
        rows, columns = np.indices(_SQUARE)[..., np.newaxis]
        bands = np.array([0, 5, 1, 1, 4, 2, 3, 6])[rows // 64]
        layout = np.where(abs(columns - 256) < 60 + rows // 10, bands, 0)
        pixels = {
            "kept": figure * (layout == 5),
            "skin": [[[204, 152, 124]], [[205, 152, 125]]],
            "skeleton": 255
            * (abs(abs(columns - 256) - rows // 8) < 3)
            * (rows // 64 % 3 == [0, 1, 2]),
            "parts": np.dstack([np.roll(shirt, 9 * part, 0) for part in range(15)]),
            "kind": [[[0]]],
            "waist": 255 * (rows[:, :1] >= 320),
            "upper": figure * np.isin(layout, (1, 4)) * (rows % 64 > 8),
            "lower": figure[::-1] * np.isin(layout, (2, 3)) * (columns % 64 > 8),
            "given_layout": layout,
        }
        return {f"{name}_pixels": np.array(levels, np.uint8) for name, levels in pixels.items()}

    @classmethod
    def recognises(cls, file: WeightFile) -> bool:
        """Match every snapshot, so that loading can refuse other generators by name."""
        return bool(file.modules)

    @classmethod
    def from_file(cls, file: WeightFile) -> Self:
        checks.require_generator(file)
        state = {key: x for key, x in file.state.items() if not key.endswith(".resample_filter")}
        network = cls.filled(state, str(file.path))
        checks.require_settings(file, network)
        network.changed_source = checks.changed_definitions(file)
        for name, module in list(network.named_modules()):
            if isinstance(module, nn.Hardtanh) and not checks.clamps(file):
                network.set_submodule(name, nn.Identity())
        return network

    @classmethod
    def shaped_like(cls, state: State) -> Self:
        return cls(WIDTH, noise=any("noise" in key for key in state))

    def trained_as(self, files: Sequence[WeightFile]) -> Training:
        return Training("aligned", (CANVAS, RIGHT - LEFT), "fixed")
