"""From a whole graph to a bundle for one target, and to something that runs it here."""

import dataclasses
import logging
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from metafit.building.options import QUANTISED
from metafit.building.reference import Arrays
from metafit.building.writer import write_bundle
from metafit.bundle import Bundle
from metafit.engines.targets import Compiler
from metafit.errors import BackendError
from metafit.export.graph import serialise
from metafit.export.pipeline import CPU_BACKENDS, stage_graphs
from metafit.manifest import BackendName, Manifest, Precision, Stage
from metafit.runtime.backend import Backend, open_backend
from metafit.runtime.host import HostBackend
from metafit.runtime.onnxruntime_cpu import load_graph

log = logging.getLogger(__name__)


def float_precision(backend: BackendName) -> Precision:
    """The default, and that of the layers which a quantised bundle leaves in floating point."""
    return "fp32" if backend in CPU_BACKENDS else "fp16"


@dataclass(frozen=True)
class Maker:
    described: Manifest
    """All but the stages and their files."""
    compiler: Compiler | None
    device: int
    threads: int | None
    probe: Arrays
    answers: Arrays
    """PyTorch's, for the probe."""

    def write(self, folder: Path, model: ir.Model) -> Bundle:
        backend, dynamic = self.described.backend, self.described.max_batch > 1
        graphs = stage_graphs(model, backend, half=self._half, dynamic_batch=dynamic)
        return write_bundle(
            folder, self.described, graphs, self.compiler, self.probe | self.answers
        )

    def runner(self, bundle: Bundle | None, model: ir.Model) -> tuple[Backend, Manifest]:
        """The bundle opened or, if it is for a GPU that this machine lacks, `model` on the CPU."""
        if bundle and not self.lacks_gpu:
            try:
                return open_backend(
                    bundle, device=self.device, threads=self.threads
                ), bundle.manifest
            except BackendError as error:
                if bundle.manifest.backend != "onnxruntime-cuda":
                    raise
                log.warning("cannot run it here: %s", error)
        # With real FP16 and 8-bit rounding, which proves graph and weights, but no kernel.
        graphs = stage_graphs(model, "onnxruntime", half=self._half)
        stages = tuple(Stage(graph.name, "", graph.inputs, graph.outputs) for graph in graphs)
        manifest = dataclasses.replace(self.described, stages=stages, executed_at_build=False)
        runners = {
            graph.name: load_graph(serialise(graph.model), self.threads, literal_qdq=True)
            for graph in graphs
        }
        return HostBackend(manifest, runners, {}), manifest

    @contextmanager
    def trial(self, model: ir.Model, within: Path) -> Iterator[tuple[Backend, Manifest]]:
        """`model` as a passing bundle under `within`, or its stand-in where that could not run."""
        with tempfile.TemporaryDirectory(dir=within) as folder:
            bundle = None if self.lacks_gpu else self.write(Path(folder), model)
            backend, manifest = self.runner(bundle, model)
            with closing(backend):
                yield backend, manifest

    def in_float(self) -> "Maker":
        precision = float_precision(self.described.backend)
        described = dataclasses.replace(self.described, precision=precision)
        return dataclasses.replace(self, described=described)

    @property
    def lacks_gpu(self) -> bool:
        return self.compiler is not None and not self.compiler.can_run_here

    @property
    def _half(self) -> bool:
        precision = self.described.precision
        if precision in QUANTISED:
            precision = float_precision(self.described.backend)
        return precision == "fp16"
