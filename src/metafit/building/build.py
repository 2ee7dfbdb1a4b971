"""`metafit-export build`: the order of its steps."""

import dataclasses
import gc
import importlib.metadata
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import onnx_ir as ir

from metafit import __version__
from metafit.backends import BACKENDS, QUANTISED, BackendName, Precision
from metafit.building.builder import NOTICE_FILE, HalfTrial, NetworkBuilder, describe
from metafit.building.options import DEFAULT_RANGE_METHOD, BuildOptions
from metafit.bundle import MANIFEST_FILE, PROBE_FILE, Bundle
from metafit.bundle.comparison import Score, require_floors
from metafit.bundle.folder import write_manifest
from metafit.bundle.manifest import FORMAT_VERSION, Manifest
from metafit.bundle.measures import PSNR, measure_of
from metafit.bundle.signature import Size
from metafit.calibration.half import fit_into_half
from metafit.calibration.quantiser import Quantiser
from metafit.calibration.report import QuantisationReport, Sidecars, write_report
from metafit.engines.targets import Compiler, choose_backend, open_compiler
from metafit.errors import CheckpointError, InputError
from metafit.evaluation.parity import compare_stages, stage_samples, worst_of_each_stage
from metafit.evaluation.samples import Photos, given_pairs
from metafit.export.pipeline import optimised
from metafit.export.trace import trace
from metafit.files import replacing_folder
from metafit.models.checkpoint import DOWNLOADED_JOBS, Checkpoint, load_for_export, pose_checkpoints
from metafit.models.network import Network
from metafit.pipelines.protocol import Helper
from metafit.pipelines.settings import Settings
from metafit.pipelines.table import pipeline_for_build
from metafit.progress import progress
from metafit.runtime.backend import Backend

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Built:
    bundle: Bundle
    scores: list[Score]
    half_sums: float | None
    """Of FP16 engines: the probe's score if TensorRT accumulates in FP16."""
    review: tuple[QuantisationReport, bytes] | None
    """Of a quantised network: its report and its sheet."""


def build_bundle(options: BuildOptions, companions: Sequence[Checkpoint] = ()) -> Built:
    """Build a bundle and compare it with PyTorch. Only one that passes takes the output's place.

    `companions` are further networks for its pipeline, as the pose networks are. They take one item
    at a time.
    """
    backend = choose_backend(options.target, options.backend, options.precision)
    precision = options.precision or BACKENDS[backend].float_precision
    if precision == "fp16" and not BACKENDS[backend].on_gpu:
        log.warning("a CPU only emulates FP16: this bundle shows its rounding, but is no faster")
    pairs, sidecars = given_pairs(options.dataroot, options.pairs), Sidecars.beside(options.output)
    compiler_for = partial(
        open_compiler,
        backend,
        gpu=options.gpu,
        device=options.device,
        native_plugins=options.native_plugins,
    )
    with ExitStack() as stack:
        compiler = stack.enter_context(
            compiler_for(precision=precision, max_batch=options.max_batch)
        )
        checkpoint, size = load_for_export(options.checkpoint, options.corners, options.size)
        network = checkpoint.network
        _require_precision(network, precision)
        pipeline = pipeline_for_build(network.job)
        helpers = _helpers(pipeline.helper_jobs, options)
        companions = [*companions, *helpers]
        signature = network.signature(size)
        stems = [cut.stage for cut in signature.cuts]
        check_replaceable(options.output, stems, [c.network.job for c in companions])
        draft = stack.enter_context(replacing_folder(options.output))

        manifest = _empty_manifest(options, backend, precision, compiler)
        builder = _builder(options, manifest, compiler, checkpoint, size, precision)
        by_job = {
            h.network.job: Helper(h.network.signature(h.training.size), h.network.answer)
            for h in helpers
        }
        photos = Photos(pairs, pipeline(signature, network.corners, Settings(), by_job))
        built = _add_network(options, builder, network, photos, draft)
        manifest = built.bundle.manifest
        plainly = dataclasses.replace(options, min_psnr=None, max_batch=1)
        for each in companions:
            own = precision if pipeline.is_heavy else "fp32"
            with compiler_for(precision=own, max_batch=1) as compiler:
                builder = _builder(plainly, manifest, compiler, each, each.training.size, own)
                no_photos = Photos([], photos.pipeline)
                added = _add_network(plainly, builder, each.network, no_photos, draft)
            manifest = added.bundle.manifest
            if pipeline.is_heavy:
                built.scores.extend(
                    dataclasses.replace(s, stage=added.bundle.job) for s in added.scores
                )
        write_manifest(draft, manifest)
        # Again, since minutes may have passed.
        check_replaceable(options.output, stems, [c.network.job for c in companions])

    bundle = Bundle(options.output, manifest, network.job)
    if built.review:
        report = dataclasses.replace(built.review[0], bundle_fingerprint=bundle.fingerprint)
        write_report(sidecars, report, built.review[1])
    else:
        sidecars.remove_report()
    return dataclasses.replace(built, bundle=bundle)


