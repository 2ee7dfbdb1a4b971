"""Engines of TensorRT or TensorRT-RTX."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

import numpy as np

from metafit.bundle import Bundle
from metafit.bundle.manifest import Stage, TensorSpec
from metafit.disk_cache import CacheFile
from metafit.errors import BackendError, BundleError
from metafit.extras import tensorrt_cuda, tensorrt_package
from metafit.plugins.driver import Device, check_driver, open_device
from metafit.plugins.launch import launcher
from metafit.plugins.tensorrt import library, register_plugins, trust
from metafit.plugins.tensorrt.formats import fits_hwc8
from metafit.plugins.tensorrt.ops import OPS
from metafit.plugins.tensorrt.reports import logger, reporting
from metafit.runtime.backend import Backend
from metafit.runtime.gpu.backend import GpuBackend
from metafit.runtime.gpu.lane import Enqueue, Executor


def open_backend(bundle: Bundle, device: int = 0) -> Backend:
    gpu = prepare_for_engines(bundle, device)
    return GpuBackend(bundle.network, gpu, lambda: _Engines(bundle, gpu))


class _Engines(Executor):
    def __init__(self, bundle: Bundle, device: Device) -> None:
        if not bundle.manifest.native_plugins:
            launcher(device).load(*(op.operation for op in OPS.values()))
        self._engines = {
            stage.name: _Engine(bundle, stage, device) for stage in bundle.network.stages
        }

    def scratch_bytes(self, stage: Stage) -> int:
        return self._engines[stage.name].scratch_bytes

    def bind(self, stage: Stage, batch: int, addresses: Mapping[str, int], scratch: int) -> Enqueue:
        return _Context(self._engines[stage.name], batch, addresses, scratch)

    def describe(self) -> dict[str, str]:
        return {library.loaded_name(): library.loaded().__version__}

    def close(self) -> None:
        self._engines.clear()


class _Engine:
    def __init__(self, bundle: Bundle, stage: Stage, device: Device) -> None:
        engine = _deserialize(bundle, stage)
        self.bundle = bundle
        self.stage = stage
        self.scratch_bytes = int(engine.device_memory_size_v2)
        self.rtx = None
        if library.is_rtx():
            file = CacheFile("tensorrt/kernels", bundle.manifest.files[stage.file], device.name)
            self.rtx = _RtxSettings(engine, file)
        self._engine = engine  # Last, so that it is destroyed after what points to it.

    def new_context(self) -> Any:
        settings = self.rtx.config if self.rtx else _user_managed_memory()
        return self._engine.create_execution_context(settings)

    def shape(self, spec: TensorSpec, batch: int) -> tuple[int, ...]:
        """Return the shape as TensorRT gives it: N × C × H × W, even in the format HWC8."""
        layout = self._engine.get_tensor_format(spec.name).name
        if layout == "HWC8" and fits_hwc8(spec.dtype, spec.shape[-1]):
            return (batch, spec.shape[-1], *spec.shape[:-1])
        if layout != "LINEAR":
            raise _mismatch(self.bundle, self.stage)
        return (batch, *spec.shape)


class _RtxSettings:
    """A disk cache of TensorRT-RTX's kernels, which it would compile for each new context."""

    def __init__(self, engine: Any, file: CacheFile) -> None:
        self.config = engine.create_runtime_config()
        self.config.set_execution_context_allocation_strategy(_user_managed_memory())
        # By default it runs a general kernel until the right one is ready; a graph would keep that.
        eager = library.loaded().DynamicShapesKernelSpecializationStrategy.EAGER
        self.config.dynamic_shapes_kernel_specialization_strategy = eager
        self._kernels = self.config.create_runtime_cache()
        saved = file.read()
        self._saved_bytes = len(saved) if saved and self._kernels.deserialize(saved) else 0
        self._file = file
        self.config.set_runtime_cache(self._kernels)

    def save(self) -> None:
        content = bytes(self._kernels.serialize() or b"")
        if len(content) > self._saved_bytes:
            self._file.write(content)
            self._saved_bytes = len(content)


