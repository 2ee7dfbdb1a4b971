"""DeepLab v3+ around the graph network, on a photo at six scales and on their mirror images."""

import re
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from metafit.bundle.measures import Arrays
from metafit.bundle.signature import Cut, Input, Output, Signature, Size
from metafit.errors import CheckpointError
from metafit.models.drawn_probe import textured_figure
from metafit.models.graphonomy.reasoning import LABELS, Reasoning
from metafit.models.graphonomy.xception import Separable, Xception, convolution
from metafit.models.network import Network, State, Training, WeightFile

_PERCENTS = (100, 50, 75, 125, 150, 175)
_FIRST_SIDED = 14  # From this label on, they come in pairs of left and right.
_WANTED = "metafit runs the CIHP model, inference.pth"


def _atrous(layer: nn.Module, **more: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(atrous_convolution=layer, **more))


class Graphonomy(Network):
    architecture, job = "graphonomy", "labels"
    fp32_modules = ("reasoning",)  # Its sums over all pixels pass FP16's largest number.
    precisions = ("fp32", "fp16")
    size_step = 1
    unused_keys = (
        "source_graph_conv3.weight",
        "transpose_graph.adj",
        "target_graph_2_fea.node_fea_for_res",
    )
    notice = Path(__file__).with_name("NOTICE").read_text()

    def __init__(self, width: int = 32, middle: int = 728, blocks: int = 20) -> None:
        super().__init__()
        deep, wide, low = 64 * width, 8 * width, 3 * width // 2
        self.xception_features = Xception(width, middle, blocks)
        self.aspp1 = _atrous(convolution(deep, wide), bn=nn.BatchNorm2d(wide), relu=nn.ReLU())
        self.aspp2, self.aspp3, self.aspp4 = (
            _atrous(Separable(deep, wide, dilation=dilation, relu=True)) for dilation in (6, 12, 18)
        )
        self.global_avg_pool = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), convolution(deep, wide), nn.BatchNorm2d(wide), nn.ReLU()
        )
        self.concat_projection_conv1 = convolution(5 * wide, wide)
        self.concat_projection_bn1 = nn.BatchNorm2d(wide)
        self.feature_projection_conv1 = convolution(wide, low)
        self.feature_projection_bn1 = nn.BatchNorm2d(low)
        self.decoder = nn.Sequential(
            *(_atrous(Separable(inputs, wide, relu=True)) for inputs in (wide + low, wide))
        )
        self.reasoning = Reasoning(wide, 4 * width)
        self.target_skip_conv = nn.Sequential(nn.Conv2d(wide, wide, 1), nn.ReLU())
        self.semantic = nn.Conv2d(wide, LABELS, 1)

    def forward(self, *scales: Tensor) -> dict[str, Tensor]:
        height, width = scales[0].shape[2:]
        terms = []
        for photo in scales:
            views = torch.stack([photo, photo.flip(3)], 1).flatten(0, 1)
            logits = torch.unflatten(self.logits(views), 0, (-1, 2))
            unsided, sided = logits[:, 1, :_FIRST_SIDED], logits[:, 1, _FIRST_SIDED:]
            swapped = torch.unflatten(sided, 1, (-1, 2)).flip(2).flatten(1, 2)
            both = logits[:, 0] + torch.cat([unsided, swapped], 1).flip(3)
            down = _enlarging(both, both.shape[2], photo.shape[2], height) / 2
            terms.append(down @ both @ _enlarging(both, both.shape[3], photo.shape[3], width).T)
        return {"scores": sum(terms[1:], terms[0])}

    def logits(self, photo: Tensor) -> Tensor:
        """Compute each label's score at one scale, at 1/4 of the photo's size."""
        deep, low = self.xception_features(photo.flip(1))  # It was trained on BGR.
        branches = [branch(deep) for branch in (self.aspp1, self.aspp2, self.aspp3, self.aspp4)]
        branches.append(self.global_avg_pool(deep).expand(-1, -1, *deep.shape[2:]))
        context = self.concat_projection_bn1(self.concat_projection_conv1(torch.cat(branches, 1)))
        context = functional.interpolate(context.relu(), low.shape[2:], None, "bilinear", True)
        low = self.feature_projection_bn1(self.feature_projection_conv1(low)).relu()
        features = self.decoder(torch.cat([context, low], 1))
        logits: Tensor = self.semantic(self.target_skip_conv(features) + self.reasoning(features))
        return logits

    @classmethod
    def signature(cls, size: Size) -> Signature:
        inputs = tuple(
            Input(f"at_{percent}", "person", (size[0] * percent // 100, size[1] * percent // 100))
            for percent in _PERCENTS
        )
        return Signature(inputs, (Output("scores", "labels", "labels"),), (Cut("whole"),))

    @classmethod
    def probe(cls, size: Size) -> Arrays:
        return {x.pixels: textured_figure(x.size) for x in cls.signature(size).inputs}

    @classmethod
    def recognises(cls, file: WeightFile) -> bool:
        return file.has("xception_features.")

    @classmethod
    def from_file(cls, file: WeightFile) -> Self:
        relatives = {
            "Graphonomy's universal model": file.has("middle_semantic."),
            "Graphonomy's PASCAL model": len(file.state.get("semantic.weight", ())) == 7,
            "a plain DeepLab": not any("graph" in key for key in file.state),
        }
        for name in filter(relatives.__getitem__, relatives):
            raise CheckpointError(f"{file.path} is {name}; {_WANTED}")
        state = {
            f"reasoning.{key}" if "graph" in key and key not in cls.unused_keys else key: value
            for key, value in file.state.items()
        }
        return cls.filled(state, str(file.path), lambda key: key.removeprefix("reasoning."))

    @classmethod
    def shaped_like(cls, state: State) -> Self:
        width, middle = (
            len(state[f"xception_features.{layer}.weight"]) for layer in ("conv1", "block3.skip")
        )
        blocks = {found[0] for key in state if (found := re.search(r"\.block\d+\.", key))}
        return cls(width, middle, len(blocks))

    def trained_as(self, files: Sequence[WeightFile]) -> Training:
        return Training("aligned", (512, 320), "usual")


def _enlarging(like: Tensor, source: int, middle: int, target: int) -> Tensor:
    """Give the matrix of two bilinear resizes in a row, with aligned corners."""

    def tents(old: int, new: int) -> Tensor:
        olds, news = (torch.arange(side, device=like.device) for side in (old, new))
        distances = (news[:, None] * (old - 1) - olds * (new - 1)).abs() / (new - 1)
        return (1 - distances).relu()

    return (tents(middle, target) @ tents(source, middle)).to(like.dtype)
