"""Bilinear sampling along a flow.

A flow is an absolute sampling grid in [-1, 1], N × 2 × H × W with x first. It stays in FP32
whatever the features' type: FP16 resolves only a tenth of a pixel near the frame.
"""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from metafit.bundle.signature import Corners
from metafit.plugins.torch_ops import offset_to_flow


def sample(
    source: Tensor, flow: Tensor, padding: str = "border", corners: Corners = "aligned"
) -> Tensor:
    grid, aligned = flow.permute(0, 2, 3, 1), corners == "aligned"
    sampled = functional.grid_sample(
        source.to(flow.dtype), grid, padding_mode=padding, align_corners=aligned
    )
    return sampled.to(source.dtype)


@dataclass(frozen=True)
class Sampler:
    """Samples features and flows with the corners that a network was trained with."""

    corners: Corners = "aligned"

    def sample(self, source: Tensor, flow: Tensor, padding: str = "border") -> Tensor:
        return sample(source, flow, padding, self.corners)

    def compose(self, flow: Tensor, offset: Tensor) -> Tensor:
        """Give the flow that first steps `offset` pixels aside, and then follows `flow`."""
        return self.sample(flow, offset_to_flow(offset))


def upsample_bilinear(x: Tensor) -> Tensor:
    return functional.interpolate(x, scale_factor=2.0, mode="bilinear", align_corners=False)


def upsample_nearest(features: Tensor) -> Tensor:
    return functional.interpolate(features, scale_factor=2.0, mode="nearest")
