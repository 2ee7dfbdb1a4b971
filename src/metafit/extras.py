"""Installed packages, and the pip command that adds an extra without breaking the others."""

import importlib.metadata
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from metafit.errors import BackendError

GPU_EXTRAS = ("cuda", "kernels", "pytorch-cuda", "tensorrt", "tensorrt-rtx")
"""Each is for CUDA 13, and has a twin for CUDA 12 whose name ends in `-cu12`."""

_TENSORRT_SIZE = "TensorRT is a 3.8 GB download; --backend pytorch-cuda needs only PyTorch."

_ONNXRUNTIMES = ("onnxruntime", "onnxruntime-gpu")  # Each overwrites the other's files.


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import in the block into an error that says how to install `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name == "onnxruntime" and extra != "cuda":  # Back ends bring it; `export` doesn't.
            extra = "cuda" if installed_version("onnxruntime-gpu") else "cpu"
        command = install_command(extra)
        if extra in GPU_EXTRAS and not installed_cuda():
            command += f"; with an NVIDIA driver older than R580: {install_command(extra, 12)}"
        raise BackendError(
            f"{error.name} is not installed; install metafit's {extra} extra "
            f"(in its checkout: {command})" + (f". {_TENSORRT_SIZE}" if extra == "tensorrt" else "")
        ) from error


def install_command(extra: str, cuda: int | None = None) -> str:
    """Give the command that adds `extra`, by default for the CUDA version that is installed."""
    extras, packages, first = [extra], [], ""
    on_cpu, on_gpu = map(installed_version, _ONNXRUNTIMES)
    if extra == "cuda" and (on_cpu or on_gpu):
        first = f"pip uninstall -y {' '.join(_ONNXRUNTIMES)} && "
    elif extra == "cpu" and on_gpu:
        return "pip install openvino"
    elif extra.startswith("tensorrt") and on_gpu:
        extras, packages = ["kernels"], [extra]
    elif extra == "export" and not (on_cpu or on_gpu):
        extras.append("cpu")

    if (cuda or installed_cuda()) == 12:
        if extra == "export":  # PyTorch depends on the bindings, so pip must choose both together.
            extras.append("kernels")
        extras = [f"{name}-cu12" if name in GPU_EXTRAS else name for name in extras]
        packages = [f"{name}-cu12" for name in packages]
    return " ".join([f"{first}pip install '.[{','.join(extras)}]'", *packages])


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def installed_cuda() -> int | None:
    """Give the major CUDA version that new packages must match: PyTorch's, else the bindings'.

    The driver cannot decide it: Colab has a driver for CUDA 13 and a PyTorch for CUDA 12.
    """
    return torch_cuda() or bindings_cuda()


def torch_cuda() -> int | None:
    """Read the major CUDA version of PyTorch without importing it; None for a CPU build."""
    with suppress(importlib.metadata.PackageNotFoundError, OSError):
        file = importlib.metadata.distribution("torch").locate_file("torch/version.py")
        if found := re.search(r"(?m)^cuda\b.*= .(\d+)\.", file.read_text()):
            return int(found[1])
    return None


def bindings_cuda() -> int | None:
    """Give the major CUDA version of `cuda-bindings`, and so of the NVRTC that they load."""
    version = installed_version("cuda-bindings")
    return int(version.partition(".")[0]) if version else None


def tensorrt_cuda(name: str) -> int | None:
    """Give the major CUDA version of `tensorrt` or `tensorrt-rtx`; None if not from PyPI."""
    return next((cuda for cuda in (12, 13) if installed_version(f"{name}-cu{cuda}")), None)


def tensorrt_package(name: str) -> str:
    """Name the pip package of `tensorrt` or `tensorrt-rtx` for the installed CUDA version."""
    return f"{name}-cu12" if tensorrt_cuda(name) == 12 else name
