"""`metafit-export build`."""

import dataclasses
import logging
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from metafit.building.options import BuildOptions
from metafit.building.parity import FLOORS_DB, Score, compare_stages, require_floor
from metafit.building.reference import listed_pairs, pair_pixels, probe_pixels, reference
from metafit.building.stand_in import cpu_stand_in
from metafit.building.writer import check_replaceable, write_bundle, write_manifest
from metafit.bundle import Bundle
from metafit.engines.targets import Compiler, choose_backend, open_compiler
from metafit.errors import BackendError, CheckpointError, InputError
from metafit.export.pipeline import CPU_BACKENDS, optimised, stage_graphs
from metafit.export.trace import trace
from metafit.files import replacing_folder
from metafit.manifest import FORMAT_VERSION, Manifest
from metafit.models.checkpoint import load_checkpoint
from metafit.progress import progress
from metafit.runtime.backend import Backend, open_backend

log = logging.getLogger(__name__)

PAIRS_COMPARED = 8


@dataclass(frozen=True)
class Built:
    bundle: Bundle
    scores: list[Score]


def build_bundle(options: BuildOptions) -> Built:
    """Build a bundle and compare it with PyTorch. Only one that passes takes the output's place."""
    backend = choose_backend(options.target, options.backend)
    on_cpu = backend in CPU_BACKENDS
    precision = options.precision or ("fp32" if on_cpu else "fp16")
    if precision not in ("fp32", "fp16"):
        raise InputError(f"{precision} is not available")
    if on_cpu and precision == "fp16":
        log.warning("a CPU only emulates FP16: this bundle shows its rounding, but is no faster")
    half = precision == "fp16"
    check_replaceable(options.output)
    pairs = listed_pairs(options.dataroot, options.pairs)
    probe = probe_pixels(options.size)
    samples = [probe, *(pair_pixels(pair, options.size) for pair in pairs[:PAIRS_COMPARED])]
    compiler = open_compiler(
        backend,
        gpu=options.gpu,
        device=options.device,
        precision=precision,
        max_batch=options.max_batch,
        native_plugins=options.native_plugins,
    )
    checkpoint = load_checkpoint(*options.checkpoint)
    network = checkpoint.network
    answer = reference(network, probe)
    if not np.isfinite(answer["tryon"]).all():
        raise CheckpointError("these weights give NaN or infinity even in PyTorch")

    with replacing_folder(options.output) as draft:
        log.info("exporting %s at %dx%d", network.architecture, *options.size)
        model = optimised(trace(network, options.size), backend)
        described = Manifest(
            format_version=FORMAT_VERSION,
            architecture=network.architecture,
            checkpoint_sha256=checkpoint.sha256,
            precision=precision,
            size=options.size,
            max_batch=options.max_batch,
            backend=backend,
            gpu=compiler.gpu if compiler else None,
            native_plugins=options.native_plugins is not None,
            stages=(),
            files={},
            libraries={},
            probe_floor_db=options.min_psnr or FLOORS_DB[precision],
            executed_at_build=True,
            rebuild_command=options.command(backend, precision),
        )
        log.info("writing %s stages for %s", precision, backend)
        graphs = stage_graphs(model, backend, half=half, dynamic_batch=options.max_batch > 1)
        answers = {name: answer[name] for name in ("tryon", "flow")}
        bundle = write_bundle(draft, described, graphs, compiler, probe | answers)

        log.info("comparing with PyTorch")
        device = _open_here(bundle, compiler, options.device)
        manifest = dataclasses.replace(bundle.manifest, executed_at_build=device is not None)
        with closing(device or cpu_stand_in(model, manifest, half=half)) as runner:
            counted = progress(samples, "comparing", len(samples))
            scores = compare_stages(runner, manifest, network, counted)
        require_floor(scores, manifest)
        write_manifest(draft, manifest)
    return Built(Bundle(options.output, manifest), scores)


def _open_here(bundle: Bundle, compiler: Compiler | None, device: int) -> Backend | None:
    """None if the bundle is for a GPU that this machine lacks."""
    if compiler is not None and not compiler.can_run_here:
        return None
    try:
        return open_backend(bundle, device=device)
    except BackendError as error:
        if bundle.manifest.backend != "onnxruntime-cuda":
            raise
        log.warning("cannot run it here: %s", error)
        return None
