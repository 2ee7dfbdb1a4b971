"""Flow-Style-VTON (He et al., CVPR 2022): PF-AFN with modulated convolutions for correlation."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from metafit.bundle.signature import Size
from metafit.models.generator import Names, ResidualGenerator
from metafit.models.halves import TwoFileNetwork, generator_like
from metafit.models.network import State, Training, WeightFile
from metafit.models.pfafn import Encoder, FlowLevel, head_names
from metafit.models.warping import LEVELS, VITON_SIZE, leaky, output_widths

_COARSEST_STRIDE = 2**LEVELS


class Scales(NamedTuple):
    """The scales of a modulated convolution's input and output, each N × C × 1 × 1."""

    before: Tensor
    after: Tensor


class ModulatedConv(nn.Module):
    """A convolution that scales its input and output, to avoid scaling weights for each pair."""

    def __init__(self, inputs: int, outputs: int, style_width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 3, 3))
        self.bias = nn.Parameter(torch.zeros(1, outputs, 1, 1))
        self.style = nn.Linear(style_width, inputs)

    def kernel(self) -> Tensor:
        """Scale the weight, which checkpoints store unscaled."""
        return self.weight * math.sqrt(2 / self.weight[0].numel())

    def forward(self, x: Tensor, scales: Scales) -> Tensor:
        before, after = (scale.to(x.dtype) for scale in scales)
        return functional.conv2d(x * before, self.kernel(), padding=1) * after + self.bias


class StyledHead(nn.ModuleList):
    """Predicts a displacement in pixels from the garment, as the pair's style says."""

    def __init__(self, widths: Sequence[int], style_width: int) -> None:
        super().__init__(ModulatedConv(*pair, style_width) for pair in pairwise([*widths, 2]))

    def forward(self, evidence: tuple[Sequence[Scales], Tensor]) -> Tensor:
        all_scales, x = evidence
        for index, (conv, scales) in enumerate(zip(self, all_scales, strict=True)):
            x = conv(functional.leaky_relu(x, 0.2) * math.sqrt(2) if index else x, scales)
        return x


class Modulation(nn.Module):
    """Gives the scales of one convolution at every level together, which saves a GPU launches."""

    def forward(self, style: Tensor, convs: Sequence[ModulatedConv]) -> list[Scales]:
        weight = torch.cat([conv.style.weight for conv in convs]).float()
        bias = torch.cat([conv.style.bias for conv in convs]).float()
        before = functional.linear(style.float(), weight * math.sqrt(2 / weight.shape[1]), bias)
        before = before.view(len(style), len(convs), 1, -1)
        squares = torch.stack([conv.kernel().float().square().sum((2, 3)).T for conv in convs])
        after = torch.rsqrt(before.square() @ squares + 1e-5)
        # The input is then never enlarged, which keeps it within FP16 and steadies INT8's ranges.
        largest = before.abs().amax(3, keepdim=True).clamp(min=1e-3)
        before, after = (x.transpose(2, 3) for x in (before / largest, after * largest))
        return [
            Scales(before[:, level, :, :, None], after[:, level, :, :, None])
            for level in range(len(convs))
        ]


class StyleConv(nn.Conv2d):
    """A convolution over a pyramid's whole coarsest level, which gives half of the style."""

    def forward(self, input: Tensor) -> Tensor:
        return leaky(super().forward(input)).flatten(1)


class FlowStyle(TwoFileNetwork):
    architecture = "flowstyle"
    released_names = "PFAFN_warp_epoch_101.pth", "PFAFN_gen_epoch_101.pth"
    released_container = "legacy"
    fp32_modules = ("person_style", "garment_style", "modulation")

    def __init__(
        self,
        encoder_widths: Sequence[int] = (64, 128, 256, 256, 256),
        pyramid_width: int = 256,
        head_widths: Sequence[int] = (128, 64, 32),
        generator: nn.Module | None = None,
        styled_widths: Sequence[int] = (49, 49, 128),
        style_width: int = 256,
        size: Size = VITON_SIZE,
    ) -> None:
        super().__init__()
        self.size = size
        self.person_encoder = Encoder(encoder_widths, pyramid_width)
        self.garment_encoder = Encoder(encoder_widths, pyramid_width)
        kernel = size[0] // _COARSEST_STRIDE, size[1] // _COARSEST_STRIDE
        self.person_style = StyleConv(pyramid_width, style_width // 2, kernel)
        self.garment_style = StyleConv(pyramid_width, style_width // 2, kernel)
        self.modulation = Modulation()
        head = partial(StyledHead, [pyramid_width, *styled_widths], style_width)
        self.flow = nn.ModuleList(
            FlowLevel(head(), pyramid_width, head_widths) for _ in range(LEVELS)
        )
        self.generator = generator or ResidualGenerator()

    @classmethod
    def recognises(cls, file: WeightFile) -> bool:
        return file.has("aflow_net.netStyle.", "person_style.")

    @classmethod
    def warp_names(cls) -> Names:
        yield from Encoder.names()
        yield from head_names("netRefine", "refine")
        yield "aflow_net.cond_style.0", "person_style"
        yield "aflow_net.image_style.0", "garment_style"
        convs = list(product(("netStyle", "netF"), ("conv0", "conv1")))
        for level, (index, (group, conv)) in product(range(LEVELS), enumerate(convs)):
            theirs, ours = f"aflow_net.{group}.{level}.{conv}", f"flow.{level}.match.{index}"
            yield theirs, ours
            yield f"{theirs}.mlp_class_std.linear.weight_orig", f"{ours}.style.weight"
            yield f"{theirs}.mlp_class_std.linear.bias", f"{ours}.style.bias"

    @classmethod
    def shaped_like(cls, state: State) -> Self:
        half_style, pyramid_width, height, width = state["person_style.weight"].shape
        return cls(
            output_widths(state, "person_encoder.levels.{}.0.conv"),
            pyramid_width,
            output_widths(state, "flow.0.refine.hidden.{}", 3),
            generator_like(state),
            output_widths(state, "flow.0.match.{}", 3),
            2 * half_style,
            (_COARSEST_STRIDE * height, _COARSEST_STRIDE * width),
        )

    def trained_as(self, files: Sequence[WeightFile]) -> Training:
        return replace(super().trained_as(files), size=self.size, size_is="fixed")

    def estimate_flow(self, person: Sequence[Tensor], garment: Sequence[Tensor]) -> Tensor:
        style = torch.cat([self.person_style(person[0]), self.garment_style(garment[0])], 1)
        heads = (level.get_submodule("match").children() for level in self.flow)
        by_place = [self.modulation(style, convs) for convs in zip(*heads, strict=True)]
        flow: Tensor | None = None
        for level, features, source, *scales in zip(
            self.flow, person, garment, *by_place, strict=True
        ):
            flow = level(features, source, flow, self.sampler, lambda x, scales=scales: (scales, x))
        assert flow is not None
        return flow
