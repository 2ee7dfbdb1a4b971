"""Correlation as a PyTorch op with autograd."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

RADIUS = 3
SPAN = 2 * RADIUS + 1


def _shifts(padded: Tensor) -> Iterator[Tensor]:
    height, width = padded.shape[2] - 2 * RADIUS, padded.shape[3] - 2 * RADIUS
    for dy in range(SPAN):
        for dx in range(SPAN):
            yield padded[:, :, dy : dy + height, dx : dx + width]


def plain_correlation(a: Tensor, b: Tensor) -> Tensor:
    """The definition, in standard PyTorch ops."""
    padded = functional.pad(b, [RADIUS] * 4)
    return torch.stack([(a * shifted).mean(1) for shifted in _shifts(padded)], 1)


@torch.library.custom_op("metafit::correlation", mutates_args=())
def correlation(a: Tensor, b: Tensor) -> Tensor:
    """out[n, 7·(dy+3) + (dx+3), y, x] = mean over c of a[n, c, y, x] · b[n, c, y+dy, x+dx]."""
    return plain_correlation(a, b)


@correlation.register_fake
def _(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], SPAN * SPAN, *a.shape[2:])


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    a, b = ctx.saved_tensors
    padded = functional.pad(b, [RADIUS] * 4)
    grad_a, grad_padded = torch.zeros_like(a), torch.zeros_like(padded)
    weights = (grad / a.shape[1]).split(1, 1)
    for weight, shifted, target in zip(weights, _shifts(padded), _shifts(grad_padded), strict=True):
        grad_a.addcmul_(weight, shifted)
        target.addcmul_(weight, a)
    return grad_a, grad_padded[:, :, RADIUS:-RADIUS, RADIUS:-RADIUS]


correlation.register_autograd(_backward, setup_context=_save)
