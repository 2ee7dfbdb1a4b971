"""Writing one network's graph as a bundle's stages, and opening them on this machine."""

import importlib.metadata
import logging
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from metafit import __version__
from metafit.backends import BACKENDS, QUANTISED, BackendName
from metafit.building.options import BuildOptions
from metafit.bundle import Bundle
from metafit.bundle.manifest import FORMAT_VERSION, BundledNetwork, Manifest, Stage
from metafit.engines.targets import Compiler, compile_stage, has_gpu
from metafit.export.pipeline import stage_graphs
from metafit.export.stages import StageGraph
from metafit.files import sha256, write_atomically
from metafit.graphs.nodes import serialise
from metafit.runtime.backend import Backend
from metafit.runtime.host import HostBackend
from metafit.runtime.onnxruntime_cpu import load_graph
from metafit.runtime.session import open_backend

log = logging.getLogger(__name__)


class Running(NamedTuple):
    """An open back end, and the network whose stages it runs."""

    backend: Backend
    network: BundledNetwork


@dataclass(frozen=True)
class NetworkBuilder:
    """Builds graphs of one network for one back end."""

    job: str
    described: BundledNetwork
    backend: BackendName
    compiler: Compiler | None
    options: BuildOptions

    @property
    def runs_here(self) -> bool:
        """Whether this machine has the device. If so, a bundle that fails on it is an error."""
        if self.compiler:
            return bool(self.compiler.can_run_here)
        return not BACKENDS[self.backend].on_gpu or has_gpu()

    def write(self, folder: Path, model: ir.Model, form: int = 0) -> Bundle:
        """Cut `model` into stages and write them, as `write_stages` does."""
        dynamic = self.described.max_batch > 1
        graphs = stage_graphs(
            model, self.backend, half=self._half, dynamic_batch=dynamic, form=form
        )
        return self.write_stages(folder, graphs)

    def write_stages(self, folder: Path, graphs: Iterable[StageGraph]) -> Bundle:
        """Write the stages' files, and return a bundle of them whose manifest is only in memory."""
        prefix, stages, compiler = self.described.file_prefix, [], self.compiler
        for graph in graphs:
            content, file = serialise(graph.model), f"{prefix}{graph.name}.onnx"
            if compiler:
                log.info("building the %s engine", graph.name)
                content = compile_stage(compiler, graph.name, content, folder)
                file = f"{prefix}{graph.name}.engine"
            write_atomically(folder / file, content)
            stages.append(Stage(graph.name, file, graph.inputs, graph.outputs))
        versions = {name: importlib.metadata.version(name) for name in ("torch", "onnx")}
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            backend=self.backend,
            gpu=compiler.gpu if compiler else None,
            native_plugins=self.options.native_plugins is not None,
            executed_at_build=self.runs_here,
            rebuild_command=self.options.command(),
            libraries={"metafit": __version__}
            | versions
            | (compiler.libraries if compiler else {}),
            files={stage.file: sha256(folder / stage.file) for stage in stages},
            networks={self.job: replace(self.described, stages=tuple(stages))},
        )
        return Bundle(folder, manifest, self.job)

    @contextmanager
    def open(self, bundle: Bundle) -> Iterator[Running]:
        device, threads = self.options.device, self.options.threads
        with closing(open_backend(bundle, device=device, threads=threads)) as backend:
            yield Running(backend, bundle.network)

    @contextmanager
    def emulate(self, model: ir.Model) -> Iterator[Running]:
        """Run `model` on the CPU with FP16 and 8-bit rounding, which proves no GPU kernel."""
        graphs, threads = stage_graphs(model, "onnxruntime", half=self._half), self.options.threads
        stages = tuple(Stage(graph.name, "", graph.inputs, graph.outputs) for graph in graphs)
        network = replace(self.described, stages=stages, max_batch=1)
        runners = {
            g.name: load_graph(serialise(g.model), threads, literal_qdq=True) for g in graphs
        }
        with closing(HostBackend(network, runners, {})) as backend:
            yield Running(backend, network)

    @property
    def _half(self) -> bool:
        if self.described.precision in QUANTISED:
            return BACKENDS[self.backend].float_precision == "fp16"
        return self.described.precision == "fp16"
