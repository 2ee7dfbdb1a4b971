"""Executing a graph's arithmetic on the CPU, whatever device it is meant for."""

import dataclasses

import onnx_ir as ir

from metafit.export.graph import serialise
from metafit.export.pipeline import stage_graphs
from metafit.manifest import Manifest, Stage
from metafit.runtime.host import HostBackend
from metafit.runtime.onnxruntime_cpu import load_graph


def cpu_stand_in(model: ir.Model, manifest: Manifest, *, half: bool) -> HostBackend:
    """With real FP16 and 8-bit rounding. It proves graph and weights, not engines or kernels."""
    graphs = stage_graphs(model, "onnxruntime", half=half)
    stages = tuple(Stage(graph.name, "", graph.inputs, graph.outputs) for graph in graphs)
    runners = {graph.name: load_graph(serialise(graph.model), literal_qdq=True) for graph in graphs}
    return HostBackend(dataclasses.replace(manifest, stages=stages), runners, {})
