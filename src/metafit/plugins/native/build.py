"""Compiles the plugin library with nvcc, from the kernel sources that the Python plugins run."""

import logging
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from metafit.errors import BuildError, InputError
from metafit.files import write_atomically
from metafit.plugins.plan import KERNELS, Kernel
from metafit.plugins.tensorrt.ops import OPS

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
DEFAULT_SMS = (75, 80, 86, 89, 90, 100, 120)

_HEADER = "NvInferRuntime.h"


def build_native_plugins(
    output: Path, tensorrt_root: Path, *, sms: Sequence[int] = (), nvcc: str = "nvcc"
) -> None:
    """Write the library to `output`, for `sms` or else for the usual GPUs that this nvcc knows.

    It needs TensorRT's headers and is not linked to TensorRT, so one file serves every version.
    """
    if sys.platform != "linux":
        raise BuildError("the plugin library builds on Linux only")
    if output.is_dir():
        raise InputError(f"{output} is a folder; name a file, such as libmetafit_plugins.so")
    headers = _headers(tensorrt_root)
    if not shutil.which(nvcc):
        raise BuildError(f"{nvcc} was not found: install the CUDA toolkit, and put its bin on PATH")
    listed = map(int, re.findall(r"sm_(\d+)", _run(nvcc, "--list-gpu-code")))
    known = sorted(sm for sm in listed if sm >= DEFAULT_SMS[0])
    if unknown := set(sms) - set(known):
        raise InputError(f"this nvcc compiles the kernels for SM {known}, not {min(unknown)}")
    sms = sorted(sms or set(DEFAULT_SMS) & set(known))
    log.info("compiling the plugins for SM %s", ", ".join(map(str, sms)))

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # nvcc passes paths through a shell, so it is given none but these short relative ones.
        shutil.copytree(SOURCES.with_name("kernels"), folder / "kernels")
        shutil.copytree(SOURCES, folder / "native")
        (folder / "tensorrt").symlink_to(headers.resolve())
        (folder / "kernel_table.h").write_text(kernel_table())
        _run(
            str(Path(shutil.which(nvcc) or nvcc).absolute()),
            *("-std=c++17", "-O2", "--shared", "--threads=0", "-I.", "-isystem=tensorrt"),
            *("-Xcompiler=-fPIC,-fvisibility=hidden", "-Xlinker=--exclude-libs=ALL"),
            *(f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in sms),
            f"-gencode=arch=compute_{sms[-1]},code=compute_{sms[-1]}",  # For GPUs yet to come.
            "native/library.cu",
            *sorted({f"kernels/{kernel.source}" for kernel in _kernels()}),
            *("-o", "plugins.so"),
            folder=folder,
        )
        write_atomically(output, (folder / "plugins.so").read_bytes())


def kernel_table() -> str:
    """Write plan.py's table of kernels as a C++ macro."""
    rows = (
        f"X({', '.join(map(str, (k.name, k.threads, k.shared_bytes, *k.tile)))})"
        for k in _kernels()
    )
    return " \\\n  ".join(["#define METAFIT_KERNELS(X)", *rows]) + "\n"


def _kernels() -> list[Kernel]:
    operations = tuple(op.operation for op in OPS.values())
    return [kernel for kernel in KERNELS.values() if kernel.name.startswith(operations)]


def _headers(root: Path) -> Path:
    """Find TensorRT's headers, as NVIDIA's archive, repository or Debian packages place them."""
    for pattern in (f"include/{_HEADER}", f"include/*-linux-gnu/{_HEADER}", _HEADER):
        if found := next(root.glob(pattern), None):
            return found.parent
    raise InputError(
        f"{root} has no include/{_HEADER}.\n"
        "Set TENSORRT_ROOT to a TensorRT installation, or a clone of github.com/NVIDIA/TensorRT."
    )


def _run(*command: str, folder: Path | None = None) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        log.debug("%s", done.stderr)
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if re.search("error|fatal", line)), lines[-1])
        raise BuildError(f"nvcc could not build the plugin library:\n{cause.strip()}")
    return done.stdout
