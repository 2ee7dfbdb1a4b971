"""OpenVINO on the CPU."""

import atexit
import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metafit.bundle import MANIFEST_FILE, Bundle
from metafit.bundle.measures import Arrays
from metafit.disk_cache import cached_folder
from metafit.machine import processor_name, release_free_memory, usable_cores
from metafit.runtime import forks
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
_WORTH_KEEPING = 5_000_000  # the size in bytes from which a compiled stage is cached
_LARGE_INPUT_PIXELS = 1_000_000
"""A network with inputs this large, such as PASTA-GAN++ or Graphonomy, frees each stage's scratch
memory after a run. That is some 400 MB, and allocating it again costs little beside the run."""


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


class CompiledGraph:
    """A compiled ONNX graph. Its results are views of buffers that the next call overwrites."""

    def __init__(
        self,
        graph: Path | bytes,
        threads: int | None = None,
        *,
        cache: Path | None = None,
        batched: bool = True,
        frees_scratch: bool = False,
    ) -> None:
        core = openvino.Core()
        core.set_property({"CACHE_DIR": str(cache or "")})
        model = graph  # Given a path, OpenVINO looks in its cache without reading the file.
        if batched:
            model = read = core.read_model(graph)
            read.reshape({port: [1, *port.partial_shape[1:]] for port in read.inputs})
        config: dict[str, object] = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "f32",  # left alone, it drops to BF16 where it can
            "ENABLE_CPU_PINNING": False,  # the cores are shared with decoding and other workers
            "INFERENCE_NUM_THREADS": threads or usable_cores(),  # a limit; it may take fewer
        }
        with _keeping_the_signal_stack():
            compiled = core.compile_model(model, "CPU", config)
        self.threads: int = compiled.get_property("INFERENCE_NUM_THREADS")
        self._request = compiled.create_infer_request()
        self._frees_scratch = frees_scratch

    def __call__(self, inputs: Arrays) -> Arrays:
        made = self._request.infer(dict(inputs), share_inputs=True, share_outputs=True)
        results = {name: array for port, array in made.items() for name in port.names}
        if self._frees_scratch:
            results = {name: array.copy() for name, array in results.items()}
            self._request.get_compiled_model().release_memory()
        return results


class _CopyingBackend(HostBackend):
    def _own(self, result: NDArray[Any]) -> NDArray[Any]:
        return result.copy()


def _compiled(bundle: Bundle, file: Path, threads: int | None) -> CompiledGraph:
    """Compile a stage, or load it from the cache, which is five times as fast."""
    pixels = sum(math.prod(x.size) for x in bundle.network.signature.inputs)
    batched, large = bundle.network.max_batch > 1, pixels >= _LARGE_INPUT_PIXELS
    graph = partial(CompiledGraph, file.resolve(), threads, batched=batched, frees_scratch=large)
    is_draft, status = not (bundle.folder / MANIFEST_FILE).exists(), file.stat()
    if is_draft or status.st_size < _WORTH_KEEPING:
        return graph()
    # Our key covers OpenVINO's own, so that it never writes to a folder that is in use.
    content = bundle.manifest.files[file.name], file.resolve(), status.st_mtime_ns
    machine = openvino.__version__, processor_name(), threads or usable_cores()
    with (
        suppress(OSError, RuntimeError),
        cached_folder("openvino/stage", content, machine) as cache,
    ):
        return graph(cache=cache)
    return graph()  # The cache cannot be written.


def open_backend(bundle: Bundle, threads: int | None) -> HostBackend:
    files = {stage.name: bundle.folder / stage.file for stage in bundle.network.stages}
    # Largest first: reading takes twice a file's size, and the next stage reuses that memory.
    order = sorted(files, key=lambda name: -files[name].stat().st_size)
    graphs = {name: _compiled(bundle, files[name], threads) for name in order}
    release_free_memory()  # What compiling freed would otherwise add to the first run's peak.
    used = max(graph.threads for graph in graphs.values())
    details = {"openvino": openvino.__version__.split("-")[0], "threads": str(used)}
    return _CopyingBackend(bundle.network, graphs, details)
