"""From one network's graph to its files in a bundle, and to something that runs them here."""

import dataclasses
import logging
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from metafit.backends import BACKENDS, QUANTISED, Precision
from metafit.bundle import PROBE_FILE, Bundle
from metafit.bundle.comparison import Score, compare
from metafit.bundle.manifest import BundledNetwork, Manifest, Stage
from metafit.bundle.measures import Arrays, measure_of, probed
from metafit.bundle.signature import Size
from metafit.calibration.half import with_half_sums
from metafit.engines.targets import Compiler, compile_stage
from metafit.errors import AccuracyError, BackendError
from metafit.evaluation.parity import compare_stages
from metafit.export.pipeline import stage_graphs
from metafit.export.precision import float_nodes
from metafit.export.stages import StageGraph
from metafit.files import sha256, write_atomically
from metafit.graphs.nodes import serialise
from metafit.models.checkpoint import Checkpoint
from metafit.models.network import Network
from metafit.runtime.backend import Backend
from metafit.runtime.host import HostBackend
from metafit.runtime.onnxruntime_cpu import load_graph
from metafit.runtime.session import open_backend

log = logging.getLogger(__name__)

NOTICE_FILE = "NOTICE.txt"

PROBE_MARGIN_DB = 6
"""Twice the error. Another processor rounds some values the other way, which costs far less."""


def describe(
    checkpoint: Checkpoint, size: Size, precision: Precision, max_batch: int
) -> BundledNetwork:
    """What a manifest will say of this network, without its stages, at the precision's floor."""
    network = checkpoint.network
    signature = network.signature(size)
    return BundledNetwork(
        architecture=network.architecture,
        checkpoint_sha256=checkpoint.sha256,
        corners=network.corners,
        precision=precision,
        max_batch=max_batch,
        signature=signature,
        stages=(),
        probe=PROBE_FILE,
        probe_floor=measure_of(signature.result).floors[precision],
    )


@dataclass(frozen=True)
class NetworkBuilder:
    manifest: Manifest
    """Of the bundle so far."""
    job: str
    described: BundledNetwork
    """All but the stages."""
    probe: Arrays
    """The inputs, and PyTorch's answer."""
    compiler: Compiler | None
    device: int
    threads: int | None
    notice: str = ""

    def write(self, folder: Path, model: ir.Model) -> Bundle:
        dynamic = self.described.max_batch > 1
        graphs = stage_graphs(model, self.manifest.backend, half=self._half, dynamic_batch=dynamic)
        return self.write_stages(folder, graphs)

    def write_stages(self, folder: Path, graphs: Iterable[StageGraph]) -> Bundle:
        """The bundle so far with this network added, though its manifest is not yet on disk."""
        prefix, stages = self.described.probe.removesuffix(PROBE_FILE), []
        for graph in graphs:
            content, file = serialise(graph.model), f"{prefix}{graph.name}.onnx"
            if self.compiler is not None:
                log.info("building the %s engine", graph.name)
                content = compile_stage(self.compiler, graph.name, content, folder)
                file = f"{prefix}{graph.name}.engine"
            write_atomically(folder / file, content)
            stages.append(Stage(graph.name, file, graph.inputs, graph.outputs))
        np.savez_compressed(folder / self.described.probe, allow_pickle=False, **self.probe)
        names = [*(stage.file for stage in stages), self.described.probe]
        if self.notice:
            names.append(f"{prefix}{NOTICE_FILE}")
            write_atomically(folder / names[-1], self.notice.encode())
        files = self.manifest.files | {name: sha256(folder / name) for name in names}
        bundle = Bundle(folder, dataclasses.replace(self.manifest, files=files), self.job)
        return bundle.with_network(dataclasses.replace(self.described, stages=tuple(stages)))

    def runner(self, bundle: Bundle | None, model: ir.Model) -> tuple[Backend, BundledNetwork]:
        """The bundle opened or, if it is for a GPU that this machine lacks, `model` on the CPU."""
        if bundle and not self.lacks_gpu:
            try:
                backend = open_backend(bundle, device=self.device, threads=self.threads)
                return backend, bundle.network
            except BackendError as error:
                if BACKENDS[self.manifest.backend].target != "cuda":
                    raise
                log.warning("cannot run it here: %s", error)
        # With real FP16 and 8-bit rounding, which proves graph and weights, but no kernel.
        graphs = stage_graphs(model, "onnxruntime", half=self._half)
        stages = tuple(Stage(graph.name, "", graph.inputs, graph.outputs) for graph in graphs)
        emulated = dataclasses.replace(self.described, stages=stages)
        runners = {
            graph.name: load_graph(serialise(graph.model), self.threads, literal_qdq=True)
            for graph in graphs
        }
        return HostBackend(emulated, runners, {}), emulated

    @contextmanager
    def trial(self, model: ir.Model, within: Path) -> Iterator[tuple[Backend, BundledNetwork]]:
        """`model` as a passing bundle under `within`, or its stand-in where that could not run."""
        with tempfile.TemporaryDirectory(dir=within) as folder:
            bundle = None if self.lacks_gpu else self.write(Path(folder), model)
            backend, bundled = self.runner(bundle, model)
            with closing(backend):
                yield backend, bundled

    def own_probe_floor(self, backend: Backend) -> float:
        """The probe is no photo, so in 8 bits its floor comes from what the bundle makes of it."""
        signature, measure = self.described.signature, measure_of(self.described.signature.result)
        pixels = {x.pixels: self.probe[x.pixels] for x in signature.inputs}
        [made] = backend.run([pixels], signature.results)
        scores = compare(self.described, pixels, made, self.probe)
        margin = min(score.margin_db for score in scores if score.unit == measure.unit)
        if not math.isfinite(margin):
            raise AccuracyError(f"in {self.described.precision} the probe gives NaN or infinity")
        floor = measure.from_db(
            measure.to_db(self.described.probe_floor) + margin - PROBE_MARGIN_DB
        )
        return round(min(floor, measure.floors["fp16"]), 1)  # a perfect score may have been luck

    def in_precision(self, precision: Precision) -> "NetworkBuilder":
        described = dataclasses.replace(self.described, precision=precision)
        return dataclasses.replace(self, described=described)

    @property
    def lacks_gpu(self) -> bool:
        return self.compiler is not None and not self.compiler.can_run_here

    @property
    def _half(self) -> bool:
        if self.described.precision in QUANTISED:
            return BACKENDS[self.manifest.backend].float_precision == "fp16"
        return self.described.precision == "fp16"


