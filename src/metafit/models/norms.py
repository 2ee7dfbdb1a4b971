"""Making batch norms trainable again after they were folded into their convolutions."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from metafit.bundle.signature import Size
from metafit.models.network import Network


def unfold_norms(network: nn.Module, *inputs: Tensor) -> None:
    """Give each batch norm the statistics of this batch, without changing what eval mode computes.

    A folded norm has mean 0 and variance 1 on record, whatever reaches it. Training mode goes by
    the batch instead, and so ruins the picture. After this call, both modes agree on `inputs`.
    """
    modes = {layer: layer.training for layer in network.modules()}
    with ExitStack() as hooks, torch.no_grad():
        for layer, mode in modes.items():
            hooks.callback(setattr, layer, "training", mode)
            if isinstance(layer, nn.BatchNorm2d) and layer.affine and layer.track_running_stats:
                hooks.enter_context(layer.register_forward_pre_hook(_unfold))
        network.eval()(*inputs)


def unfold_if_folded(network: Network, size: Size) -> None:
    """If most of the norms look folded, unfold them on the network's drawn probe."""
    variances = [x for key, x in network.state_dict().items() if key.endswith("running_var")]
    if 2 * sum(bool((x == 1).all()) for x in variances) > len(variances):
        unfold_norms(network, *network.inputs(network.probe(size)).values())


def _unfold(norm: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
    assert norm.running_mean is not None
    assert norm.running_var is not None
    if inputs[0][:, 0].numel() == 1:  # One value has no variance to go by.
        return
    variance, mean = torch.var_mean(inputs[0].float(), (0, 2, 3), correction=0)
    slope = norm.weight / (norm.running_var + norm.eps).sqrt()
    norm.bias.add_(slope * (mean - norm.running_mean))
    norm.weight.copy_(slope * (variance + norm.eps).sqrt())
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance)
