"""Saving a network as one file that also says how it was trained."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from os import PathLike
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from metafit.bundle.signature import Size
from metafit.errors import InputError
from metafit.files import to_json, write_atomically
from metafit.models.flowstyle import FlowStyle
from metafit.models.halves import GENERATORS
from metafit.models.network import State, Training
from metafit.models.own_classes import class_name, is_own, stock_base
from metafit.models.saved_format import (
    FORMAT_VERSION,
    GENERATOR,
    METADATA_KEY,
    Saved,
    tensors_sha256,
)
from metafit.models.warping import VITON_SIZE, WarpingNetwork

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel, AveragedModel)


def save_checkpoint(
    network: nn.Module, path: str | PathLike[str], *, size: Size | None = None
) -> None:
    """Write a network's weights, architecture, corners and size to one safetensors file.

    The network may be on any device, in any precision, and inside `torch.compile` or DataParallel.
    `size` is the (height, width) that it was trained at. By default that is the size of its last
    call with gradients, or else of the checkpoint that it was loaded from, or else 256 × 192.
    """
    bare = _unwrapped(network)
    if not isinstance(bare, WarpingNetwork):
        raise InputError(
            "save_checkpoint takes a network that warps, such as a Pfafn, a PfafnLite or a "
            f"subclass, not a {type(bare).__name__}"
        )
    tensors, training = dict(_tensors(bare)), _training(bare, size)
    own = is_own(type(bare))
    saved = Saved(
        format_version=FORMAT_VERSION,
        architecture=bare.architecture,
        corners=bare.corners,
        size=training.size,
        size_is="usual" if training.size_is == "unknown" else training.size_is,
        old_clothes=bare.old_clothes,
        own_class=class_name(type(bare)) if own else None,
        arguments={name: _literal(x) for name, x in bare.arguments.items()} if own else {},
        own_layers=_own_layers(bare, tensors),
        tensors_sha256=tensors_sha256(tensors),
    )
    metadata = {METADATA_KEY: to_json(saved, indent=None).decode().strip()}
    write_atomically(Path(path), safetensors.torch.save(tensors, metadata))


def _unwrapped(module: nn.Module) -> nn.Module:
    while isinstance(module, _WRAPPERS) or "_orig_mod" in getattr(module, "_modules", ()):
        module = next(module.children())
    return module


def _layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Walk the layers, with each one's keys' prefix as it would be without any wrappers."""
    yield prefix, module
    for name, child in module._modules.items():  # `named_children` skips a shared one
        if child is not None:
            yield from _layers(_unwrapped(child), f"{prefix}{name}.")


def _tensors(network: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Copy each tensor to the CPU. Tied ones become equal copies, as safetensors requires."""
    for prefix, layer in _layers(network):
        for name, tensor in layer.state_dict().items():
            if "." not in name:
                copy = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
                yield prefix + name, copy


def _training(network: WarpingNetwork, size: Size | None) -> Training:
    given = (int(size[0]), int(size[1])) if size else None
    if isinstance(network, FlowStyle):
        if given not in (None, tuple(network.size)):
            raise InputError(f"the shapes of these weights fix the size at {network.size}")
        return Training(network.corners, network.size, "fixed")
    if given:
        if any(side <= 0 or side % network.size_step for side in given):
            raise InputError(f"size={size}: the sides must be multiples of {network.size_step}")
        return Training(network.corners, given, "known")
    if network.last_trained_at:
        return Training(network.corners, network.last_trained_at[0], "usual")
    return network.loaded_as or Training(network.corners, VITON_SIZE, "usual")


def _literal(argument: object) -> str | None:
    if type(argument) in GENERATORS:
        return GENERATOR
    with suppress(ValueError, SyntaxError):
        ast.literal_eval(text := repr(argument))
        return text
    return None


def _own_layers(network: WarpingNetwork, state: State) -> dict[str, str]:
    """Find the layers that were added or exchanged, which may have no tensor to show it."""
    usual: dict[str, type] = {}
    if base := stock_base(type(network)):
        with torch.device("meta"), suppress(KeyError):
            usual = {prefix: type(layer) for prefix, layer in _layers(base.shaped_like(state))}
    return {
        prefix.removesuffix("."): type(layer).__name__
        for prefix, layer in _layers(network)
        if prefix
        and type(layer) is not usual.get(prefix)
        and not type(layer).__module__.startswith("metafit.")
    }
