"""OpenVINO on the CPU."""

import atexit
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metafit.bundle import Bundle
from metafit.machine import release_free_memory, usable_cores
from metafit.runtime import forks
from metafit.runtime.host import Arrays, HostBackend

# Importing OpenVINO sends a usage event, unless its telemetry package fails to import just then.
_hidden = sys.modules.setdefault("openvino_telemetry", None) is None  # type: ignore[arg-type]
try:
    import openvino
finally:
    if _hidden:
        del sys.modules["openvino_telemetry"]


# Each Core swaps in a signal stack of its own, and several that end out of order leave a freed one
# behind: the next Ctrl-C is a segmentation fault. Seen with OpenVINO 2026.5.
_CORE = openvino.Core()

_IMPORTED_BY = os.getpid()


@atexit.register
def _spare_a_forked_child() -> None:
    """Keep TBB in use to the end, or it aborts on missing the threads of a model that was closed.

    Seen with OpenVINO 2026.5.
    """
    if os.getpid() != _IMPORTED_BY:
        number = openvino.op.Parameter(openvino.Type.f32, openvino.Shape([1]))
        graph = _CORE.compile_model(openvino.Model([number], [number]), "CPU")
        graph(np.zeros(1, np.float32))
        forks.abandon(graph)


class CompiledGraph:
    """Its results are views of buffers that the next call overwrites."""

    def __init__(self, graph: Path | bytes, threads: int | None = None) -> None:
        model = _CORE.read_model(graph)
        model.reshape({port: [1, *port.partial_shape[1:]] for port in model.inputs})
        config: dict[str, object] = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "f32",  # left alone, it drops to BF16 where it can
            "ENABLE_CPU_PINNING": False,  # the cores are shared with decoding and other workers
            "INFERENCE_NUM_THREADS": threads or usable_cores(),  # a limit; it may take fewer
        }
        compiled = _CORE.compile_model(model, "CPU", config)
        self.threads: int = compiled.get_property("INFERENCE_NUM_THREADS")
        self._request = compiled.create_infer_request()

    def __call__(self, inputs: Arrays) -> Arrays:
        results = self._request.infer(dict(inputs), share_inputs=True, share_outputs=True)
        return {name: array for port, array in results.items() for name in port.names}


class OpenVinoBackend(HostBackend):
    def __init__(self, bundle: Bundle, threads: int | None) -> None:
        files = {stage.name: bundle.folder / stage.file for stage in bundle.manifest.stages}
        # Largest first: reading takes twice a file's size, and the next stage reuses that memory.
        order = sorted(files, key=lambda name: -files[name].stat().st_size)
        graphs = {name: CompiledGraph(files[name], threads) for name in order}
        release_free_memory()  # compiling leaves a hundred megabytes of it
        used = max(graph.threads for graph in graphs.values())
        details = {"openvino": openvino.__version__.split("-")[0], "threads": str(used)}
        super().__init__(bundle.manifest, graphs, details)

    def _own(self, result: NDArray[Any]) -> NDArray[Any]:
        return result.copy()
