"""A depthwise convolution whose backward pass is quick on a CPU, unlike PyTorch's own."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


@cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/depthwise.so"
        flags = ["-O3", "-march=native", "-fPIC", "-shared"]
        subprocess.run(
            ["g++", *flags, Path(__file__).with_suffix(".cpp"), "-o", library], check=True
        )
        return ctypes.CDLL(library)


class Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        return functional.conv2d(x, weight, bias, stride, weight.shape[-1] // 2, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        x, grad = (tensor.permute(0, 2, 3, 1).contiguous() for tensor in (x, grad))
        kernel = weight.permute(1, 2, 3, 0).contiguous()
        x_grad, kernel_grad = torch.zeros_like(x), torch.zeros_like(kernel)
        _library().backward(
            *map(ctypes.c_long, (*x.shape, weight.shape[-1], ctx.stride)),
            *(ctypes.c_void_p(each.data_ptr()) for each in (x, kernel, grad, x_grad, kernel_grad)),
        )
        bias_grad = grad.flatten(0, 2).sum(0)
        return x_grad.permute(0, 3, 1, 2), kernel_grad.permute(3, 0, 1, 2), bias_grad, None
