"""`metafit-export build`: the order of its steps."""

import gc
import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from metafit.backends import BACKENDS, QUANTISED
from metafit.building.builder import NetworkBuilder, Running
from metafit.building.networks import describe, load_helpers, load_network
from metafit.building.options import DEFAULT_RANGE_METHOD, PATH_OPTIONS, BuildOptions
from metafit.building.output import check_replaceable
from metafit.building.trials import Trials
from metafit.bundle import PROBE_FILE, Bundle
from metafit.bundle.comparison import Score, floor_db, require_floors
from metafit.bundle.folder import NOTICE_FILE, assemble
from metafit.bundle.measures import Arrays
from metafit.calibration.half import fit_into_half
from metafit.calibration.quantiser import Quantiser
from metafit.calibration.report import QuantisationReport, Sidecars, write_report
from metafit.datasets.pairs import given_pairs
from metafit.engines.targets import choose_backend, open_compiler
from metafit.errors import CheckpointError
from metafit.evaluation.parity import stage_samples, worst_of_each_stage
from metafit.evaluation.samples import Photos
from metafit.export.pipeline import optimised, stage_forms
from metafit.export.trace import trace
from metafit.files import replacing_folder, sha256, write_atomically
from metafit.models.checkpoint import Checkpoint
from metafit.models.network import Network
from metafit.pipelines.protocol import Helper
from metafit.pipelines.settings import Settings
from metafit.pipelines.table import pipeline_for_build

log = logging.getLogger(__name__)

_HEADROOM_DB = 6
"""Nearer its floor, an FP32 bundle might fail its probe on another processor."""


@dataclass(frozen=True)
class Built:
    """A bundle that has passed its checks, with what they measured."""

    bundle: Bundle
    scores: list[Score]
    half_sums: str | None
    """For FP16 engines: the probe's score, with its unit, if TensorRT accumulates in FP16."""
    review: tuple[QuantisationReport, bytes] | None
    """For a quantised network: its report, and its sheet as a PNG."""


def build(
    *checkpoint: str | os.PathLike[str], output: str | os.PathLike[str], **options: Any
) -> Built:
    """Do what `metafit-export build` does: `build("shop.safetensors", output="bundle")`.

    The options have the command's names and defaults, as in `precision="fp16"`, `max_batch=4` or
    `size=(256, 192)`. `network` takes your own class itself, or MODULE:CLASS.
    """
    pose = options.pop("pose", os.environ.get("METAFIT_POSE")) or None
    paths = {name: Path(options[name]) for name in PATH_OPTIONS if options.get(name)}
    options |= paths | {"pose": pose if pose in (None, "none") else Path(pose)}
    return build_bundle(BuildOptions(Path(output), tuple(map(Path, checkpoint)), **options))


def build_bundle(options: BuildOptions, companions: Sequence[Checkpoint] = ()) -> Built:
    """Build a bundle and compare it with PyTorch. Only one that passes replaces the output.

    `companions` are further networks to put in the bundle. They take one item at a time.
    """
    backend = choose_backend(options.target, options.backend, options.precision)
    precision = options.precision or BACKENDS[backend].float_precision
    options = replace(options, backend=backend, precision=precision)
    if precision == "fp16" and not BACKENDS[backend].on_gpu:
        log.warning("a CPU only emulates FP16: this bundle shows its rounding, but is no faster")
    pairs = given_pairs(
        options.dataroot, options.pairs, options.person, options.garment, options.mask
    )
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
        network, described = load_network(options, precision, options.max_batch)
        kind = pipeline_for_build(network.job)
        helpers = load_helpers(kind.helper_jobs, options)
        companions = [*companions, *helpers]
        names = [cut.stage for cut in described.signature.cuts], [c.network.job for c in companions]
        check_replaceable(options.output, *names)
        draft = stack.enter_context(replacing_folder(options.output))

        builder = NetworkBuilder(network.job, described, backend, compiler, options)
        by_job = {
            h.network.job: Helper(h.network.signature(h.training.size), h.network.answer)
            for h in helpers
        }
        pipeline = kind(described.signature, network.corners, Settings(), by_job)
        built = _build_network(builder, network, Photos(pairs, pipeline), draft)
        parts = [built.bundle]
        for each in companions:
            job, own = each.network.job, precision if kind.is_heavy else "fp32"
            described = replace(
                describe(each, each.training.size, own, 1), probe=f"{job}_{PROBE_FILE}"
            )
            with compiler_for(precision=own, max_batch=1) as compiler:
                builder = NetworkBuilder(job, described, backend, compiler, options)
                added = _build_network(builder, each.network, Photos([], pipeline), draft)
            parts.append(added.bundle)
            if kind.is_heavy:
                built.scores.extend(replace(score, stage=job) for score in added.scores)
        bundle = Bundle(options.output, assemble(draft, parts), network.job)
        check_replaceable(options.output, *names)  # again, since minutes may have passed

    if built.review:
        write_report(bundle, *built.review)
    else:
        Sidecars.beside(options.output).remove_report()
    return replace(built, bundle=bundle)