def _require_precision(network: Network, precision: Precision) -> None:
    if precision not in network.precisions:
        raise InputError(
            f"{network.architecture} is not offered in {precision}; "
            f"use --precision {' or '.join(network.precisions)}"
        )


def _helpers(jobs: tuple[str, ...], options: BuildOptions) -> list[Checkpoint]:
    """Load the networks for these jobs: BlazePose's by a download, and others from the options."""
    pose, parser = options.pose, options.parser
    if set(jobs) <= DOWNLOADED_JOBS:
        if parser:
            raise InputError("--parser is for PASTA-GAN++")
        return pose_checkpoints(pose) if jobs and pose != "none" else []
    # METAFIT_POSE may name mediapipe's wheel for every build.
    openpose = pose if isinstance(pose, Path) and pose.suffix != ".whl" else None
    if not (openpose or parser):
        log.info("without --pose and --parser, the bundle will need --annotations")
        return []
    if not (openpose and parser):
        raise InputError("give both --pose body_pose_model.pth and --parser inference.pth")
    helpers = [load_for_export([path], None, None)[0] for path in (openpose, parser)]
    for helper, wanted, option in zip(helpers, jobs, ("--pose", "--parser"), strict=True):
        if helper.network.job != wanted:
            raise InputError(
                f"{option} {helper.source} holds {helper.network.architecture}, "
                f"which finds no {wanted}"
            )
    return helpers


