"""ONNX Runtime on the CPU."""

from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from metafit.bundle import Bundle
from metafit.bundle.measures import Arrays
from metafit.machine import usable_cores
from metafit.runtime.cores import StageRunner
from metafit.runtime.host import HostBackend


def open_backend(bundle: Bundle, threads: int | None) -> HostBackend:
    stages = bundle.network.stages
    return HostBackend(
        bundle.network,
        {stage.name: load_graph(bundle.folder / stage.file, threads) for stage in stages},
        {"onnxruntime": onnxruntime.__version__, "threads": str(threads or usable_cores())},
    )


def load_graph(
    graph: Path | bytes, threads: int | None = None, *, batch: int = 1, literal_qdq: bool = False
) -> StageRunner:
    """Load one graph. `literal_qdq` runs Q/DQ nodes as written, not as integer kernels."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = threads or usable_cores()
    # Each stage has a thread pool, and one left spinning would take cores from the next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if literal_qdq:
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.add_free_dimension_override_by_name("batch", batch)
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    quiet = onnxruntime.RunOptions()
    quiet.log_severity_level = 4  # what it would log is in the exception

    def run(inputs: Arrays) -> Arrays:
        try:
            return dict(zip(names, session.run(names, inputs, quiet), strict=True))
        except InvalidArgument as error:
            if "out of data bounds" not in str(error):
                raise
        # Positions are clamped before they become indices, which only a NaN gets through.
        return {out.name: np.full(out.shape, np.nan, np.float32) for out in session.get_outputs()}

    return run
