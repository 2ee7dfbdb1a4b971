"""Narrow networks of PASTA-GAN++'s pipeline, their files, and people whom they can annotate."""

import pickle
import sys
import types
from collections import OrderedDict
from unittest import mock

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

from metafit.models.graphonomy.network import Graphonomy
from metafit.models.openpose import OpenPose
from metafit.models.pasta import checks, layers
from metafit.models.pasta import network as pasta

WIDTH = 4

TOP, TROUSERS, FACE = (255, 0, 0), (0, 0, 255), (255, 255, 0)
MARKS = {2: (0, 255, 0), 5: (0, 255, 255), 8: (255, 0, 255), 11: (0, 0, 0)}
PLACES = {1: (160, 90), 2: (100, 125), 5: (220, 125), 8: (125, 280), 11: (195, 280)}


def narrow_pasta():
    """While it lasts, snapshots are expected to be narrow."""
    return mock.patch.object(pasta, "WIDTH", WIDTH)


def random_weights(network, seed=0):
    torch.manual_seed(seed)
    for name, parameter in network.named_parameters():
        if isinstance(network, pasta.PastaGan):
            scale = 0.1 if "bias" in name or "strength" in name or "torgb.weight" in name else 1
            nn.init.normal_(
                parameter, float("affine.bias" in name), 100 if "fc0.w" in name else scale
            )
        elif parameter.ndim > 1:
            nn.init.normal_(parameter, std=1.3 / parameter[0].numel() ** 0.5)
        else:
            nn.init.normal_(parameter, float(name.endswith("weight")), 0.1)
    return network.eval().requires_grad_(False)


def published_state(network):
    return {key.removeprefix("reasoning."): x for key, x in network.state_dict().items()}


def snapshot(network=None, edit=None, protocol=3, clamp=256):
    """A pickle in the authors' layout. `edit(modules)` may change each path's record first."""
    network = network or random_weights(pasta.PastaGan(WIDTH))
    modules = {
        path: {
            "type": "class",
            "version": 6,
            "module_src": "",
            "class_name": name,
            "state": {group: OrderedDict() for group in ("_parameters", "_buffers", "_modules")}
            | settings,
        }
        for path, name, settings in checks.expected_modules(network, clamp)
    }
    for key, tensor in network.state_dict().items():
        path, _, name = key.rpartition(".")
        modules[path]["state"]["_parameters"][name] = nn.Parameter(tensor, requires_grad=False)
    for path, record in modules.items():
        if path:
            record["state"]["_buffers"]["resample_filter"] = torch.tensor(layers.TAPS)
            parent, _, name = path.rpartition(".")
            modules[parent]["state"]["_modules"][name] = Persistent(record)
    if edit:
        edit(modules)
    package = types.ModuleType("torch_utils")
    package.persistence = types.SimpleNamespace(
        _reconstruct_persistent_obj=_reconstruct_persistent_obj
    )
    stand_ins = {"torch_utils": package, "torch_utils.persistence": package.persistence}
    with mock.patch.dict(sys.modules, stand_ins):
        return pickle.dumps({"G": None, "G_ema": Persistent(modules[""])}, protocol)


def _reconstruct_persistent_obj(record):
    raise AssertionError("the snapshot's code has run")


_reconstruct_persistent_obj.__module__ = "torch_utils.persistence"


class Persistent:
    def __init__(self, record):
        self.record = record

    def __reduce__(self):
        return _reconstruct_persistent_obj, (self.record,)


def person(seed=0, *, top=True, trousers=True, face=True, hips=True, features=False):
    """Its pure colours are what the wired networks look for.

    Random weights paint no face, so only a blank one, without `features`, passes the face check.
    """
    photo = Image.new("RGB", (320, 512), (150, 150, 150))
    draw = ImageDraw.Draw(photo)
    for shown, box, colour in (
        (top, (90, 115, 230, 270), TOP),
        (trousers, (110, 271, 210, 500), TROUSERS),
        (face, (146, 76, 174, 104), FACE),
    ):
        if shown:
            draw.rectangle(box, colour)
    for joint, colour in list(MARKS.items())[: 4 if hips else 2]:
        draw.circle(PLACES[joint], 9, colour)
    weave = np.random.default_rng(seed).integers(5, 30, (64, 40, 3)).repeat(8, 0).repeat(8, 1)
    if not features:
        weave[64:112, 136:184] = 15
    return Image.fromarray(np.abs(np.array(photo) - weave).astype(np.uint8))


def annotations_of(photo):
    """The joints and labels that the wired networks come near to."""
    joints, labels = np.zeros((18, 3)), np.zeros((512, 320), np.uint8)
    for joint, place in PLACES.items():
        joints[joint] = *place, 1
    for label, colour in {5: TOP, 9: TROUSERS, 13: FACE}.items():
        labels[np.abs(np.array(photo, int) - colour).max(2) < 40] = label
    return joints, labels


def _blank(network):
    for module in network.modules():
        for parameter in [] if isinstance(module, nn.BatchNorm2d) else module.parameters(False):
            nn.init.zeros_(parameter)
    return network.eval().requires_grad_(False)


def _detect(conv, colours, gain):
    """Channel n answers to the nth colour. The networks read BGR."""
    for channel, colour in enumerate(colours):
        conv.weight[channel, :, 1, 1] = gain * torch.tensor(colour[::-1]).sub(127.5).sign()


def _carry(conv, sources, targets=None):
    centre = conv.kernel_size[0] // 2
    for source, target in zip(sources, targets or range(len(sources)), strict=True):
        conv.weight[
            (source, 0, centre, centre) if conv.groups > 1 else (target, source, centre, centre)
        ] = 1


def wired_openpose():
    """Random weights find no person, so these are set by hand to find `person`'s marks."""
    network, five = _blank(OpenPose(8)), range(5)
    _detect(network.conv1_1, [FACE, *MARKS.values()], 3)
    network.conv1_1.bias[:] = -3
    for name, conv in list(network.named_children())[1:]:
        if name == "Mconv1_stage6_L2":
            _carry(conv, range(57, 62))
        elif name == "Mconv7_stage6_L2":
            _carry(conv, five, [1, *MARKS])
        elif "_L" not in name or "stage6_L2" in name:
            _carry(conv, five)
    network.Mconv7_stage6_L1.bias[[12, 20, 1, 7]] = torch.tensor([-1.0, 1, 1, 1])
    return network


def wired_graphonomy():
    network, three = _blank(Graphonomy(4, 8, 4)), range(3)
    backbone, decoder = network.xception_features, network.decoder
    _detect(backbone.conv1, [TOP, TROUSERS, FACE], 1)
    backbone.bn1.bias[:] = -2
    _carry(decoder[0][0].depthwise, range(32, 35))
    _carry(decoder[0][0].pointwise, range(32, 35))
    path = [backbone.conv2, backbone.block1.skip, backbone.block2.rep, decoder[1]]
    for part in [*path, network.feature_projection_conv1, network.target_skip_conv]:
        for conv in (module for module in part.modules() if isinstance(module, nn.Conv2d)):
            _carry(conv, three)
    _carry(network.semantic, three, [5, 9, 13])
    network.semantic.bias[0] = 0.3
    return network


def save_pipeline(folder):
    """The arguments that build it."""
    (folder / "network-snapshot-1.pkl").write_bytes(snapshot())
    torch.save(wired_openpose().state_dict(), folder / "pose.pth")
    torch.save(published_state(wired_graphonomy()), folder / "parser.pth")
    return [
        str(folder / "network-snapshot-1.pkl"),
        *(f"--{name}={folder / name}.pth" for name in ("pose", "parser")),
    ]
