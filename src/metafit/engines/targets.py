"""From `--target` to a back end, and from a stage's ONNX to the file that it loads."""

import importlib.util
import logging
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Protocol

from metafit.engines.child import ChildBuilder
from metafit.errors import BackendError, InputError
from metafit.extras import needs_extra
from metafit.machine import is_x86
from metafit.manifest import BackendName, Precision, TargetName

log = logging.getLogger(__name__)

BACKENDS: Mapping[TargetName, Mapping[BackendName, str]] = {
    "tensorrt": {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx"},
    "cuda": {"onnxruntime-cuda": "onnxruntime"},
    "cpu": {"openvino": "openvino", "onnxruntime": "onnxruntime"},
}
"""Each target's back ends, best first, with the module that each needs."""


class Compiler(Protocol):
    @property
    def gpu(self) -> str: ...

    @property
    def libraries(self) -> dict[str, str]: ...

    @property
    def can_run_here(self) -> bool: ...

    def build(self, onnx_file: Path) -> bytes: ...


def choose_backend(
    target: TargetName, backend: BackendName | None, precision: Precision | None
) -> BackendName:
    if backend == "openvino" and precision == "fp16":
        raise InputError("OpenVINO drops FP16's rounding on a CPU; use --backend onnxruntime")
    if backend is not None:
        if target != "auto" and backend not in BACKENDS[target]:
            raise InputError(f"--target {target} runs on {' or '.join(BACKENDS[target])} only")
        return backend
    if target == "auto":
        target = _best_target()
        log.info("target: %s", target)
    # OpenVINO has been measured on x86 only, so elsewhere it has to be asked for.
    if target == "cpu" and (precision == "fp16" or not is_x86()):
        return "onnxruntime"
    return next(iter(_installed(target) or BACKENDS[target]))


@contextmanager
def open_compiler(
    backend: BackendName,
    *,
    gpu: str | None,
    device: int,
    precision: Precision,
    max_batch: int,
    native_plugins: Path | None,
) -> Iterator[Compiler | None]:
    """None for the back ends that load ONNX as it is."""
    if backend != "tensorrt" and backend != "tensorrt-rtx":
        if gpu or native_plugins:
            raise InputError("--gpu and --native-plugins go with --target tensorrt")
        if backend == "onnxruntime-cuda" and _has_gpu():
            with needs_extra("cuda"):
                from metafit.runtime.gpu.onnxruntime_cuda import check_installation
            check_installation()
        yield None
        return
    builder = ChildBuilder(
        backend,
        gpu=gpu,
        device=device,
        precision=precision,
        max_batch=max_batch,
        native_plugins=native_plugins,
    )
    with closing(builder):
        yield builder


def compile_stage(compiler: Compiler, name: str, graph: bytes, scratch: Path) -> bytes:
    onnx_file = scratch / f"{name}.onnx"
    onnx_file.write_bytes(graph)
    engine = compiler.build(onnx_file)
    onnx_file.unlink()
    return engine


def _installed(target: TargetName) -> list[BackendName]:
    return [name for name, module in BACKENDS[target].items() if importlib.util.find_spec(module)]


def _has_gpu() -> bool:
    try:
        with needs_extra("tensorrt"):
            from metafit.plugins.driver import open_device
        open_device()
    except BackendError:
        return False
    return True


def _best_target() -> TargetName:
    if not _has_gpu():
        return "cpu"
    if _installed("tensorrt"):
        return "tensorrt"
    import onnxruntime

    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        return "cuda"
    log.warning("this machine has a GPU; install the tensorrt extra to use it")
    return "cpu"
