"""metafit-export: from a checkpoint to something that can be deployed."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from metafit.building.options import DEFAULT_SIZE, BuildOptions
from metafit.cli.common import Parser, add_common_options, add_device_options, positive, run_command
from metafit.errors import InputError
from metafit.extras import needs_extra
from metafit.manifest import BackendName, Precision, TargetName

if TYPE_CHECKING:
    from metafit.building.parity import Score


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
        "--min-psnr", type=float, metavar="DB", help="fail below this (default: by precision)"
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
    fields = {name: getattr(args, name) for name in BuildOptions.__dataclass_fields__}
    options = BuildOptions(**fields | {"checkpoint": _weights(args)})
    with needs_extra("export"):
        from metafit.building.build import build_bundle
    built = build_bundle(options)
    manifest = built.bundle.manifest
    _print_scores(built.scores)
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
    with TryOn.load(
        args.bundle, backend=args.backend, device=args.device, threads=args.threads
    ) as model:
        floor = model.bundle.manifest.probe_floor_db
        print(f"files intact; probe {model.probe_db:.1f} dB against PyTorch (floor {floor:g} dB)")
        if weights or args.dataroot or args.pairs:
            with needs_extra("export"):
                from metafit.building.parity import require_floor
                from metafit.building.reference import listed_pairs
                from metafit.building.verify import verify
            scores = verify(model, weights, listed_pairs(args.dataroot, args.pairs))
            _print_scores(scores)
            require_floor(scores, model.bundle.manifest)
    return 0


def _print_scores(scores: "Sequence[Score]") -> None:
    print("stage     PSNR against PyTorch  worst tensor")
    for score in scores:
        print(f"{score.stage:<9} {score.db:>17.1f} dB  {score.tensor}")
