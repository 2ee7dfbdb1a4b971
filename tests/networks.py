"""Narrow networks with random weights in which every layer shows."""

import contextlib
from unittest import mock

import safetensors.torch
import torch
from torch import nn

from metafit.bundle.signature import Cut, Input, Output, Signature
from metafit.export.trace import trace
from metafit.graphs.nodes import set_signature
from metafit.models.dmvton import DmVton
from metafit.models.flowstyle import FlowStyle, ModulatedConv
from metafit.models.generator import ResidualGenerator
from metafit.models.halves import renamed
from metafit.models.lite import PfafnLite
from metafit.models.mobile import MobileGenerator
from metafit.models.pfafn import Pfafn

SIZE = (96, 64)


def narrow_network(architecture="pfafn", seed=0, corners="aligned"):
    torch.manual_seed(seed)
    if architecture == "pfafn":
        network = Pfafn((8, 8, 16, 16, 24), 32, (16, 8, 8), ResidualGenerator((8, 16, 16, 24, 24)))
    elif architecture == "flowstyle":
        generator = ResidualGenerator((8, 16, 16, 24, 24))
        network = FlowStyle((8, 8, 16, 16, 24), 32, (16, 8, 8), generator, (9, 9, 16), 12, SIZE)
    elif architecture == "dmvton":
        generator = MobileGenerator((8, 8, 10, 12, 14, 16, 18, 20, 24))
        network = DmVton((8, 4, 6, 8, 10, 12, 14, 16), 32, (16, 8, 8), generator)
    else:
        network = PfafnLite((8, 16, 16, 24, 24), (16, 16, 8, 8, 8), (8, 16, 16, 24, 24))
    network.corners = corners
    network.eval().requires_grad_(False)
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            nn.init.normal_(layer.weight, std=_gain(name) / layer.weight[0].numel() ** 0.5)
        elif isinstance(layer, ModulatedConv | nn.Linear):
            nn.init.normal_(layer.weight)
        elif isinstance(layer, nn.InstanceNorm2d):
            nn.init.uniform_(layer.weight, 0.1, 0.3)  # at 1, 18 such blocks amplify any rounding
        elif getattr(layer, "weight", None) is not None:
            nn.init.uniform_(layer.weight, 0.7, 1.3)
        if getattr(layer, "bias", None) is not None:
            nn.init.normal_(layer.bias, std=0.1)
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.normal_(layer.running_mean, std=0.1)
            nn.init.uniform_(layer.running_var, 0.7, 1.3)
    return network


def _gain(name):
    if name.endswith("match.hidden.0"):
        return 8.0
    if name.endswith(".6"):  # the end of a mobile block
        return 0.7
    if name.endswith("offset"):
        return 0.05 if name.startswith("heads") else 0.4
    if name.endswith(("conv2", "second.conv", "output")) or "context" in name:
        return 0.5
    return 0.7 if "lateral" in name or "smooth" in name else 1.35


def released_states(network):
    """A network's weights as the authors' two files hold them."""
    states = []
    for names in (network.warp_names(), network.generator.names()):
        theirs = {ours: their_name for their_name, ours in names}
        state = network.state_dict().items()
        states.append({renamed(theirs, k): v.clone() for k, v in state if renamed(theirs, k) != k})
    return states


def save_checkpoint(network, folder):
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(network, PfafnLite):
        safetensors.torch.save_file(network.state_dict(), folder / "lite.safetensors")
        return folder
    zipped = network.released_container == "zip"
    for name, state in zip(network.released_names, released_states(network), strict=True):
        torch.save(state, folder / name, _use_new_zipfile_serialization=zipped)
    return folder


_traces = {}


def traced(network, size=SIZE):
    """A fresh copy of the network's ONNX graph. Tracing takes seconds, so it is done once."""
    weights = tuple(float(value.double().sum()) for value in network.state_dict().values())
    key = weights, size, network.corners
    if key not in _traces:
        _traces[key] = trace(network, size)
    return _traces[key].clone()


@contextlib.contextmanager
def remembering_traces():
    with (
        mock.patch("metafit.building.build.trace", traced),
        mock.patch("metafit.building.onnx_file.trace", traced),
    ):
        yield


def sign(graph):
    """For a hand-made graph: each input is a photo but `mask`, and each output a picture."""
    names = [x.name for x in graph.inputs]
    inputs = tuple(Input(name, "garment" if name == "mask" else name, (1, 1)) for name in names)
    outputs = tuple(Output(x.name, "picture") for x in graph.outputs)
    set_signature(graph, Signature(inputs, outputs, (Cut("whole"),)))
