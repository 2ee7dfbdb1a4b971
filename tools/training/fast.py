"""The same network, computed in ways that suit one CPU core. Tests hold the two equal."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from metafit.models.generator import UNet
from metafit.models.sampling import upsample_nearest
from metafit.models.warping import COST_CHANNELS
from metafit.plugins.torch_ops import RADIUS


@cache
def _kernels(channels: int) -> ctypes.CDLL:
    source = Path(__file__).with_name("correlation.cpp")
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/correlation.so"
        flags = ["-O3", "-march=native", "-ffast-math", "-fopenmp-simd", "-fPIC"]
        compiled = f"{folder}/correlation.o"
        subprocess.run(
            ["g++", *flags, f"-DCHANNELS={channels}", "-c", source, "-o", compiled], check=True
        )
        # Linked apart, as -ffast-math would otherwise change the process's floating-point mode.
        subprocess.run(["g++", "-shared", compiled, "-o", library], check=True)
        return ctypes.CDLL(library)


def _launch(name: str, *tensors: Tensor) -> None:
    *sizes, channels = tensors[0].shape
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
    getattr(_kernels(channels), name)(*map(ctypes.c_long, sizes), *pointers)


class _Correlation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, padded_b: Tensor) -> Tensor:
        ctx.save_for_backward(a, padded_b)
        cost = a.new_empty(*a.shape[:3], COST_CHANNELS)
        _launch("forward", a, padded_b, cost)
        return cost

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        grads = tuple(torch.zeros_like(tensor) for tensor in ctx.saved_tensors)
        _launch("backward", *ctx.saved_tensors, grad.contiguous(), *grads)
        return grads


def correlation(a: Tensor, b: Tensor) -> Tensor:
    inputs = (
        x.permute(0, 2, 3, 1).float().contiguous() for x in (a, functional.pad(b, [RADIUS] * 4))
    )
    cost: Tensor = _Correlation.apply(*inputs)  # type: ignore[no-untyped-call]
    return cost.permute(0, 3, 1, 2).to(a.dtype)


def upsampled_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A 3 × 3 convolution of `x` upsampled twofold, computed at the size of `x`."""
    taps = weight.new_tensor([[[1, 0, 0], [0, 1, 1], [0, 0, 0]], [[0, 0, 0], [1, 1, 0], [0, 0, 1]]])
    with torch.autocast("cpu", enabled=False):
        phases = torch.einsum("oiyx,pay,qbx->opqiab", weight, taps, taps).flatten(0, 2)
    return functional.pixel_shuffle(
        functional.conv2d(x, phases, bias.repeat_interleave(4), padding=1), 2
    )


def _instance_norm(x: Tensor, norm: Any) -> Tensor:
    # Unlike instance_norm, batch_norm has a channels-last kernel. `x` is a single picture.
    return functional.batch_norm(x, None, None, norm.weight, norm.bias, training=True, eps=norm.eps)


def _blocks(level: Any, x: Tensor) -> Tensor:
    for block in level.blocks:
        hidden = torch.relu(_instance_norm(block.conv1(x), block.norm1))
        x = x + _instance_norm(block.conv2(hidden), block.norm2)
    return x


def _level(level: Any, x: Tensor, with_blocks: bool) -> Tensor:
    x = torch.relu(level.norm(level.conv(x)))
    return torch.cat([_blocks(level, one) for one in x.split(1)]) if with_blocks else x


def generator_logits(generator: UNet, x: Tensor, outer_blocks: bool = True) -> Tensor:
    """The outermost blocks cost most, and can be left out for as long as they add zero."""
    skips: list[Tensor] = []
    for level in generator.down:
        x = _level(level, x, outer_blocks or bool(skips))
        skips.append(x)
    skips.pop()
    for level in generator.up:
        skip = skips.pop()
        x = torch.cat([skip, _level(level, upsample_nearest(x), outer_blocks or bool(skips))], 1)
    return upsampled_conv(x, *generator.output.parameters()).float().contiguous()
