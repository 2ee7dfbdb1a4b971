"""metafit's extras: what is installed, and the command that adds one without breaking the rest."""

import importlib.metadata
from collections.abc import Iterator
from contextlib import contextmanager

from metafit.errors import BackendError

GPU_EXTRAS = ("cuda", "kernels", "tensorrt", "tensorrt-rtx")
"""Each is for CUDA 13, and has a twin for CUDA 12 whose name ends in `-cu12`."""

_ONNXRUNTIMES = ("onnxruntime", "onnxruntime-gpu")  # Each overwrites the other's files.


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the import of a module that needs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name == "onnxruntime" and extra != "cuda":  # Back ends bring it; `export` doesn't.
            extra = "cuda" if installed_version("onnxruntime-gpu") else "cpu"
        command = install_command(extra)
        older = install_command(extra, cuda=12) if extra in GPU_EXTRAS else command
        if older != command:
            command += f"; with an NVIDIA driver older than R580: {older}"
        raise BackendError(
            f"{error.name} is not installed; install metafit's {extra} extra "
            f"(in its checkout: {command})"
        ) from error


def install_command(extra: str, cuda: int | None = None) -> str:
    """Adds `extra` to this environment, by default for the CUDA that its bindings are from."""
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

    if (cuda or bindings_cuda()) == 12:
        # PyTorch depends on the bindings, so pip has to choose the two together.
        if extra == "export":
            extras.append("kernels")
        elif extra in GPU_EXTRAS and installed_version("torch"):
            extras.insert(0, "export")
        extras = [f"{name}-cu12" if name in GPU_EXTRAS else name for name in extras]
        packages = [f"{name}-cu12" for name in packages]
    return " ".join([f"{first}pip install '.[{','.join(extras)}]'", *packages])


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def bindings_cuda() -> int | None:
    """The major version of `cuda-bindings`, which is that of the NVRTC that they load."""
    version = installed_version("cuda-bindings")
    return int(version.partition(".")[0]) if version else None


def tensorrt_cuda(name: str) -> int | None:
    """The major CUDA version of `tensorrt` or `tensorrt-rtx`; None unless it came from PyPI."""
    return next((cuda for cuda in (12, 13) if installed_version(f"{name}-cu{cuda}")), None)


def tensorrt_package(name: str) -> str:
    """What to ask pip for, to get another version of that library for the same CUDA."""
    return f"{name}-cu12" if tensorrt_cuda(name) == 12 else name
