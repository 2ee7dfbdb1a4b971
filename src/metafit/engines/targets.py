"""Choosing a back end for `--target`, and compiling stages for those that need engines."""

import importlib
import importlib.util
import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from metafit.backends import BACKENDS, BackendName, Precision, TargetName
from metafit.engines.tensorrt.child import ChildBuilder
from metafit.errors import BackendError, InputError
from metafit.extras import needs_extra
from metafit.machine import is_x86

log = logging.getLogger(__name__)

Compiler = ChildBuilder


def choose_backend(
    target: TargetName, backend: BackendName | None, precision: Precision | None
) -> BackendName:
    if backend is None:
        if target == "auto":
            target = _best_target()
            log.info("target: %s", target)
        # OpenVINO has been measured on x86 only, so elsewhere it has to be asked for.
        usual = [name for name in _offered(target) if name != "openvino" or is_x86()]
        able = [name for name in usual if precision in (None, *BACKENDS[name].precisions)] or usual
        backend = next(filter(_is_usable, able), able[0])
    elif target not in ("auto", BACKENDS[backend].target):
        raise InputError(f"--target {target} runs on {' or '.join(_offered(target))} only")
    if precision not in (None, *BACKENDS[backend].precisions):
        others = (name for name, traits in BACKENDS.items() if precision in traits.precisions)
        raise InputError(
            f"{backend} has no {precision} convolutions; use --precision "
            f"{' or '.join(BACKENDS[backend].precisions)}, or --backend {' or '.join(others)}"
        )
    return backend


@contextmanager
def open_compiler(
    backend: BackendName,
    *,
    device: int,
    precision: Precision,
    max_batch: int,
    gpu: str | None = None,
    native_plugins: Path | None = None,
) -> Iterator[Compiler | None]:
    """Start the back end's engine builder, or give None if it loads ONNX as it is."""
    if not BACKENDS[backend].builds_engines:
        if gpu or native_plugins:
            raise InputError("--gpu and --native-plugins go with --target tensorrt")
        if BACKENDS[backend].on_gpu and has_gpu():
            _check_installation(backend)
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


def _offered(target: TargetName) -> list[BackendName]:
    return [name for name, traits in BACKENDS.items() if traits.target == target]


def _check_installation(backend: BackendName) -> None:
    """Raise unless the library of this `cuda` back end is one that can use the GPU."""
    with needs_extra(BACKENDS[backend].extra):
        module = importlib.import_module(f"metafit.runtime.{BACKENDS[backend].module}")
    module.check_installation()


def _is_usable(backend: BackendName) -> bool:
    if BACKENDS[backend].target != "cuda":
        return importlib.util.find_spec(BACKENDS[backend].library) is not None
    try:  # These libraries have builds for the CPU alone, under the same names.
        _check_installation(backend)
    except BackendError as error:
        log.debug("not %s: %s", backend, error)
        return False
    return True


def has_gpu() -> bool:
    try:
        with needs_extra("tensorrt"):
            from metafit.plugins.driver import open_device
        open_device()
    except BackendError:
        return False
    return True


def _best_target() -> TargetName:
    if not has_gpu():
        return "cpu"
    for name, traits in BACKENDS.items():
        if traits.on_gpu and _is_usable(name):
            return traits.target
    log.warning("this machine has a GPU; install the tensorrt extra to use it")
    return "cpu"
