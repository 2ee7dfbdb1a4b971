"""Executing a graph's arithmetic on the CPU, whatever device it is meant for."""

import dataclasses

import onnx_ir as ir
import onnxruntime

from metafit.export.graph import serialise
from metafit.export.pipeline import stage_graphs
from metafit.machine import usable_cores
from metafit.manifest import Manifest, Stage
from metafit.runtime.host import HostBackend, StageRunner


def cpu_stand_in(model: ir.Model, manifest: Manifest, *, half: bool) -> HostBackend:
    """With real FP16 and 8-bit rounding. It proves graph and weights, not engines or kernels."""
    graphs = stage_graphs(model, "onnxruntime", half=half)
    stages = tuple(Stage(graph.name, "", graph.inputs, graph.outputs) for graph in graphs)
    runners = {graph.name: _load_literally(graph.model) for graph in graphs}
    return HostBackend(dataclasses.replace(manifest, stages=stages), runners, {})


def _load_literally(model: ir.Model) -> StageRunner:
    """Q/DQ nodes run as written, not as this processor's integer kernels, which round otherwise."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = usable_cores()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    session = onnxruntime.InferenceSession(serialise(model), options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))
