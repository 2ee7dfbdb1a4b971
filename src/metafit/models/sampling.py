"""Bilinear sampling along a flow.

A flow is an absolute sampling grid in [-1, 1], N × 2 × H × W with x first. It stays in FP32
whatever the features' type: FP16 resolves only a tenth of a pixel near the frame.
"""

import torch
from torch import Tensor
from torch.nn import functional


def sample(source: Tensor, flow: Tensor, padding: str = "border") -> Tensor:
    # The released weights were trained on PyTorch 1.1, which aligned corners by default.
    sampled = functional.grid_sample(
        source.to(flow.dtype), flow.permute(0, 2, 3, 1), padding_mode=padding, align_corners=True
    )
    return sampled.to(source.dtype)


def offset_to_flow(offset: Tensor) -> Tensor:
    """The flow that reads each pixel `offset` pixels away from itself."""
    height, width = offset.shape[2:]
    device, dtype = offset.device, torch.promote_types(offset.dtype, torch.float32)
    rows = torch.arange(height, device=device, dtype=dtype).view(height, 1).expand(height, width)
    columns = torch.arange(width, device=device, dtype=dtype).expand(height, width)
    # Made on the device, not copied to it, so that a CUDA graph can capture this.
    pixel = torch.stack([rows.new_full((1, 1), 2 / (size - 1)) for size in (width, height)])
    return offset.to(dtype) * pixel + (torch.stack([columns, rows]) * pixel - 1)


def upsample_flow(flow: Tensor) -> Tensor:
    return functional.interpolate(flow, scale_factor=2.0, mode="bilinear", align_corners=False)


def upsample_nearest(features: Tensor) -> Tensor:
    return functional.interpolate(features, scale_factor=2.0, mode="nearest")
