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
from metafit.engines.tensorrt.network import Source, inputs
from metafit.engines.tensorrt.strides import copy_strided_tensors
from metafit.engines.tensorrt.target import Target, choose_target
from metafit.errors import BuildError, InputError
from metafit.plugins.driver import Device
from metafit.plugins.launch import launcher
from metafit.plugins.tensorrt import library, register_plugins
from metafit.plugins.tensorrt.ops import NAMESPACE, OPS, VERSION
from metafit.plugins.tensorrt.reports import logger, one_line, reporting


class EngineBuilder:
    """Builds a bundle's engines. The constructor raises for all that is knowable beforehand."""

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
        if max_batch < 1:
            raise InputError(f"the largest batch must be at least 1, not {max_batch}")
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
                self._new_builder()  # Proves the library.

    def build(self, onnx_file: Path) -> bytes:
        """Every input's first axis is the batch: dynamic, unless the largest batch is 1."""
        # Triton miscounts the bytes of an HWC8 input, so engines for other programs have none.
        source = Source(onnx_file, linear_io=self._native_plugins is not None)
        with self._on_device():
            engine, layers = self._build(source)
            while copy_strided_tensors(source.custom_nodes, layers):
                engine, layers = self._build(source)
        source.check_engine(engine)
        return engine

    def _build(self, source: Source) -> tuple[bytes, str]:
        builder = self._new_builder()
        with reporting(BuildError) as report, ExitStack() as stack:
            network, _parser = source.parse(builder, report)
            config = create_config(builder, network, self._target, self._max_batch)
            if self._native_plugins and source.custom_nodes:
                config.plugins_to_serialize = [str(self._native_plugins)]
            if self._target.device and not library.is_rtx():  # RTX times nothing.
                self._load_kernels(self._target.device, source)
                stack.enter_context(timing_cache(config, self.gpu))
            serialized = builder.build_serialized_network(network, config)
            if serialized is None or report.plugin_failures:
                raise BuildError(f"TensorRT cannot build {source.file.name}:\n{report.cause}")
            return bytes(serialized), report.layers

    def _new_builder(self) -> Any:
        with reporting() as report:
            try:
                builder = self._trt.Builder(logger())
            except TypeError as error:  # The bindings' word for a null pointer.
                raise BuildError(f"TensorRT cannot start:\n{report.cause}") from error
        if self._native_plugins:
            _use_library(builder.get_plugin_registry(), self._native_plugins)
        return builder

    def _load_kernels(self, device: Device, source: Source) -> None:
        """The builder runs the plugins; a missing NVRTC is better met here than in a callback."""
        if not self._native_plugins:
            launcher(device).load(*{OPS[node.op_type].operation for node in source.custom_nodes})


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


def create_config(builder: Any, network: Any, target: Target, max_batch: int) -> Any:
    trt = library.loaded()
    with _polygraphy():
        from polygraphy.backend.tensorrt_rtx import CreateConfigRTX
        from polygraphy.backend.trt import CreateConfig, Profile

        profiles = []
        for smallest, largest in _batch_ranges(network, max_batch):
            profiles.append(Profile())
            for tensor in inputs(network):
                item = tuple(tensor.shape)[1:]
                profiles[-1].add(tensor.name, (smallest, *item), (largest, *item), (largest, *item))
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
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # Or it cannot be captured.
    return config


def _batch_ranges(network: Any, max_batch: int) -> list[tuple[int, int]]:
    """Batch 1 keeps a profile of its own, since a dynamic one can be far slower."""
    for tensor in inputs(network):
        batch, *item = tensor.shape
        if -1 in item or batch not in ((-1,) if max_batch > 1 else (-1, 1)):
            raise BuildError(
                f"the input {tensor.name} has shape {tuple(tensor.shape)}; batches of up to "
                f"{max_batch} need its first axis, and no other, to be dynamic"
            )
    return [(1, 1)] if max_batch == 1 else [(1, 1), (1, max_batch)]


@contextmanager
def _polygraphy() -> Iterator[None]:
    """Polygraphy on the loaded library, neither printing nor running pip."""
    polygraphy.config.AUTOINSTALL_DEPS = False
    polygraphy.config.USE_TENSORRT_RTX = library.is_rtx()
    try:
        with G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # It gives RTX a timing cache.
            yield
    except PolygraphyException as error:
        raise BuildError(f"cannot configure the builder: {one_line(str(error))}") from error