class HalfTrial:
    """Tells by how many dB a graph's worst tensor, in an FP16 bundle, passes its floor."""

    def __init__(
        self, builder: NetworkBuilder, network: Network, samples: Sequence[Arrays], scratch: Path
    ) -> None:
        self._builder, self._network, self._samples, self._scratch = (
            builder,
            network,
            samples,
            scratch,
        )
        self._measure = measure_of(builder.described.signature.result)
        self.floor_db = self._measure.to_db(builder.described.probe_floor)
        self._half_sums: dict[frozenset[str | None], list[Score]] = {}

    def __call__(self, model: ir.Model) -> float:
        # Engines that cannot run here must pass their probe whichever kernels they get.
        unseen = self._with_half_sums(model) if self._builder.lacks_gpu else []
        margin = min((score.margin_db for score in unseen), default=math.inf)
        if (
            margin < 0 and len(self._samples) == 1
        ):  # With its sums in FP32, it could only do better.
            return margin
        with self._builder.trial(model, self._scratch) as (backend, bundled):
            scores = compare_stages(backend, bundled, self._network, self._samples)
        return min(margin, min(scores).margin_db)

    def half_sums(self, model: ir.Model) -> float | None:
        """The probe's score if TensorRT accumulates in FP16; None for other back ends."""
        if self._builder.compiler is None:
            return None
        names = probed(self._builder.described.signature)
        return min(score.value for score in self._with_half_sums(model) if score.tensor in names)

    def _with_half_sums(self, model: ir.Model) -> list[Score]:
        builder = self._builder
        assert builder.compiler is not None
        key = frozenset(node.name for node in float_nodes(model.graph))
        if key not in self._half_sums:
            channels = 8 if "sm_75" in builder.compiler.gpu else 16  # a tensor core's step
            outputs = with_half_sums(model, self._network.inputs(builder.probe), channels)
            made = {name: tensor[0].numpy() for name, tensor in outputs.items()}
            self._half_sums[key] = compare(builder.described, builder.probe, made, builder.probe)
        return self._half_sums[key]
