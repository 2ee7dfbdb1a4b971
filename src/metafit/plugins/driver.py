"""Checked calls into the CUDA driver, and a device's primary context."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from cuda.bindings import driver as cuda

from metafit.errors import BackendError
from metafit.extras import bindings_cuda, installed_version

_WITHOUT_GPU = "Without a GPU, build the bundle with --target cpu."
_FIRST_DRIVERS = {12: "R535 or later", 13: "R580 or later"}
_CUDA_OF_R535 = 12020


def call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """Call a driver function and return what follows its status: None, a value or a tuple."""
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:  # The bindings raise this when libcuda or a symbol is absent.
        raise BackendError(
            f"No NVIDIA driver was found, or it is too old for {function.__name__}. {_WITHOUT_GPU}"
        ) from error
    if status == cuda.CUresult.CUDA_ERROR_NO_DEVICE:
        raise BackendError(f"No NVIDIA GPU is visible to this process. {_WITHOUT_GPU}")
    if status != cuda.CUresult.CUDA_SUCCESS:
        _, description = cuda.cuGetErrorString(status)
        cause = description.decode() if description else "no description"
        raise BackendError(f"{function.__name__} failed with {status.name}: {cause}.")
    if len(results) > 1:
        return tuple(results)
    return results[0] if results else None


@dataclass(frozen=True)
class Device:
    """A GPU with its primary context, the one that PyTorch, CuPy and TensorRT use too."""

    index: int
    name: str
    sm: int
    """The compute capability as one number: 90 for an H100."""
    multiprocessors: int
    context: Any = field(repr=False, compare=False)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current on this thread, and put back what was there afterwards."""
        call(cuda.cuCtxPushCurrent, self.context)
        try:
            yield
        finally:
            cuda.cuCtxPopCurrent()  # Unchecked: it must not hide the block's own error.


def device_count() -> int:
    """Count the visible GPUs. Raises BackendError if there is no driver or no GPU."""
    call(cuda.cuInit, 0)
    return int(call(cuda.cuDeviceGetCount))


def check_driver(extra: str, library_cuda: int | None = None) -> None:
    """Refuse a driver older than the bindings, or than the CUDA of the library that `extra` brings.

    A driver runs all of its own major version of CUDA, and nothing of a later one.
    """
    supported = call(cuda.cuDriverGetVersion)
    major, minor = supported // 1000, supported % 1000 // 10
    needed = max(library_cuda or 0, bindings_cuda() or 0)
    if major >= needed:
        return
    remedy = f"Update the driver to {_FIRST_DRIVERS.get(needed, 'a newer one')}"
    if major == 12 and supported >= _CUDA_OF_R535:
        # A new environment, since the packages for CUDA 12 and 13 overwrite each other's files.
        extras = f"export,{extra}-cu12" if installed_version("torch") else f"{extra}-cu12"
        remedy += f", or in a new virtual environment: pip install '.[{extras}]'"
    raise BackendError(
        f"The NVIDIA driver supports CUDA {major}.{minor}, and the packages installed for "
        f"{extra} need CUDA {needed}.\n{remedy}"
    )


@functools.cache
def open_device(index: int = 0) -> Device:
    """Open the GPU of that index. Its context is retained for the life of the process."""
    count = device_count()
    if not 0 <= index < count:
        raise BackendError(f"There is no GPU {index}: this process sees {count}, numbered from 0.")
    handle = call(cuda.cuDeviceGet, index)

    def attribute(name: str) -> int:
        key = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(cuda.cuDeviceGetAttribute, key, handle))

    return Device(
        index=index,
        name=call(cuda.cuDeviceGetName, 256, handle).partition(b"\0")[0].decode(),
        sm=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        context=call(cuda.cuDevicePrimaryCtxRetain, handle),
    )


def current_device() -> Device:
    """Return the GPU whose context is current on this thread, or GPU 0 if none is."""
    call(cuda.cuInit, 0)
    if not int(call(cuda.cuCtxGetCurrent)):
        return open_device(0)
    return open_device(int(call(cuda.cuCtxGetDevice)))
