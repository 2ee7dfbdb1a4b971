"""OpenPose's body network (Cao et al., CVPR 2017): heatmaps of joints, and fields along limbs."""

import re
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from metafit.bundle.measures import Arrays
from metafit.bundle.signature import Cut, Input, Output, Signature, Size
from metafit.errors import CheckpointError
from metafit.models.drawn_probe import textured_figure
from metafit.models.network import Network, State, Training, WeightFile

_HEIGHT = 184
_FIELDS, _HEATMAPS = 38, 19
# Each layer's width, in units of the first one's. A pooling lies between two levels.
_LEVELS = (
    {"conv1_1": 1, "conv1_2": 1},
    {"conv2_1": 2, "conv2_2": 2},
    {"conv3_1": 4, "conv3_2": 4, "conv3_3": 4, "conv3_4": 4},
    {"conv4_1": 8, "conv4_2": 8, "conv4_3_CPM": 4, "conv4_4_CPM": 2},
)
_STAGES = range(1, 7)
_PREFIX = re.compile(r"^model\d(_\d)?\.")
_WANTED = "metafit runs body_pose_model.pth, of github.com/Hzzone/pytorch-openpose"


def _branch(stage: int, branch: int) -> list[str]:
    if stage == 1:
        return [f"conv5_{layer}_CPM_L{branch}" for layer in range(1, 6)]
    return [f"Mconv{layer}_stage{stage}_L{branch}" for layer in range(1, 8)]


class OpenPose(Network):
    architecture, job = "openpose", "joints"
    size_step = 1

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        features = 3
        for name, units in (layer for level in _LEVELS for layer in level.items()):
            self.add_module(name, nn.Conv2d(features, features := units * width, 3, padding=1))
        for stage in _STAGES:
            for branch, maps in ((1, _FIELDS), (2, _HEATMAPS)):
                if stage == 1:
                    widths, kernels = [features] * 4 + [8 * width, maps], [3, 3, 3, 1, 1]
                else:
                    widths = [_FIELDS + _HEATMAPS + features, *[features] * 6, maps]
                    kernels = [7, 7, 7, 7, 7, 1, 1]
                for at, (name, kernel) in enumerate(
                    zip(_branch(stage, branch), kernels, strict=True)
                ):
                    conv = nn.Conv2d(widths[at], widths[at + 1], kernel, padding=kernel // 2)
                    self.add_module(name, conv)

    def forward(self, photo: Tensor) -> dict[str, Tensor]:
        features = photo.flip(1)  # It was trained on BGR.
        for depth, level in enumerate(_LEVELS):
            features = functional.max_pool2d(features, 2) if depth else features
            features = self._through(list(level), features).relu()
        x = features
        for stage in _STAGES:
            fields, heatmaps = (self._through(_branch(stage, branch), x) for branch in (1, 2))
            x = torch.cat([fields, heatmaps, features], 1)
        # Caffe's original has no ReLU here, but the port that these weights come with has.
        return {"heatmaps": heatmaps.relu(), "fields": fields}

    def _through(self, layers: Sequence[str], x: Tensor) -> Tensor:
        for at, name in enumerate(layers):
            x = self.get_submodule(name)(x.relu() if at else x)
        return x

    @classmethod
    def signature(cls, size: Size) -> Signature:
        width = -(-round(size[1] * (_HEIGHT / size[0])) // 8) * 8
        return Signature(
            (Input("photo", "person", (_HEIGHT, width), divisor=256, offset=-0.5),),
            (Output("heatmaps", "heatmap"), Output("fields", "heatmap")),
            (Cut("whole"),),
            frame=size,
        )

    @classmethod
    def probe(cls, size: Size) -> Arrays:
        return {x.pixels: textured_figure(x.size) for x in cls.signature(size).inputs}

    @classmethod
    def recognises(cls, file: WeightFile) -> bool:
        """Match OpenPose's other models too, so that loading can refuse them by name."""
        return file.has("conv1_1.", "model0.") and any(
            _PREFIX.match(key) or "Mconv" in key for key in file.state
        )

    @classmethod
    def from_file(cls, file: WeightFile) -> Self:
        state = {_PREFIX.sub("", key): value for key, value in file.state.items()}
        if "Mconv7_stage6.weight" in state:
            raise CheckpointError(f"{file.path} is OpenPose's model of hands or faces; {_WANTED}")
        if any(re.search(r"^\d|prelu|stage0", key) for key in state):
            raise CheckpointError(f"{file.path} is another port or model of OpenPose; {_WANTED}")
        return cls.filled(state, str(file.path))

    @classmethod
    def shaped_like(cls, state: State) -> Self:
        return cls(len(state["conv1_1.weight"]))

    def trained_as(self, files: Sequence[WeightFile]) -> Training:
        return Training("aligned", (512, 320), "usual")
