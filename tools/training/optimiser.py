"""Muon for the hidden convolutions and Adam for the rest, under one schedule."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

WARM_UP_STEPS = 60
DECAY_SHARE = 0.6


def _as_matrix(kernel: Tensor) -> Tensor:
    return kernel.permute(0, 2, 3, 1).view(len(kernel), -1)


class Optimiser:
    def __init__(self, modules: Iterable[nn.Module], rate: float, end_rate: float) -> None:
        self._parameters = [parameter for module in modules for parameter in module.parameters()]
        self._kernels, ends, vectors = [], [], []
        for parameter in self._parameters:
            if parameter.ndim == 1:
                vectors.append(parameter)
            elif len(parameter) <= 4 or parameter.shape[1] == 7:
                ends.append(parameter)  # the flow offsets; the generator's input and output
            else:
                self._kernels.append(parameter)
        # Muon takes matrices. These views share the channels-last kernels' memory.
        self._matrices = [_as_matrix(kernel.detach()) for kernel in self._kernels]
        groups = [{"params": vectors}, {"params": ends, "lr": end_rate}]
        self._parts = [
            torch.optim.Muon(self._matrices, rate, 0.04, adjust_lr_fn="match_rms_adamw"),
            torch.optim.Adam(groups, rate, betas=(0.9, 0.99)),
        ]
        self._peaks = [group["lr"] for part in self._parts for group in part.param_groups]

    def step(self, step: int, steps: int) -> None:
        nn.utils.clip_grad_norm_(self._parameters, 1.0, error_if_nonfinite=True)
        for kernel, matrix in zip(self._kernels, self._matrices, strict=True):
            matrix.grad = None if kernel.grad is None else _as_matrix(kernel.grad)
        share = min((step + 1) / WARM_UP_STEPS, 1, (steps - step) / (DECAY_SHARE * steps))
        groups = [group for part in self._parts for group in part.param_groups]
        for group, peak in zip(groups, self._peaks, strict=True):
            group["lr"] = peak * share
        for part in self._parts:
            part.step()
        for parameter in self._parameters:
            parameter.grad = None

    def state_dict(self) -> list[dict[str, Any]]:
        return [part.state_dict() for part in self._parts]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        for part, state in zip(self._parts, states, strict=True):
            part.load_state_dict(state)
