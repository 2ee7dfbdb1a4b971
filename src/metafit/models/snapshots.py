"""StyleGAN2-ADA's snapshots: pickled modules with their source, which `pickle.load` would run."""

import io
import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metafit.errors import CheckpointError
from metafit.models.pickles import Described, read_pickle

_PERSISTENT = "torch_utils.persistence._reconstruct_persistent_obj"
_PARAMETER, _TENSOR = "torch._utils._rebuild_parameter", "torch._utils._rebuild_tensor_v2"
_STORAGE, _SCALAR = "torch.storage._load_from_bytes", "numpy.core.multiarray.scalar"
_LAYERS = (
    "container.Sequential linear.Linear activation.ReLU activation.LeakyReLU "
    "instancenorm.InstanceNorm2d pooling.AdaptiveAvgPool2d"
)
_NAMES = {
    *(_PERSISTENT, _PARAMETER, _TENSOR, _STORAGE, _SCALAR, "numpy.dtype", "builtins.set"),
    *("collections.OrderedDict", "dnnlib.util.EasyDict", "training.networks.Dense"),
    *(f"torch.nn.modules.{layer}" for layer in _LAYERS.split()),
}
_MOST_ENTRIES = 50_000  # of modules, their tensors and their attributes; a generator has 7,000
_LONGEST_PATH = 200


@dataclass(frozen=True)
class PickledModule:
    class_name: str
    settings: dict[str, str | float | None]
    source: str
    """The text of the file that defined its class; empty for PyTorch's own classes."""


def read_snapshot(path: Path) -> tuple[dict[str, Tensor], dict[str, PickledModule]]:
    """Read the tensors and the modules of the averaged generator, each by its dotted name."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view:
        snapshot = read_pickle(view, _NAMES)  # type: ignore[arg-type]
    if not isinstance(snapshot, dict) or "G_ema" not in snapshot:
        raise CheckpointError(f"{path} is a pickle, but no snapshot of a generator (G_ema)")
    return _unpacked(snapshot["G_ema"], path.stat().st_size)


def _unpacked(
    generator: Described, spare_bytes: int
) -> tuple[dict[str, Tensor], dict[str, PickledModule]]:
    """Flatten the module tree, within limits: a pickle can repeat a part or contain itself."""
    tensors, modules = {}, {}
    pending, entries = [("", generator)], 0
    while pending:
        prefix, module = pending.pop()
        name, state, source = module.name.rpartition(".")[2], module.state, ""
        if module.name == _PERSISTENT:
            [record] = module.arguments
            name, state, source = record["class_name"], record["state"], record["module_src"]
        groups = state["_parameters"], state["_buffers"], state["_modules"]
        entries += len(state) + sum(map(len, groups))
        if entries > _MOST_ENTRIES or not type(name) is type(source) is str:
            raise ValueError("no module")
        settings = {key: _setting(value) for key, value in state.items()}
        modules[prefix[:-1]] = PickledModule(name[:_LONGEST_PATH], settings, source)
        for group in groups:
            for key, member in group.items():
                if len(prefix) + len(key) > _LONGEST_PATH:
                    raise ValueError("no name")
                if member is not None and group is state["_modules"]:
                    pending.append((f"{prefix}{key}.", member))
                elif member is not None:
                    tensors[prefix + key], read = _tensor(member)
                    if (spare_bytes := spare_bytes - read) < 0:
                        raise ValueError("more weights than the file has bytes")
    return tensors, modules


def _setting(value: Any) -> str | float | None:
    if isinstance(value, Described) and value.name == _SCALAR:
        return float(struct.unpack("<d", value.arguments[1])[0])
    return value if isinstance(value, str | int | float | None) else type(value).__name__


def _tensor(described: Described) -> tuple[Tensor, int]:
    """Rebuild a tensor, and return it with the size of its storage in bytes."""
    view = described.arguments[0] if described.name == _PARAMETER else described
    storage, offset, shape, strides = view.arguments[:4]
    [content] = storage.arguments
    file = io.BytesIO(content)
    magic, _, _, identity, _ = (read_pickle(file, ["torch.FloatStorage"]) for _ in range(5))
    [count] = struct.unpack("<q", file.read(8))
    values = np.frombuffer(content, "<f4", offset=file.tell())
    names = view.name, storage.name, identity.arguments[1].name
    if (
        names != (_TENSOR, _STORAGE, "torch.FloatStorage")
        or (magic, count) != (torch.serialization.MAGIC_NUMBER, len(values))
        or not len(shape) == len(strides) <= 4
        or not all(type(n) is int and 0 <= n <= count for n in (offset, *shape, *strides))
        or not 0 < math.prod(shape) <= count
        or offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) >= count
    ):
        raise ValueError("no tensor, or one that reaches outside its storage")
    strided = np.lib.stride_tricks.as_strided(values[offset:], shape, [4 * n for n in strides])
    return torch.from_numpy(np.array(strided, np.float32, order="C")), len(content)
