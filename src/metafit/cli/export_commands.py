"""metafit-export's commands. Each imports only what it needs, so that `--help` is quick."""

import argparse
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from metafit.building.options import BuildOptions, check_floor
from metafit.cli import tables
from metafit.errors import InputError, MetafitError, UnknownTrainingError
from metafit.extras import needs_extra
from metafit.files import check_replaceable, to_json, write_atomically


def build(args: argparse.Namespace) -> int:
    options = _options(args)
    _import_torch(args)
    with needs_extra("export"):
        from metafit.building.build import build_bundle
    with _suggesting_the_released(args):
        tables.print_built(build_bundle(options))
    return 0


def onnx(args: argparse.Namespace) -> int:
    options = _options(args)
    _import_torch(args)
    with needs_extra("export"):
        from metafit.building.onnx_file import export_onnx
    with _suggesting_the_released(args):
        score, layers = export_onnx(
            options,
            portable=args.portable,
            dynamic_batch=args.dynamic_batch,
            all_outputs=args.all_outputs,
        )
    tables.print_fp32_layers(layers)
    shown = f"{score.value:.1f}{score.unit}"
    print(f"wrote {args.output}: {args.precision}, {shown} against PyTorch on the CPU")
    return 0


def verify(args: argparse.Namespace) -> int:
    from metafit.evaluation.verify import Verdict, verify

    if args.json not in (None, "-"):
        check_replaceable(Path(args.json), "report of verify", rb'\A\{\s*"passed":')
    verdict = Verdict()
    try:
        weights = _weights(args)
        check_floor(args.min_psnr)
        names = ["dataroot", "pairs", "person", "garment", "mask", "network", "corners"]
        names += ["min_psnr", "backend", "device", "threads"]
        if weights or args.network or args.pairs or args.person:
            _import_torch(args)
        verdict = verify(args.bundle, *weights, **{name: getattr(args, name) for name in names})
    except BaseException as error:
        verdict.error = str(error) or type(error).__name__
        raise
    finally:  # or an earlier run's pass would stay in the file
        if args.json == "-":
            print(to_json(verdict).decode(), end="")
        elif args.json:
            write_atomically(Path(args.json), to_json(verdict))
    if args.json != "-":
        tables.print_verdict(verdict)
    if not verdict.passed:
        raise MetafitError(verdict.error)
    return 0


def plugins(args: argparse.Namespace) -> int:
    from metafit.plugins.native import build_native_plugins

    build_native_plugins(args.output, args.tensorrt_root, sms=args.gpu, nvcc=args.nvcc)
    print(f"wrote {args.output}; give it to build with --native-plugins")
    return 0


def triton(args: argparse.Namespace) -> int:
    from metafit.bundle import Bundle
    from metafit.engines.triton import write_repository

    write_repository(Bundle.open(args.bundle), args.output, args.instances)
    print(f"wrote {args.output}")
    return 0


def _import_torch(args: argparse.Namespace) -> None:
    """Import PyTorch or name the extra that has it, and limit it to `--threads`."""
    with needs_extra("export"):
        import torch
    if args.threads:
        torch.set_num_threads(args.threads)


@contextmanager
def _suggesting_the_released(args: argparse.Namespace) -> Iterator[None]:
    try:
        yield
    except UnknownTrainingError as error:
        if not error.released:
            raise
        words = ["metafit-export", *args.typed, *error.released]
        line = f"For the released weights, saved again: {shlex.join(words)}"
        raise UnknownTrainingError(f"{error}\n{line}") from error


def _options(args: argparse.Namespace) -> BuildOptions:
    given = {name: x for name, x in vars(args).items() if name in BuildOptions.__annotations__}
    given["checkpoint"] = _weights(args)
    return BuildOptions(**given)


def _weights(args: argparse.Namespace) -> tuple[Path, ...]:
    halves = tuple(path for path in (args.warp, args.gen) if path)
    if len(halves) == 1 or (halves and args.checkpoint):
        raise InputError("give either a checkpoint folder, or both --warp and --gen")
    return (args.checkpoint,) if args.checkpoint else halves
