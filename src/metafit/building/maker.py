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
from metafit.building.stand_in import cpu_stand_in
from metafit.building.writer import write_bundle
from metafit.bundle import Bundle
from metafit.engines.targets import Compiler
from metafit.errors import BackendError
from metafit.export.pipeline import CPU_BACKENDS, stage_graphs
from metafit.manifest import BackendName, Manifest, Precision
from metafit.runtime.backend import Backend, open_backend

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
    probe: Arrays
    answers: Arrays
    """PyTorch's, for the probe."""

    def write(self, folder: Path, model: ir.Model) -> Bundle:
        backend, dynamic = self.described.backend, self.described.max_batch > 1
        graphs = stage_graphs(model, backend, half=self._half, dynamic_batch=dynamic)
        return write_bundle(
            folder, self.described, graphs, self.compiler, self.probe | self.answers
        )

    def open(self, bundle: Bundle) -> Backend | None:
        """None if the bundle is for a GPU that this machine lacks."""
        if self._lacks_gpu:
            return None
        try:
            return open_backend(bundle, device=self.device)
        except BackendError as error:
            if bundle.manifest.backend != "onnxruntime-cuda":
                raise
            log.warning("cannot run it here: %s", error)
            return None

    def stand_in(self, model: ir.Model) -> Backend:
        return cpu_stand_in(model, self.described, half=self._half)

    @contextmanager
    def trial(self, model: ir.Model, within: Path) -> Iterator[Backend]:
        """`model` as a passing bundle under `within`, or its stand-in where that could not run."""
        with tempfile.TemporaryDirectory(dir=within) as folder:
            real = None if self._lacks_gpu else self.open(self.write(Path(folder), model))
            with closing(real or self.stand_in(model)) as backend:
                yield backend

    def in_float(self) -> "Maker":
        precision = float_precision(self.described.backend)
        described = dataclasses.replace(self.described, precision=precision)
        return dataclasses.replace(self, described=described)

    @property
    def _lacks_gpu(self) -> bool:
        return self.compiler is not None and not self.compiler.can_run_here

    @property
    def _half(self) -> bool:
        precision = self.described.precision
        if precision in QUANTISED:
            precision = float_precision(self.described.backend)
        return precision == "fp16"