def _build_network(builder: NetworkBuilder, network: Network, photos: Photos, draft: Path) -> Built:
    """Write one network's files into `draft`, and compare them with PyTorch."""
    described, backend, options = builder.described, builder.backend, builder.options
    samples, quantiser = stage_samples(network, described, photos), None
    files = _write_probe(draft, builder, network, samples[0])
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

    trials = Trials(builder, network, samples, draft)
    log.info("exporting %s at %dx%d", network.architecture, *described.signature.size)
    traced = trace(network, described.signature.size)
    model, chosen, half_sums, review = optimised(traced), None, None, None
    if quantiser:
        chosen = quantiser.quantise(model, traced, trials.open)
        model = chosen.graph(chosen.in_float)
    elif described.precision == "fp16":
        inputs, floor = [*map(network.inputs, samples)], floor_db(described)
        model, fp32_layers = fit_into_half(model, traced, inputs, trials.half_margin, floor)
        builder = replace(builder, described=replace(described, fp32_layers=fp32_layers))
        half_sums = trials.half_sums(model)

    with ExitStack() as stack:
        for form in range(len(stage_forms(backend)) if described.precision == "fp32" else 1):
            stack.close()
            which = "more exact" if form else described.precision
            log.info("writing %s stages for %s", which, backend)
            bundle = builder.write(draft, model, form)
            gc.collect()  # the stages' graphs are cycles, and hold as much as loading them takes

            log.info("comparing with PyTorch")
            opened = builder.open(bundle) if builder.runs_here else builder.emulate(model)
            runner, ran = stack.enter_context(opened)
            if quantiser:
                bundle = bundle.with_network(quantiser.with_floors(bundle.network, runner))
                ran = replace(ran, probe_floor=bundle.network.probe_floor)
            scores = trials.score(Running(runner, ran), model)
            if min(scores).margin_db >= _HEADROOM_DB:
                break
        trials.require_sound(model, [score for score in scores if not score.passed])
        require_floors(scores)
        if quantiser and chosen:
            review = quantiser.review(chosen, bundle, runner, trials.open)
    bundle = bundle.with_network(bundle.network, files=bundle.manifest.files | files)
    return Built(bundle, worst_of_each_stage(scores), half_sums, review)


def _write_probe(
    draft: Path, builder: NetworkBuilder, network: Network, pixels: Arrays
) -> dict[str, str]:
    """Write the probe with PyTorch's answer, and any licence notice; return their hashes."""
    described, answer = builder.described, network.answer(pixels)
    outputs = {x.name: answer[x.name] for x in described.signature.outputs}
    if not all(np.isfinite(array).all() for array in outputs.values()):
        raise CheckpointError("these weights give NaN or infinity even in PyTorch")
    np.savez_compressed(draft / described.probe, allow_pickle=False, **pixels, **outputs)
    names = [described.probe]
    if network.notice:
        names.append(f"{described.file_prefix}{NOTICE_FILE}")
        write_atomically(draft / names[-1], network.notice.encode())
    return {name: sha256(draft / name) for name in names}
