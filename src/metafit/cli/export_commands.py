"""What each of metafit-export's commands calls and prints. Each imports only what it needs."""

import argparse
import io
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from metafit import records
from metafit.building.options import BuildOptions, check_floor
from metafit.errors import AccuracyError, InputError, UnknownTrainingError
from metafit.extras import needs_extra
from metafit.files import write_atomically

if TYPE_CHECKING:
    from metafit.building.fidelity import Fidelity
    from metafit.building.parity import Score


@dataclass
class Verdict:
    """What `verify --json` writes: as much as was found before any failure."""

    passed: bool = False
    error: str | None = None
    probe_db: float | None = None
    probe_floor_db: float | None = None
    stages: "list[Score] | None" = None
    mean_floor_db: float | None = None
    photos: "Fidelity | None" = None


def build(args: argparse.Namespace) -> int:
    args.checkpoint = _weights(args)
    options = BuildOptions(**{name: getattr(args, name) for name in BuildOptions.__annotations__})
    with _exporting(args):
        from metafit.building.build import build_bundle
        from metafit.building.sidecars import Sidecars
        from metafit.cli.figures import print_fp32_layers, print_report, print_scores
    with _suggesting_the_released(args):
        built = build_bundle(options)
    manifest = built.bundle.manifest
    print_scores(built.scores)
    if built.half_sums_db is not None:
        print(f"probe, if TensorRT accumulates in FP16 (emulated): {built.half_sums_db:.1f} dB")
    print_fp32_layers(manifest.fp32_layers)
    if built.report:
        print_report(built.report, Sidecars.beside(args.output))
    print(
        f"wrote {args.output}: {manifest.architecture}, {manifest.precision}, {manifest.backend}"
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
    print(f"wrote {args.output}: {args.precision}, {score:.1f} dB against PyTorch on the CPU")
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
            print(records.to_json(verdict).decode(), end="")
        elif args.json:
            write_atomically(Path(args.json), records.to_json(verdict))
    return 0


def _verify(args: argparse.Namespace, verdict: Verdict) -> None:
    from metafit.runtime.tryon import TryOn

    weights = _weights(args)
    check_floor(args.min_psnr)
    if args.min_psnr and not args.pairs:
        raise InputError("--min-psnr is a mean over photos: give --dataroot and --pairs")
    with TryOn.load(
        args.bundle, backend=args.backend, device=args.device, threads=args.threads
    ) as model:
        manifest = model.bundle.manifest
        verdict.probe_db, verdict.probe_floor_db = model.probe_db, manifest.probe_floor_db
        print(
            f"files intact; probe {model.probe_db:.1f} dB against PyTorch "
            f"(floor {manifest.probe_floor_db:g} dB)"
        )
        if args.corners not in (None, manifest.corners):
            raise AccuracyError(
                f"{args.bundle} samples with {manifest.corners} corners, so its pictures are wrong "
                f"for these weights; build it again with --corners {args.corners}"
            )
        if not (weights or args.dataroot or args.pairs):
            return
        with _exporting(args):
            from metafit.building.parity import require_floor
            from metafit.building.reference import listed_pairs
            from metafit.building.verify import mean_floor, require_mean, verify_bundle
            from metafit.cli.figures import print_fidelity, print_scores
        pairs = listed_pairs(args.dataroot, args.pairs)
        verdict.stages, verdict.photos = verify_bundle(model, weights, pairs)
    print_scores(verdict.stages)
    if verdict.photos:
        print_fidelity(verdict.photos)
        verdict.mean_floor_db = args.min_psnr or mean_floor(manifest)
        require_mean(verdict.photos, verdict.mean_floor_db, asked=bool(args.min_psnr))
    require_floor(verdict.stages, manifest)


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
        words = ["metafit-export", *args.typed]
        words += ["--corners", "aligned"] if args.corners != "aligned" else []
        words += ["--size", "256x192"] if args.size != (256, 192) else []
        line = f"For the released weights, saved again: {shlex.join(words)}"
        raise UnknownTrainingError(f"{error}\n{line}") from error


def _weights(args: argparse.Namespace) -> tuple[Path, ...]:
    halves = tuple(path for path in (args.warp, args.gen) if path)
    if len(halves) == 1 or (halves and args.checkpoint):
        raise InputError("give either a checkpoint folder, or both --warp and --gen")
    return (args.checkpoint,) if args.checkpoint else halves
