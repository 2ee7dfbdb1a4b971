"""ONNX to a strongly typed engine, on TensorRT 10 and 11 and on TensorRT-RTX."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import polygraphy.config
from polygraphy.exception import PolygraphyException
from polygraphy.logger import G_LOGGER

from metafit.backends import Precision
from metafit.disk_cache import CacheFile
from metafit.engines.tensorrt.network import ParsedStage, inputs
from metafit.engines.tensorrt.strides import copy_strided_tensors
from metafit.engines.tensorrt.target import GpuTarget, choose_target
from metafit.errors import BuildError, InputError
from metafit.plugins.launch import launcher
from metafit.plugins.tensorrt import library, register_plugins
from metafit.plugins.tensorrt.ops import NAMESPACE, OPS, VERSION
from metafit.plugins.tensorrt.reports import logger, one_line, reporting


class EngineBuilder:
    """Builds a bundle's engines. The constructor checks the library, the GPU and the options."""

    def __init__(
        self,
        backend: library.LibraryName,
        *,
        gpu: str | None = None,
        device: int = 0,
        precision: Precision = "fp16",
        max_batch: int = 1,
        native_plugins: Path | None = None,
    ) -> None:
        self._trt = register_plugins(backend)
        self._target = choose_target(gpu, device, precision)
        self._max_batch = max_batch
        self._native_plugins = native_plugins.resolve() if native_plugins else None
        self.gpu = str(self._target)
        self.libraries: dict[str, str] = {backend: str(self._trt.__version__)}
        self.can_run_here = self._target.device is not None
        self._on_device = self._target.device.current if self._target.device else nullcontext
        if self._native_plugins:
            with self._on_device():
                self._new_builder()  # Fail now if the plugin library does not load.

    def build(self, onnx_file: Path) -> bytes:
        """Build a stage's engine. Each input's first axis is the batch, dynamic if over 1."""
        # Triton miscounts the bytes of an HWC8 input, so engines for other programs have none.
        stage = ParsedStage(onnx_file, linear_io=self._native_plugins is not None)
        with self._on_device():
            engine, layers = self._build(stage)
            while copy_strided_tensors(stage.custom_nodes, layers):
                engine, layers = self._build(stage)
        stage.check_engine(engine)
        return engine

    def _build(self, stage: ParsedStage) -> tuple[bytes, str]:
        builder = self._new_builder()
        with reporting(BuildError) as report, ExitStack() as stack:
            network, _parser = stage.parse(builder, report)
            config = create_config(builder, network, self._target, self._max_batch)
            if self._native_plugins and stage.custom_nodes:
                config.plugins_to_serialize = [str(self._native_plugins)]
            if self._target.device and not library.is_rtx():  # TensorRT-RTX does not time kernels.
                if not self._native_plugins:  # A missing NVRTC should not fail inside a callback.
                    operations = {OPS[node.op_type].operation for node in stage.custom_nodes}
                    launcher(self._target.device).load(*operations)
                stack.enter_context(timing_cache(config, self.gpu))
            serialized = builder.build_serialized_network(network, config)
            if serialized is None or report.plugin_failures:
                raise BuildError(f"TensorRT cannot build {stage.file.name}:\n{report.cause}")
            return bytes(serialized), report.layers

    def _new_builder(self) -> Any:
        with reporting() as report:
            try:
                builder = self._trt.Builder(logger())
            except TypeError as error:  # The bindings raise this for a null pointer.
                raise BuildError(f"TensorRT cannot start:\n{report.cause}") from error
        if self._native_plugins:
            _use_library(builder.get_plugin_registry(), self._native_plugins)
        return builder


@contextmanager
def timing_cache(config: Any, gpu: str) -> Iterator[None]:
    """Build with the timings of earlier builds on this GPU and version, and keep the new ones."""
    file = CacheFile("tensorrt/timings", gpu, library.loaded().__version__)
    for content in (file.read(), b""):
        cache = config.create_timing_cache(content)
        if cache is not None and config.set_timing_cache(cache, ignore_mismatch=False):
            break
    yield
    file.write(bytes(config.get_timing_cache().serialize()))


def _use_library(registry: Any, path: Path) -> None:
    """Give this builder the C++ plugins, and hide the Python ones from it."""
    way_out = "Make it with: metafit-export plugins -o FILE"
    if not path.is_file():
        raise InputError(f"there is no plugin library {path}.\n{way_out}")
    registry.parent_search_enabled = False
    with reporting() as report:
        registry.load_library(str(path))
    if any(registry.get_creator(name, VERSION, NAMESPACE) is None for name in OPS):
        cause = f" ({report.cause})" if report.errors else ""
        raise InputError(f"{path} does not hold metafit's plugins{cause}.\n{way_out}")


def create_config(builder: Any, network: Any, target: GpuTarget, max_batch: int) -> Any:
    trt = library.loaded()
    with _polygraphy():
        from polygraphy.backend.tensorrt_rtx import CreateConfigRTX
        from polygraphy.backend.trt import CreateConfig, Profile

        profiles = []
        for largest in sorted({1, max_batch}):  # A dynamic profile can be far slower at batch 1.
            profiles.append(Profile())
            for tensor in inputs(network):
                item = tuple(tensor.shape)[1:]
                profiles[-1].add(tensor.name, (1, *item), (largest, *item), (largest, *item))
        if not library.is_rtx():
            create = CreateConfig(profiles=profiles)
        elif set(target.sms) <= set(library.rtx_sms()):
            capabilities = [divmod(sm, 10) for sm in target.sms]
            create = CreateConfigRTX(profiles=profiles, compute_capabilities=capabilities)
        else:
            create = CreateConfigRTX(profiles=profiles, use_gpu=True)
        config = create(builder, network)
    config.clear_flag(trt.BuilderFlag.TF32)  # FP32 in the graph means FP32.
    if library.is_rtx():
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # CUDA graphs need it.
    return config


@contextmanager
def _polygraphy() -> Iterator[None]:
    """Point Polygraphy at the loaded TensorRT, and keep it from printing or running pip."""
    polygraphy.config.AUTOINSTALL_DEPS = False
    polygraphy.config.USE_TENSORRT_RTX = library.is_rtx()
    try:
        with G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # It gives RTX a timing cache.
            yield
    except PolygraphyException as error:
        raise BuildError(f"cannot configure the builder: {one_line(str(error))}") from error
