"""The kernels as TensorRT plugins.

To load a bundle's engines from your own code:

    from metafit.plugins.tensorrt import register_plugins

    trt = register_plugins("tensorrt")  # or "tensorrt-rtx"
"""

import threading
from typing import Any

from metafit.errors import BackendError
from metafit.plugins.tensorrt import library
from metafit.plugins.tensorrt.ops import NAMESPACE, OPS

__all__ = ["register_plugins"]


_creators: dict[str, Any] = {}  # The registry only points to them.
_registering = threading.Lock()


def register_plugins(name: library.LibraryName = "tensorrt") -> Any:
    """Import that library, register the plugins once, and return its module."""
    trt = library.load(name)
    from metafit.plugins.tensorrt.plugin import Creator

    with _registering:
        for op in OPS.values():
            if op.name not in _creators:
                creator = Creator(op)
                if not trt.get_plugin_registry().register_creator(creator, NAMESPACE):
                    raise BackendError(f"{name} already has a plugin {NAMESPACE}::{op.name}")
                _creators[op.name] = creator
    return trt
