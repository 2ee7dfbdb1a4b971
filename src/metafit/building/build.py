"""`metafit-export build`."""

import dataclasses
import gc
import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from metafit.batch.pairs import Pair
from metafit.building.calibrator import Calibrator
from metafit.building.half import HalfTrial, fit_into_half
from metafit.building.maker import Maker, float_precision
from metafit.building.options import QUANTISED, BuildOptions
from metafit.building.parity import FLOORS_DB, Score, compare_stages, require_floor, stage_samples
from metafit.building.quantised import choose_layers, probe_floor
from metafit.building.reference import listed_pairs, probe_pixels, reference
from metafit.building.report import Report, write_report
from metafit.building.sidecars import Sidecars
from metafit.building.writer import check_replaceable, write_manifest
from metafit.bundle import Bundle
from metafit.engines.targets import Compiler, choose_backend, open_compiler
from metafit.errors import CheckpointError
from metafit.export.pipeline import CPU_BACKENDS, optimised
from metafit.export.trace import trace
from metafit.files import replacing_folder
from metafit.manifest import FORMAT_VERSION, BackendName, Manifest, Precision
from metafit.models.checkpoint import Checkpoint, load_for_export
from metafit.models.network import TryOnNetwork
from metafit.progress import progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Built:
    bundle: Bundle
    scores: list[Score]
    report: Report | None
    """Of a quantised bundle."""
    half_sums_db: float | None
    """Of FP16 engines: the probe's score if TensorRT accumulates in FP16."""


def build_bundle(options: BuildOptions) -> Built:
    """Build a bundle and compare it with PyTorch. Only one that passes takes the output's place."""
    backend = choose_backend(options.target, options.backend, options.precision)
    precision = options.precision or float_precision(backend)
    if backend in CPU_BACKENDS and precision == "fp16":
        log.warning("a CPU only emulates FP16: this bundle shows its rounding, but is no faster")
    check_replaceable(options.output)
    pairs = listed_pairs(options.dataroot, options.pairs)
    with open_compiler(
        backend,
        gpu=options.gpu,
        device=options.device,
        precision=precision,
        max_batch=options.max_batch,
        native_plugins=options.native_plugins,
    ) as compiler:
        checkpoint, size = load_for_export(options.checkpoint, options.corners, options.size)
        maker = _maker(options, backend, precision, checkpoint, size, compiler)
        return _build(options, maker, checkpoint.network, pairs)


def _build(
    options: BuildOptions, maker: Maker, network: TryOnNetwork, pairs: Sequence[Pair]
) -> Built:
    described, sidecars = maker.described, Sidecars.beside(options.output)
    samples = stage_samples(pairs, described.size, described.precision)
    calibrator = Calibrator(options, described, pairs) if described.precision in QUANTISED else None

    with replacing_folder(options.output) as draft:
        log.info("exporting %s at %dx%d", network.architecture, *described.size)
        traced = trace(network, described.size)
        model = optimised(traced)
        choice = calibrator and choose_layers(calibrator, model, traced, network, maker, draft)
        model = choice.graph() if choice else model
        fp32_layers: tuple[str, ...] = ()
        half_sums = None
        if described.precision == "fp16":
            trial = HalfTrial(maker, network, samples, draft)
            model, fp32_layers = fit_into_half(
                model, traced, samples, trial, described.probe_floor_db
            )
            half_sums = trial.half_sums_db(model)

        log.info("writing %s stages for %s", described.precision, described.backend)
        bundle = maker.write(draft, model)
        gc.collect()  # the stages' graphs are cycles, and hold as much as loading them will take

        log.info("comparing with PyTorch")
        runner, ran = maker.runner(bundle, model)
        manifest = dataclasses.replace(
            bundle.manifest, executed_at_build=ran.executed_at_build, fp32_layers=fp32_layers
        )
        with closing(runner):
            if choice:
                manifest = dataclasses.replace(
                    manifest,
                    probe_floor_db=probe_floor(maker, runner),
                    mean_floor_db=choice.calibrator.floor_db,
                )
            counted = progress(samples, "comparing", len(samples))
            scores = compare_stages(runner, manifest, network, counted)
            require_floor(scores, manifest)
            bundle = write_manifest(draft, manifest)
            review = choice.review(bundle, runner) if choice else None
        check_replaceable(options.output)  # again: minutes may have passed
    if review:
        write_report(sidecars, *review)
    else:
        sidecars.remove_report()
    return Built(Bundle(options.output, manifest), scores, review and review[0], half_sums)


def _maker(
    options: BuildOptions,
    backend: BackendName,
    precision: Precision,
    checkpoint: Checkpoint,
    size: tuple[int, int],
    compiler: Compiler | None,
) -> Maker:
    probe = probe_pixels(size)
    answer = reference(checkpoint.network, probe)
    if not np.isfinite(answer["tryon"]).all():
        raise CheckpointError("these weights give NaN or infinity even in PyTorch")
    described = Manifest(
        format_version=FORMAT_VERSION,
        architecture=checkpoint.network.architecture,
        checkpoint_sha256=checkpoint.sha256,
        precision=precision,
        size=size,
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
        corners=checkpoint.network.corners,
    )
    answers = {name: answer[name] for name in ("tryon", "flow")}
    return Maker(described, compiler, options.device, options.threads, probe, answers)
