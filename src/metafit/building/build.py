"""`metafit-export build`: the order of its steps."""

import dataclasses
import gc
import importlib.metadata
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from metafit import __version__
from metafit.backends import BACKENDS, QUANTISED, Precision
from metafit.batch.pairs import Pair
from metafit.building.builder import HalfTrial, NetworkBuilder
from metafit.building.options import DEFAULT_RANGE_METHOD, BuildOptions
from metafit.building.parity import Score, compare_stages, require_floor, stage_samples
from metafit.bundle import MANIFEST_FILE, PROBE_FILE, Bundle
from metafit.bundle.manifest import FORMAT_VERSION, BundledNetwork, Manifest
from metafit.bundle.measures import PSNR, measure_of, probed
from metafit.bundle.signature import Size
from metafit.calibration.half import fit_into_half
from metafit.calibration.photos import given_pairs
from metafit.calibration.quantiser import Quantiser
from metafit.calibration.report import QuantisationReport, Sidecars, write_report
from metafit.engines.targets import Compiler, choose_backend, open_compiler
from metafit.errors import CheckpointError, InputError
from metafit.export.pipeline import optimised
from metafit.export.trace import trace
from metafit.files import replacing_folder, to_json, write_atomically
from metafit.models.checkpoint import Checkpoint, load_for_export
from metafit.models.network import Network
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

    `companions` are further networks for its pipeline. They stay in floating point.
    """
    backend = choose_backend(options.target, options.backend, options.precision)
    usual = BACKENDS[backend].float_precision
    precision = options.precision or usual
    if (precision, usual) == ("fp16", "fp32"):
        log.warning("a CPU only emulates FP16: this bundle shows its rounding, but is no faster")
    pairs = given_pairs(options.dataroot, options.pairs)
    with open_compiler(
        backend,
        gpu=options.gpu,
        device=options.device,
        precision=precision,
        max_batch=options.max_batch,
        native_plugins=options.native_plugins,
    ) as compiler:
        checkpoint, size = load_for_export(options.checkpoint, options.corners, options.size)
        stages = [cut.stage for cut in checkpoint.network.signature(size).cuts]
        check_replaceable(options.output, stages)
        versions = {name: importlib.metadata.version(name) for name in ("torch", "onnx")}
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            backend=backend,
            gpu=compiler.gpu if compiler else None,
            native_plugins=options.native_plugins is not None,
            executed_at_build=True,
            rebuild_command=options.command(backend, precision),
            libraries={"metafit": __version__, **versions}
            | (compiler.libraries if compiler else {}),
            files={},
            networks={},
        )
        with replacing_folder(options.output) as draft:
            built = []
            in_float = dataclasses.replace(options, min_psnr=None)
            for each, its_size, its_precision, its_options, photos in (
                (checkpoint, size, precision, options, pairs),
                *((c, c.training.size, usual, in_float, []) for c in companions),
            ):
                builder = _builder(its_options, manifest, compiler, each, its_size, its_precision)
                built.append(_add_network(its_options, builder, each.network, photos, draft))
                manifest = built[-1].bundle.manifest
            write_atomically(draft / MANIFEST_FILE, to_json(manifest))
            check_replaceable(options.output, stages)  # again: minutes may have passed
    bundle, sidecars = (
        Bundle(options.output, manifest, built[0].bundle.job),
        Sidecars.beside(options.output),
    )
    if built[0].review:
        report, sheet = built[0].review
        write_report(
            sidecars, dataclasses.replace(report, bundle_fingerprint=bundle.fingerprint), sheet
        )
    else:
        sidecars.remove_report()
    return dataclasses.replace(built[0], bundle=bundle)


def check_replaceable(folder: Path, stages: Sequence[str]) -> None:
    """A build replaces its output whole, so that must be nothing, empty, or just a bundle."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file; a bundle is a folder")
    names, own = {entry.name for entry in folder.iterdir()}, {".DS_Store"}
    manifest = (folder / MANIFEST_FILE).read_bytes() if MANIFEST_FILE in names else b""
    if PROBE_FILE in names or b'"checkpoint_sha256"' in manifest:
        own |= {
            MANIFEST_FILE,
            PROBE_FILE,
            *(s + end for s in stages for end in (".onnx", ".engine")),
        }
        with suppress(ValueError, LookupError, TypeError):  # a damaged bundle is rebuilt too
            own |= set(json.loads(manifest)["files"])
    if foreign := names - own:
        raise InputError(
            f"{folder} holds {min(foreign)}, which is not part of a bundle and would be lost; "
            "move it, or choose another -o"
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
    if not np.isfinite(answer[signature.result.name]).all():
        raise CheckpointError("these weights give NaN or infinity even in PyTorch")
    if options.min_psnr and measure is not PSNR:
        raise InputError(f"--min-psnr is for pictures; {network.architecture} gives labels")
    described = BundledNetwork(
        architecture=network.architecture,
        checkpoint_sha256=checkpoint.sha256,
        corners=network.corners,
        precision=precision,
        max_batch=options.max_batch,
        signature=signature,
        stages=(),
        probe=f"{network.job}_{PROBE_FILE}" if manifest.networks else PROBE_FILE,
        probe_floor=options.min_psnr or measure.floors[precision],
    )
    probe = {**pixels, **{name: answer[name] for name in probed(signature)}}
    devices = options.device, options.threads
    return NetworkBuilder(manifest, network.job, described, probe, compiler, *devices)


def _add_network(
    options: BuildOptions,
    builder: NetworkBuilder,
    network: Network,
    pairs: Sequence[Pair],
    draft: Path,
) -> Built:
    described, backend = builder.described, builder.manifest.backend
    samples, quantiser = stage_samples(network, described, pairs), None
    if described.precision in QUANTISED:
        quantiser = Quantiser(
            network,
            described,
            backend,
            pairs,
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
        require_floor(scores, described.precision)
        bundle = bundle.with_network(bundled, executed_at_build=executed)
        review = (
            quantiser.review(chosen, bundle, runner, open_trial) if quantiser and chosen else None
        )
    return Built(bundle, scores, half_sums, review)