class _Context:
    """An execution context for one batch size: a capture fixes its shapes and addresses."""

    def __init__(
        self, engine: _Engine, batch: int, addresses: Mapping[str, int], scratch: int
    ) -> None:
        with reporting() as report:
            self._context = engine.new_context()
        if self._context is None:
            raise BackendError(f"TensorRT cannot set up {engine.stage.file}: {report.cause}")
        self._engine = engine  # After the context, which must be destroyed first.
        self._batch = batch
        self._addresses = addresses
        self._scratch = scratch
        self._has_run = False

    def __call__(self, stream: int) -> None:
        with reporting() as report:
            ready = self._has_run or self._configure(stream)
            succeeded = ready and self._context.execute_async_v3(stream)
        if not succeeded:
            raise BackendError(f"TensorRT cannot run {self._engine.stage.file}: {report.cause}")
        if self._engine.rtx and not self._has_run:
            self._engine.rtx.save()
        self._has_run = True

    def _configure(self, stream: int) -> bool:
        context, stage = self._context, self._engine.stage
        shapes = {s.name: self._engine.shape(s, self._batch) for s in stage.inputs + stage.outputs}
        if self._batch > 1:  # Profile 0, which a new context has, is for batch 1 alone.
            try:
                context.set_optimization_profile_async(1, stream)
            except RuntimeError:
                return False
        if not all(context.set_input_shape(spec.name, shapes[spec.name]) for spec in stage.inputs):
            return False
        if any(tuple(context.get_tensor_shape(name)) != shape for name, shape in shapes.items()):
            raise _mismatch(self._engine.bundle, stage)
        context.set_device_memory(self._scratch, self._engine.scratch_bytes)
        return all(context.set_tensor_address(*entry) for entry in self._addresses.items())


def _deserialize(bundle: Bundle, stage: Stage) -> Any:
    trt = library.loaded()
    content = (bundle.folder / stage.file).read_bytes()
    # A runtime for each engine: one that carries the plugin library registers it there.
    runtime = trt.Runtime(logger())
    if bundle.manifest.native_plugins:
        if not trust.is_trusted(content):
            raise BundleError(
                f"loading {bundle.folder} would run the C++ library inside its engines.\n"
                f"If you trust whoever built it, set {trust.OPT_IN}=1."
            )
        runtime.engine_host_code_allowed = True
        runtime.get_plugin_registry().parent_search_enabled = False
    with reporting() as report:
        engine = runtime.deserialize_cuda_engine(content)
    if engine is None and re.search("out ?of ?memory", report.cause, re.IGNORECASE):
        raise BackendError(f"the GPU has too little free memory for {stage.file}: {report.cause}")
    if engine is None:
        raise bundle.unusable(f"TensorRT cannot load {stage.file} ({report.cause})")
    names = map(engine.get_tensor_name, range(engine.num_io_tensors))
    types = {name: np.dtype(trt.nptype(engine.get_tensor_dtype(name))).name for name in names}
    if types != {spec.name: spec.dtype for spec in stage.inputs + stage.outputs}:
        raise _mismatch(bundle, stage)
    return engine


def _mismatch(bundle: Bundle, stage: Stage) -> BundleError:
    """Make the error for an engine that would overrun buffers sized from the manifest."""
    return bundle.unusable(f"the tensors of {stage.file} are not those of the manifest")


def _user_managed_memory() -> Any:
    return library.loaded().ExecutionContextAllocationStrategy.USER_MANAGED


def prepare_for_engines(bundle: Bundle, device: int) -> Device:
    """Load the bundle's TensorRT with our plugins, and return the GPU if the engines suit it."""
    is_rtx = bundle.manifest.backend == "tensorrt-rtx"
    name: library.LibraryName = "tensorrt-rtx" if is_rtx else "tensorrt"
    check_driver(name, tensorrt_cuda(name))
    gpu = open_device(device)
    version = register_plugins(name).__version__
    _check_gpu(bundle, gpu, is_rtx)  # First, since no other version would suit a wrong GPU.
    if (built_with := bundle.manifest.libraries.get(name)) != version:
        # With .*, pip may take a post-release, which holds the same library.
        pin = shlex.quote(f"{tensorrt_package(name)}=={built_with}.*")
        raise bundle.unusable(
            f"it was built with {name} {built_with}, and this is {version} "
            f"(for that version: pip install {pin})"
        )
    return gpu


def _check_gpu(bundle: Bundle, gpu: Device, is_rtx: bool) -> None:
    built_for = bundle.manifest.gpu or ""
    sms, _, model = built_for.removesuffix(")").partition(" (")
    mismatch = f"it is for {built_for}, and this GPU is sm_{gpu.sm} ({gpu.name})"
    if f"sm_{gpu.sm}" not in re.findall(r"sm_\d+", sms):
        if is_rtx and gpu.sm not in library.rtx_sms():
            raise BundleError(
                f"cannot use the bundle {bundle.folder}: {mismatch}.\n"
                f"TensorRT-RTX is not made for this GPU; {library.instead_of_rtx()}"
            )
        raise bundle.unusable(mismatch)
    # TensorRT itself only warns. TensorRT-RTX compiles its kernels for the GPU that loads them.
    if not is_rtx and model != gpu.name:
        raise bundle.unusable(f"{mismatch}; on another model of GPU, an engine may deadlock")
