"""The one place that imports TensorRT or TensorRT-RTX. A process gets one of them."""

import importlib
import re
import sys
import threading
from typing import Any, Literal

from metafit.errors import BackendError
from metafit.extras import install_command, needs_extra, tensorrt_package
from metafit.plugins.tensorrt.soname import add_alias

LibraryName = Literal["tensorrt", "tensorrt-rtx"]

# Older parsers inline a node's function though it has a plugin, or refuse plugins.
_OLDEST = {"tensorrt": (10, 8), "tensorrt-rtx": (1, 7)}

_loaded: dict[LibraryName, Any] = {}
_loading = threading.Lock()


def load(name: LibraryName) -> Any:
    """Import TensorRT or TensorRT-RTX, and return its module."""
    with _loading:
        if not _loaded:
            _loaded[name] = _import(name)
    if name not in _loaded:
        raise BackendError(f"this process already uses {loaded_name()}; run {name} in another")
    return _loaded[name]


def loaded_name() -> LibraryName:
    [name] = _loaded
    return name


def loaded() -> Any:
    """Return the module that `load` has imported."""
    return _loaded[loaded_name()]


def is_rtx() -> bool:
    return loaded_name() == "tensorrt-rtx"


def rtx_sms() -> tuple[int, ...]:
    """List the compute capabilities that TensorRT-RTX supports; it builds for them anywhere."""
    names = loaded().ComputeCapability.__members__
    return tuple(sorted(int(name[2:]) for name in names if re.fullmatch(r"SM\d+", name)))


def instead_of_rtx() -> str:
    """Give the advice for a GPU that TensorRT-RTX does not support, such as an H100."""
    return f"build with --backend tensorrt (in metafit's checkout: {install_command('tensorrt')})"


def _import(name: LibraryName) -> Any:
    with needs_extra(name):
        trt = importlib.import_module(name.replace("-", "_"))
    major, minor = map(int, trt.__version__.split(".")[:2])
    if (major, minor) < _OLDEST[name]:
        oldest = ".".join(map(str, _OLDEST[name]))
        raise BackendError(
            f"{name} {trt.__version__} is too old for metafit's plugins: "
            f"pip install '{tensorrt_package(name)}>={oldest}'"
        )
    if name == "tensorrt-rtx" and sys.platform == "linux":
        # At a plugin node the parser opens this name, which the wheel lacks, and aborts.
        add_alias("libtensorrt_rtx.so", f"libtensorrt_rtx.so.{major}")
    return trt
