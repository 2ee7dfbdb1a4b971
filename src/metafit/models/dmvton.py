"""DM-VTON (Nguyen-Ngoc et al., ISMAR-Adjunct 2023): PF-AFN's flow between MobileNetV2 encoders."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Self

from torch import Tensor, nn

from metafit.models.generator import Names
from metafit.models.halves import generator_like
from metafit.models.mobile import MobileGenerator, block, stem
from metafit.models.network import State, WeightFile
from metafit.models.pfafn import CorrelatingNetwork
from metafit.models.sampling import upsample_bilinear
from metafit.models.warping import LEVELS, conv3x3, output_widths

_BLOCKS = LEVELS + 2


class MobileEncoder(nn.Module):
    """Turns a picture into a feature pyramid. `lateral` and `smooth` start at the finest level."""

    def __init__(self, widths: Sequence[int], pyramid_width: int) -> None:
        super().__init__()
        self.stem = stem(3, widths[0], 3)
        self.blocks = nn.ModuleList(
            [
                block(widths[0], widths[1], expansion=1),
                *(block(inputs, outputs, stride=2) for inputs, outputs in pairwise(widths[1:-1])),
                block(widths[-2], widths[-1]),
            ]
        )
        self.top = nn.Conv2d(widths[-1], pyramid_width, 1)
        self.lateral = nn.ModuleList(nn.Conv2d(width, pyramid_width, 1) for width in widths[2:-1])
        # The authors share one among the levels, and their files list it five times.
        self.smooth = nn.ModuleList(
            conv3x3(pyramid_width, pyramid_width, bias=True) for _ in range(LEVELS)
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        x, encoded = self.stem(x), []
        for layer in self.blocks:
            encoded.append(x := layer(x))
        merged = self.top(x.mean((2, 3), keepdim=True))
        pyramid: list[Tensor] = []
        for level in reversed(range(LEVELS)):
            coarser = upsample_bilinear(merged) if pyramid else merged
            merged = self.lateral[level](encoded[level + 1]) + coarser
            pyramid.append(self.smooth[level](merged))
        return pyramid


class DmVton(CorrelatingNetwork):
    architecture = "dmvton"
    released_names, released_container = ("dmvton_pf_warp.pt", "dmvton_pf_gen.pt"), "zip"

    def __init__(
        self,
        encoder_widths: Sequence[int] = (32, 16, 24, 32, 64, 96, 160, 320),
        pyramid_width: int = 256,
        head_widths: Sequence[int] = (128, 64, 32),
        generator: nn.Module | None = None,
    ) -> None:
        encoder = partial(MobileEncoder, encoder_widths, pyramid_width)
        super().__init__(encoder, pyramid_width, head_widths, generator or MobileGenerator())

    @classmethod
    def recognises(cls, file: WeightFile) -> bool:
        return file.has("image_mobile.", "cond_mobile.", "person_encoder.stem.")

    @classmethod
    def warp_names(cls) -> Names:
        parts = {"first_layer": "stem", "top_layer": "top"}
        parts |= {"lateral_layers": "lateral", "smooth_layers": "smooth"}
        parts |= {f"inverted_residual_blocks.{at}.0.conv": f"blocks.{at}" for at in range(_BLOCKS)}
        for side, encoder in (("cond", "person_encoder"), ("image", "garment_encoder")):
            for theirs, ours in parts.items():
                yield f"{side}_mobile.{theirs}", f"{encoder}.{ours}"
        yield from super().warp_names()

    @classmethod
    def shaped_like(cls, state: State) -> Self:
        first = len(state["person_encoder.stem.0.weight"])
        return cls(
            [first, *output_widths(state, "person_encoder.blocks.{}.6", _BLOCKS)],
            len(state["person_encoder.top.weight"]),
            output_widths(state, "flow.0.match.hidden.{}", 3),
            generator_like(state),
        )
