"""OpenVINO on the CPU."""

import atexit
import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metafit.bundle import MANIFEST_FILE, Bundle
from metafit.bundle.manifest import BundledNetwork
from metafit.bundle.measures import Arrays
from metafit.disk_cache import cached_folder
from metafit.machine import (
    processor_name,
    release_free_memory,
    spare_container_bytes,
    spare_memory_bytes,
    usable_cores,
)
from metafit.runtime import forks
from metafit.runtime.cores import Lanes
from metafit.runtime.host import HostBackend

# Importing OpenVINO sends a usage event, unless its telemetry package fails to import just then.
_hidden = sys.modules.setdefault("openvino_telemetry", None) is None  # type: ignore[arg-type]
try:
    import openvino
finally:
    if _hidden:
        del sys.modules["openvino_telemetry"]


@contextmanager
def _keeping_the_signal_stack() -> Iterator[None]:
    """Restore the signal stack, which each OpenVINO Core replaces and frees when it is destroyed.

    After several are destroyed out of order, Ctrl-C is a segmentation fault (OpenVINO 2026.5).
    """
    swap = ctypes.CDLL(None).sigaltstack if sys.platform == "linux" else lambda *_: None
    swap(None, before := ctypes.create_string_buffer(24))
    try:
        yield
    finally:
        swap(before, None)


_IMPORTED_BY = os.getpid()
_MOST_LANES = 8
_ALL_LANES_BYTES = 2 * 10**9
_CACHE_LINE = 64
_LARGE_INPUT_PIXELS = 1_000_000
"""A network with inputs this large, such as PASTA-GAN++ or Graphonomy, frees each stage's scratch
memory after a run, and has one lane. That is some 400 MB, and quick to allocate beside the run."""


@atexit.register
def _spare_a_forked_child() -> None:
    """Keep TBB in use until a forked child exits, or it aborts for lack of the parent's threads.

    Seen with OpenVINO 2026.5.
    """
    if os.getpid() != _IMPORTED_BY:
        number = openvino.op.Parameter(openvino.Type.f32, openvino.Shape([1]))
        graph = openvino.compile_model(openvino.Model([number], [number]), "CPU")
        graph(np.zeros(1, np.float32))
        forks.abandon(graph)


def _settings(threads: int | None) -> dict[str, object]:
    return {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # left alone, it drops to BF16 where it can
        "ENABLE_CPU_PINNING": False,  # the cores are shared with decoding and other workers
        "INFERENCE_NUM_THREADS": threads or usable_cores(),  # a limit; it may take fewer
    }


def _compile(graph: Path | bytes, threads: int | None, *, batched: bool) -> Any:
    core = openvino.Core()
    model = core.read_model(graph)
    if batched:
        model.reshape({port: [1, *port.partial_shape[1:]] for port in model.inputs})
    with _keeping_the_signal_stack():
        return core.compile_model(model, "CPU", _settings(threads))


def _aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Make an empty array that starts a cache line, as OpenVINO's own do."""
    space = np.empty(math.prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, space.data, -space.ctypes.data % _CACHE_LINE)


class CompiledGraph:
    """A compiled graph, for one calling thread at a time."""

    def __init__(
        self,
        graph: Path | bytes | NDArray[np.uint8],
        threads: int | None = None,
        *,
        batched: bool = True,
        frees_scratch: bool = False,
    ) -> None:
        """Compile an ONNX graph, or load an array from `_exported` and use its weights in place."""
        if isinstance(graph, np.ndarray):
            self._weights = openvino.Tensor(graph, shared_memory=True)
            with _keeping_the_signal_stack():
                compiled = openvino.Core().import_model(self._weights, "CPU", _settings(threads))
        else:
            compiled = _compile(graph, threads, batched=batched)
        self.threads: int = compiled.get_property("INFERENCE_NUM_THREADS")
        self._request, self._frees_scratch = compiled.create_infer_request(), frees_scratch
        self._outputs = [
            (port, port.names, tuple(port.shape), port.element_type.to_dtype())
            for port in compiled.outputs
        ]

    def __call__(self, inputs: Arrays) -> Arrays:
        results: dict[str, NDArray[Any]] = {}
        for port, names, shape, dtype in self._outputs:
            array = _aligned(shape, dtype)  # written in place, so that no result is copied
            self._request.set_tensor(port, openvino.Tensor(array, shared_memory=True))
            results |= dict.fromkeys(names, array)
        self._request.infer(dict(inputs), share_inputs=True, share_outputs=True)
        if self._frees_scratch:
            self._request.get_compiled_model().release_memory()
        return results


def _exported(bundle: Bundle, file: str, threads: int | None) -> NDArray[np.uint8]:
    """Compile a stage, or map it from the cache. Loading the result is four times as fast."""
    batched = bundle.network.max_batch > 1

    @cache
    def export() -> memoryview:
        compiled = _compile(bundle.folder / file, threads, batched=batched)
        return memoryview(compiled.export_model().getbuffer())

    key = bundle.manifest.files[file], batched, openvino.__version__, processor_name()
    with suppress(OSError, RuntimeError), cached_folder("openvino/stage", key) as folder:
        if not (blob := folder / "stage.blob").exists():
            blob.write_bytes(export())
        return np.memmap(blob, np.uint8, mode="c")
    return np.frombuffer(export(), np.uint8)  # The cache cannot be written.


def _is_large(network: BundledNetwork) -> bool:
    return sum(math.prod(x.size) for x in network.signature.inputs) >= _LARGE_INPUT_PIXELS


def _most_lanes(network: BundledNetwork, weight_bytes: int) -> int:
    """Count the lanes that fit into `_ALL_LANES_BYTES`, and into half of the spare memory.

    Lanes share most weights, but not scratch memory or kernels. For each pixel of the picture,
    those take about 10 kB in full-size PF-AFN, and 1.5 kB in the built-in model of 9 MB.
    """
    lane_bytes = math.prod(network.signature.size) * np.clip(weight_bytes / 5000, 100, 10_000)
    room = min(_ALL_LANES_BYTES, spare_container_bytes() / 2, spare_memory_bytes() / 2)
    return 1 if _is_large(network) else int(np.clip(room // lane_bytes, 1, _MOST_LANES))


def open_backend(bundle: Bundle, threads: int | None) -> HostBackend:
    network, large = bundle.network, _is_large(bundle.network)
    sizes = {x: (bundle.folder / x.file).stat().st_size for x in network.stages}
    # Largest first: compiling takes twice a file's size, and the next stage reuses that memory.
    stages = sorted(network.stages, key=lambda x: -sizes[x])
    is_draft = not (bundle.folder / MANIFEST_FILE).exists()
    sources: dict[str, Path | NDArray[np.uint8]] = {
        x.name: bundle.folder / x.file if is_draft else _exported(bundle, x.file, threads)
        for x in stages
    }

    def load(stage: str, threads: int | None) -> CompiledGraph:
        batched = network.max_batch > 1
        return CompiledGraph(sources[stage], threads, batched=batched, frees_scratch=large)

    graphs = {stage: load(stage, threads) for stage in sources}
    release_free_memory()  # What compiling freed would otherwise add to the first run's peak.
    used = max(graph.threads for graph in graphs.values())
    lanes = Lanes.within(used, 1 if is_draft else _most_lanes(network, sum(sizes.values())))
    details = {"openvino": openvino.__version__.split("-")[0], "threads": str(used)}
    return HostBackend(network, graphs, details, lanes=lanes, load=load)
