"""Executing a graph's arithmetic on the CPU, whatever device it is meant for."""

import onnx_ir as ir

from metafit.export.graph import serialise
from metafit.export.pipeline import stage_graphs
from metafit.manifest import Manifest
from metafit.runtime.host import HostBackend
from metafit.runtime.onnxruntime_cpu import load_graph


def cpu_stand_in(model: ir.Model, manifest: Manifest, *, half: bool) -> HostBackend:
    """With real FP16 rounding. It proves the graph and the weights, not engines or kernels."""
    stages = stage_graphs(model, "onnxruntime", half=half)
    runners = {stage.name: load_graph(serialise(stage.model)) for stage in stages}
    return HostBackend(manifest, runners, {})
