"""What each of metafit-export's commands calls and prints. Each imports only what it needs."""

import argparse
import io
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from metafit.building.options import BuildOptions, check_floor
from metafit.cli.common import open_session
from metafit.errors import AccuracyError, InputError, UnknownTrainingError
from metafit.extras import needs_extra
from metafit.files import to_json, write_atomically

if TYPE_CHECKING:
    from metafit.bundle.comparison import Score
    from metafit.evaluation.fidelity import Fidelity


@dataclass
class Verdict:
    """What `verify --json` writes: as much as was found before any failure."""

    passed: bool = False
    error: str | None = None
    measure: str | None = None
    """Of the probe, the mean and their floors."""
    probe: float | None = None
    probe_floor: float | None = None
    stages: "list[Score] | None" = None
    mean_floor: float | None = None
    photos: "Fidelity | None" = None


def build(args: argparse.Namespace) -> int:
    args.checkpoint = _weights(args)
    options = BuildOptions(**{name: getattr(args, name) for name in BuildOptions.__annotations__})
    with _exporting(args):
        from metafit.building.build import build_bundle
        from metafit.bundle.measures import measure_of
        from metafit.calibration.report import Sidecars
        from metafit.cli.figures import print_fp32_layers, print_report, print_scores
    with _suggesting_the_released(args):
        built = build_bundle(options)
    manifest, network = built.bundle.manifest, built.bundle.network
    print_scores(built.scores)
    if built.half_sums is not None:
        score = measure_of(network.signature.result).show(built.half_sums)
        print(f"probe, if TensorRT accumulates in FP16 (emulated): {score}")
    print_fp32_layers(network.fp32_layers)
    if built.review:
        print_report(built.review[0], Sidecars.beside(args.output))
    print(
        f"wrote {args.output}: {network.architecture}, {network.precision}, {manifest.backend}"
        + (f" for {manifest.gpu}" if manifest.gpu else "")
    )
    if not manifest.executed_at_build:
        print(
            "It could not run here: the figures are its graph's, emulated on the CPU. "
            "It will check itself when it is loaded."
        )
    return 0


def onnx(args: argparse.Namespace) -> int:
    weights = _weights(args)
    with _exporting(args):
        from metafit.building.onnx_file import export_onnx
        from metafit.cli.figures import print_fp32_layers
    with _suggesting_the_released(args):
        score, fp32_layers = export_onnx(
            weights,
            args.output,
            size=args.size,
            corners=args.corners,
            precision=args.precision,
            portable=args.portable,
            dynamic_batch=args.dynamic_batch,
            threads=args.threads,
        )
    print_fp32_layers(fp32_layers)
    print(f"wrote {args.output}: {args.precision}, {score} against PyTorch on the CPU")
    return 0


def verify(args: argparse.Namespace) -> int:
    verdict = Verdict()
    try:
        with redirect_stdout(io.StringIO()) if args.json == "-" else nullcontext():
            _verify(args, verdict)
        verdict.passed = True
    except BaseException as error:
        verdict.error = str(error) or type(error).__name__
        raise
    finally:  # or an earlier run's pass would stay in the file
        if args.json == "-":
            print(to_json(verdict).decode(), end="")
        elif args.json:
            write_atomically(Path(args.json), to_json(verdict))
    return 0


def _verify(args: argparse.Namespace, verdict: Verdict) -> None:
    from metafit.bundle.comparison import require_floors
    from metafit.bundle.measures import measure_of
    from metafit.runtime.session import Session

    weights = _weights(args)
    check_floor(args.min_psnr)
    if args.min_psnr and not args.pairs:
        raise InputError("--min-psnr is a mean over photos: give --dataroot and --pairs")
    with ExitStack() as stack:
        session = stack.enter_context(closing(open_session(args, args.bundle)))
        bundled, measure = session.network, measure_of(session.signature.result)
        verdict.measure, verdict.probe_floor = measure.key, bundled.probe_floor
        verdict.probe = session.probe_score
        others = {}
        for job in list(session.bundle.manifest.networks)[1:]:
            other = session.bundle.for_job(job)
            opened = Session.open(other, args.backend, device=args.device, threads=args.threads)
            others[job] = stack.enter_context(closing(opened))
        score, floor = map(measure.show, (session.probe_score, bundled.probe_floor))
        print(f"files intact; probe {score} against PyTorch (floor {floor})")
        if args.corners not in (None, bundled.corners):
            raise AccuracyError(
                f"{args.bundle} samples with {bundled.corners} corners, so its pictures are wrong "
                f"for these weights; build it again with --corners {args.corners}"
            )
        if not (weights or args.dataroot or args.pairs):
            return
        with _exporting(args):
            from metafit.cli.figures import print_fidelity, print_scores
            from metafit.evaluation.parity import mean_floor, verify_bundle
            from metafit.evaluation.samples import Photos, given_pairs
            from metafit.models.checkpoint import network_behind
            from metafit.pipelines.protocol import Helper
            from metafit.pipelines.settings import Settings
            from metafit.pipelines.table import pipeline_for_build
        helpers = {job: Helper(other.signature, other) for job, other in others.items()}
        kind = pipeline_for_build(session.bundle.job)
        pipeline = kind(session.signature, bundled.corners, Settings(), helpers)
        photos = Photos(given_pairs(args.dataroot, args.pairs), pipeline)
        network = network_behind(session.bundle, weights, "--checkpoint")
        verdict.stages, verdict.photos = verify_bundle(session, network, photos)
    print_scores(verdict.stages)
    if verdict.photos:
        print_fidelity(verdict.photos)
        verdict.mean_floor = least = args.min_psnr or mean_floor(bundled)
        if not (mean := verdict.photos.mean[measure.key]) >= least:
            which = f"this bundle's floor of {measure.show(least)}"
            which = f"--min-psnr {least:g}" if args.min_psnr else which
            raise AccuracyError(f"the mean is {measure.show(mean)}, under {which}")
    require_floors(verdict.stages)


def plugins(args: argparse.Namespace) -> int:
    from metafit.plugins.native import build_native_plugins

    build_native_plugins(args.output, args.tensorrt_root, sms=args.gpu, nvcc=args.nvcc)
    print(f"wrote {args.output}; give it to build with --native-plugins")
    return 0


def triton(args: argparse.Namespace) -> int:
    from metafit.bundle import Bundle
    from metafit.engines.triton import write_repository

    write_repository(Bundle.open(args.bundle), args.output)
    print(f"wrote {args.output}")
    return 0


@contextmanager
def _exporting(args: argparse.Namespace) -> Iterator[None]:
    """Wraps the imports of what needs PyTorch, and holds PyTorch to `--threads`."""
    with needs_extra("export"):
        import torch

        yield
    if args.threads:
        torch.set_num_threads(args.threads)


@contextmanager
def _suggesting_the_released(args: argparse.Namespace) -> Iterator[None]:
    try:
        yield
    except UnknownTrainingError as error:
        words = ["metafit-export", *args.typed, *error.released]  # The last of an option wins.
        line = f"For the released weights, saved again: {shlex.join(words)}"
        raise UnknownTrainingError(f"{error}\n{line}") from error


def _weights(args: argparse.Namespace) -> tuple[Path, ...]:
    halves = tuple(path for path in (args.warp, args.gen) if path)
    if len(halves) == 1 or (halves and args.checkpoint):
        raise InputError("give either a checkpoint folder, or both --warp and --gen")
    return (args.checkpoint,) if args.checkpoint else halves