def check_replaceable(folder: Path, stages: Sequence[str], jobs: Sequence[str] = ()) -> None:
    """A build replaces its output whole, so that must be nothing, empty, or just a bundle."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file; a bundle is a folder")
    names, own = {entry.name for entry in folder.iterdir()}, {".DS_Store"}
    manifest = (folder / MANIFEST_FILE).read_bytes() if MANIFEST_FILE in names else b""
    if PROBE_FILE in names or b'"checkpoint_sha256"' in manifest:
        stems = [*stages, *(f"{job}_whole" for job in jobs)]
        own |= {MANIFEST_FILE, PROBE_FILE, *map("".join, product(stems, (".onnx", ".engine")))}
        own |= {f"{job}_{name}" for job in jobs for name in (PROBE_FILE, NOTICE_FILE)}
        with suppress(ValueError, LookupError, TypeError):  # a damaged bundle is rebuilt too
            own |= set(json.loads(manifest)["files"])
    if foreign := names - own:
        raise InputError(
            f"{folder} holds {min(foreign)}, which is not part of a bundle and would be lost; "
            "move it, or choose another -o"
        )


def _empty_manifest(
    options: BuildOptions, backend: BackendName, precision: Precision, compiler: Compiler | None
) -> Manifest:
    versions = {name: importlib.metadata.version(name) for name in ("torch", "onnx")}
    return Manifest(
        format_version=FORMAT_VERSION,
        backend=backend,
        gpu=compiler.gpu if compiler else None,
        native_plugins=options.native_plugins is not None,
        executed_at_build=True,
        rebuild_command=options.command(backend, precision),
        libraries={"metafit": __version__, **versions, **(compiler.libraries if compiler else {})},
        files={},
        networks={},
    )


def _builder(
    options: BuildOptions,
    manifest: Manifest,
    compiler: Compiler | None,
    checkpoint: Checkpoint,
    size: Size,
    precision: Precision,
) -> NetworkBuilder:
    network = checkpoint.network
    signature, pixels = network.signature(size), network.probe(size)
    answer, measure = network.answer(pixels), measure_of(signature.result)
    if not all(np.isfinite(answer[x.name]).all() for x in signature.outputs):
        raise CheckpointError("these weights give NaN or infinity even in PyTorch")
    if options.min_psnr and measure is not PSNR:
        raise InputError(f"--min-psnr is for pictures; {network.architecture} gives labels")
    described = dataclasses.replace(
        describe(checkpoint, size, precision, options.max_batch),
        probe=f"{network.job}_{PROBE_FILE}" if manifest.networks else PROBE_FILE,
        probe_floor=options.min_psnr or measure.floors[precision],
    )
    probe = {**pixels, **{x.name: answer[x.name] for x in signature.outputs}}
    devices = options.device, options.threads
    return NetworkBuilder(
        manifest, network.job, described, probe, compiler, *devices, network.notice
    )


def _add_network(
    options: BuildOptions,
    builder: NetworkBuilder,
    network: Network,
    photos: Photos,
    draft: Path,
) -> Built:
    described, backend = builder.described, builder.manifest.backend
    samples, quantiser = stage_samples(network, described, photos), None
    if described.precision in QUANTISED:
        quantiser = Quantiser(
            network,
            described,
            backend,
            photos,
            output=options.output,
            ranges=options.ranges,
            method=options.range_method or DEFAULT_RANGE_METHOD,
            floor=options.min_psnr,
        )

    @contextmanager
    def open_trial(graph: ir.Model, precision: Precision) -> Iterator[Backend]:
        with builder.in_precision(precision).trial(graph, draft) as (opened, _):
            yield opened

    log.info("exporting %s at %dx%d", network.architecture, *described.signature.size)
    traced = trace(network, described.signature.size)
    model, chosen, half_sums = optimised(traced), None, None
    fp32_layers: tuple[str, ...] = ()
    if quantiser:
        chosen = quantiser.quantise(model, traced, open_trial)
        model = chosen.graph()
    elif described.precision == "fp16":
        trial, inputs = HalfTrial(builder, network, samples, draft), [*map(network.inputs, samples)]
        model, fp32_layers = fit_into_half(model, traced, inputs, trial, trial.floor_db)
        half_sums = trial.half_sums(model)

    log.info("writing %s stages for %s", described.precision, backend)
    bundle = builder.write(draft, model)
    gc.collect()  # the stages' graphs are cycles, and hold as much as loading them will take

    log.info("comparing with PyTorch")
    runner, ran = builder.runner(bundle, model)
    executed = bundle.manifest.executed_at_build and ran is bundle.network
    with closing(runner):
        bundled = dataclasses.replace(bundle.network, fp32_layers=fp32_layers)
        if quantiser:
            floor = builder.own_probe_floor(runner)
            bundled = dataclasses.replace(bundled, probe_floor=floor, mean_floor=quantiser.floor)
        ran = dataclasses.replace(bundled, stages=ran.stages)
        scores = compare_stages(runner, ran, network, progress(samples, "comparing", len(samples)))
        require_floors(scores)
        bundle = bundle.with_network(bundled, executed_at_build=executed)
        review = (
            quantiser.review(chosen, bundle, runner, open_trial) if quantiser and chosen else None
        )
    return Built(bundle, worst_of_each_stage(scores), half_sums, review)
