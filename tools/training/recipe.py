"""Run the stages in order, keeping a checkpoint from which a run continues exactly."""

import copy
import io
import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn

from metafit.files import write_atomically
from metafit.models.lite import PfafnLite
from tools.training.optimiser import Optimiser
from tools.training.stage import Stage

log = logging.getLogger(__name__)


def train(network: PfafnLite, stages: Sequence[Stage], checkpoint: Path, every: int = 100) -> None:
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    saved = torch.load(checkpoint) if checkpoint.exists() else {"stage": 0, "step": 0}
    if saved["step"]:
        network.load_state_dict(saved["network"])
    for index, stage in list(enumerate(stages))[saved["stage"] :]:
        network.eval()
        modules = [module.train() for module in stage.trained()]
        optimiser = Optimiser(modules, stage.rate, stage.end_rate)
        first = saved["step"] if index == saved["stage"] else 0
        if first:
            optimiser.load_state_dict(saved["optimiser"])
        else:
            stage.initialise()
        totals: defaultdict[str, float] = defaultdict(float)
        for step in range(first, stage.steps):
            losses = stage.losses(np.random.default_rng([stage.seed, index, step]), step)
            torch.autograd.backward(list(losses.values()))
            stage.adjust_gradients()
            optimiser.step(step, stage.steps)
            for name, loss in losses.items():
                totals[name] += loss.item()
            done = step + 1
            if done % every == 0 or done == stage.steps:
                state = {"network": network.state_dict(), "optimiser": optimiser.state_dict()}
                file = io.BytesIO()
                torch.save({"stage": index, "step": done, **state}, file)
                write_atomically(checkpoint, file.getvalue())
                means = ", ".join(f"{k} {v / (step % every + 1):.4f}" for k, v in totals.items())
                name = type(stage).__name__
                log.info(
                    "%s %d/%d, %.0f CPU s: %s", name, done, stage.steps, time.process_time(), means
                )
                totals.clear()
    network.eval()


@torch.no_grad()
def _with_norms_folded(network: PfafnLite) -> PfafnLite:
    """Export folds each batch norm into its convolution, and an FP16 build rounds the product.

    Folding before the weights are stored in FP16 leaves such a build nothing to round.
    """
    network = copy.deepcopy(network)
    for conv, norm in pairwise(network.modules()):
        if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            assert norm.running_mean is not None
            assert norm.running_var is not None
            scale = norm.weight / (norm.running_var + norm.eps).sqrt()
            conv.weight *= scale[:, None, None, None]
            norm.bias -= norm.running_mean * scale
            norm.weight.fill_(1)
            norm.reset_running_stats()
    return network


def save_weights(network: PfafnLite, path: Path) -> None:
    state = {
        name: (tensor.half() if tensor.is_floating_point() else tensor).contiguous()
        for name, tensor in _with_norms_folded(network).state_dict().items()
    }
    write_atomically(path, safetensors.torch.save(state))
