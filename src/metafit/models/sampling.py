"""Bilinear sampling along a flow.

A flow is an absolute sampling grid in [-1, 1], N × 2 × H × W with x first. It stays in FP32
whatever the features' type: FP16 resolves only a tenth of a pixel near the frame.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from metafit.bundle.signature import Corners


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
    """A network's two uses of sampling, in the convention that its weights were trained with."""

    corners: Corners = "aligned"

    def sample(self, source: Tensor, flow: Tensor, padding: str = "border") -> Tensor:
        return sample(source, flow, padding, self.corners)

    def compose(self, flow: Tensor, offset: Tensor) -> Tensor:
        """The flow that first steps `offset` pixels aside, and then follows `flow`."""
        return self.sample(flow, offset_to_flow(offset))


def offset_to_flow(offset: Tensor) -> Tensor:
    """The flow that reads each pixel `offset` pixels away from itself, if corners are aligned.

    Weights trained with unaligned corners used this same formula, and have learnt its error.
    """
    height, width = offset.shape[2:]
    device, dtype = offset.device, torch.promote_types(offset.dtype, torch.float32)
    rows = torch.arange(height, device=device, dtype=dtype).view(height, 1).expand(height, width)
    columns = torch.arange(width, device=device, dtype=dtype).expand(height, width)
    # Made on the device, not copied to it, so that a CUDA graph can capture this.
    pixel = torch.stack([rows.new_full((1, 1), 2 / (size - 1)) for size in (width, height)])
    return offset.to(dtype) * pixel + (torch.stack([columns, rows]) * pixel - 1)


def upsample_bilinear(x: Tensor) -> Tensor:
    return functional.interpolate(x, scale_factor=2.0, mode="bilinear", align_corners=False)


def upsample_nearest(features: Tensor) -> Tensor:
    return functional.interpolate(features, scale_factor=2.0, mode="nearest")
