"""metafit-export: from a checkpoint to something that can be deployed."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from metafit.building.options import (
    DEFAULT_QUANTISED_DB,
    DEFAULT_RANGE_METHOD,
    DEFAULT_SIZE,
    BuildOptions,
    RangeMethod,
    check_floor,
)
from metafit.cli.common import Parser, add_common_options, add_device_options, positive, run_command
from metafit.errors import InputError
from metafit.extras import needs_extra
from metafit.manifest import BackendName, Precision, TargetName


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    return run_command(args.command, args)


def _parser() -> Parser:
    parser = Parser(prog="metafit-export", description="Turn a PF-AFN checkpoint into a bundle.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    build = commands.add_parser("build", help="build a bundle and compare it with PyTorch")
    build.set_defaults(command=_build)
    _add_network(build)
    build.add_argument("-o", "--output", type=Path, required=True, metavar="BUNDLE")
    build.add_argument(
        "--target", choices=get_args(TargetName), default="auto", help="default: the best one here"
    )
    build.add_argument(
        "--backend", choices=get_args(BackendName), help="default: the target's best installed"
    )
    build.add_argument(
        "--precision", choices=get_args(Precision), help="default: fp16 on a GPU, fp32 on a CPU"
    )
    build.add_argument("--max-batch", type=positive, default=1, metavar="N", help="default: 1")
    build.add_argument("--device", type=int, default=0, metavar="N", help="GPU index (default: 0)")
    build.add_argument("--gpu", metavar="SM", help="TensorRT-RTX: build for this GPU, as in sm_89")
    build.add_argument(
        "--native-plugins", type=Path, metavar="FILE", help="embed the library made by `plugins`"
    )
    _add_photos(build, "photos to calibrate and verify on")
    build.add_argument(
        "--min-psnr",
        type=float,
        metavar="DB",
        help=f"fail below this (default: by precision; {DEFAULT_QUANTISED_DB:g} for int8 and fp8)",
    )
    build.add_argument(
        "--range-method",
        choices=get_args(RangeMethod),
        help=f"how int8 ranges are chosen (default: {DEFAULT_RANGE_METHOD})",
    )
    build.add_argument(
        "--ranges", type=Path, metavar="FILE", help="reuse or keep activation ranges in this file"
    )

    onnx = commands.add_parser("onnx", help="write the whole pipeline as one ONNX file")
    onnx.set_defaults(command=_onnx)
    _add_network(onnx)
    onnx.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    onnx.add_argument("--precision", choices=get_args(Precision), default="fp32")
    onnx.add_argument("--portable", action="store_true", help="standard ops only, no custom node")
    onnx.add_argument("--dynamic-batch", action="store_true", help="take any number of pairs")

    verify = commands.add_parser("verify", help="check a bundle on this machine")
    verify.set_defaults(command=_verify)
    verify.add_argument("bundle", type=Path, metavar="BUNDLE")
    verify.add_argument("--checkpoint", type=Path, help="also compare each stage with PyTorch")
    _add_halves(verify)
    _add_photos(verify, "photos to compare on")
    verify.add_argument("--min-psnr", type=float, metavar="DB", help="fail below this mean")
    add_device_options(verify)

    for command in commands.choices.values():
        add_common_options(command)
    return parser


def _add_network(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        nargs="?",
        type=Path,
        metavar="CHECKPOINT",
        help="a folder of weights (default: the built-in demonstration model)",
    )
    _add_halves(parser)
    parser.add_argument(
        "--size", type=_size, default=DEFAULT_SIZE, metavar="HxW", help="default: 256x192"
    )


def _add_halves(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--warp", type=Path, metavar="FILE", help="the warp network's weights")
    parser.add_argument("--gen", type=Path, metavar="FILE", help="the generator's weights")


def _add_photos(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--dataroot", type=Path, metavar="DIR", help=purpose)
    parser.add_argument("--pairs", type=Path, metavar="FILE", help="lines of `person garment`")


def _size(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(\d+)[xX×](\d+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not HEIGHTxWIDTH, as in 256x192")
    return int(found[1]), int(found[2])


def _weights(args: argparse.Namespace) -> tuple[Path, ...]:
    halves = tuple(path for path in (args.warp, args.gen) if path)
    if len(halves) == 1 or (halves and args.checkpoint):
        raise InputError("give either a checkpoint folder, or both --warp and --gen")
    return (args.checkpoint,) if args.checkpoint else halves


def _build(args: argparse.Namespace) -> int:
    args.checkpoint = _weights(args)
    options = BuildOptions(**{name: getattr(args, name) for name in BuildOptions.__annotations__})
    with needs_extra("export"):
        from metafit.building.build import build_bundle
        from metafit.building.sidecars import Sidecars
        from metafit.cli.figures import print_report, print_scores
    built = build_bundle(options)
    manifest = built.bundle.manifest
    print_scores(built.scores)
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


def _onnx(args: argparse.Namespace) -> int:
    weights = _weights(args)
    with needs_extra("export"):
        from metafit.building.onnx_file import export_onnx
    score = export_onnx(
        weights,
        args.output,
        size=args.size,
        precision=args.precision,
        portable=args.portable,
        dynamic_batch=args.dynamic_batch,
    )
    print(f"wrote {args.output}: {args.precision}, {score:.1f} dB against PyTorch on the CPU")
    return 0


def _verify(args: argparse.Namespace) -> int:
    from metafit.runtime.tryon import TryOn

    weights = _weights(args)
    check_floor(args.min_psnr)
    if args.min_psnr and not args.pairs:
        raise InputError("--min-psnr is a mean over photos: give --dataroot and --pairs")
    with TryOn.load(
        args.bundle, backend=args.backend, device=args.device, threads=args.threads
    ) as model:
        floor = model.bundle.manifest.probe_floor_db
        print(f"files intact; probe {model.probe_db:.1f} dB against PyTorch (floor {floor:g} dB)")
        if weights or args.dataroot or args.pairs:
            with needs_extra("export"):
                from metafit.building.parity import require_floor
                from metafit.building.reference import listed_pairs
                from metafit.building.verify import require_mean, verify
                from metafit.cli.figures import print_fidelity, print_scores
            scores, fidelity = verify(model, weights, listed_pairs(args.dataroot, args.pairs))
            print_scores(scores)
            if fidelity:
                print_fidelity(fidelity)
                require_mean(fidelity, args.min_psnr or 0)
            require_floor(scores, model.bundle.manifest)
    return 0
