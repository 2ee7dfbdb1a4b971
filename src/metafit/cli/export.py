"""metafit-export: from a checkpoint to something that can be deployed."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from metafit.backends import BackendName, Precision, TargetName
from metafit.building.options import (
    DEFAULT_RANGE_METHOD,
    RangeMethod,
)
from metafit.bundle.signature import Corners
from metafit.cli import export_commands
from metafit.cli.common import Parser, add_common_options, add_device_options, positive, run_command


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    args.typed = sys.argv[1:] if argv is None else list(argv)
    return run_command(args.command, args)


def _parser() -> Parser:
    parser = Parser(prog="metafit-export", description="Turn a checkpoint into a bundle.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    _build(commands.add_parser("build", help="build a bundle and compare it with PyTorch"))
    _onnx(commands.add_parser("onnx", help="write the whole pipeline as one ONNX file"))
    _verify(commands.add_parser("verify", help="check a bundle on this machine"))
    _plugins(commands.add_parser("plugins", help="compile the C++ plugins, for use without Python"))
    _triton(commands.add_parser("triton", help="lay a bundle out as a Triton model repository"))
    for command in commands.choices.values():
        add_common_options(command)
    return parser


def _build(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=export_commands.build)
    _add_network(parser)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="BUNDLE")
    parser.add_argument(
        "--target", choices=get_args(TargetName), default="auto", help="default: the best one here"
    )
    parser.add_argument(
        "--backend", choices=get_args(BackendName), help="default: the target's best installed"
    )
    parser.add_argument(
        "--precision", choices=get_args(Precision), help="default: fp16 on a GPU, fp32 on a CPU"
    )
    parser.add_argument("--max-batch", type=positive, default=1, metavar="N", help="default: 1")
    parser.add_argument("--device", type=int, default=0, metavar="N", help="GPU index (default: 0)")
    parser.add_argument("--gpu", metavar="SM", help="TensorRT-RTX: build for this GPU, as in sm_89")
    parser.add_argument(
        "--native-plugins", type=Path, metavar="FILE", help="embed the library made by `plugins`"
    )
    parser.add_argument(
        "--pose",
        type=lambda text: text if text == "none" else Path(text),
        default=os.environ.get("METAFIT_POSE") or None,
        metavar="FILE|none",
        help="mediapipe's wheel, for the networks that find a person (default: download it once); "
        "for PASTA-GAN++, OpenPose's weights",
    )
    parser.add_argument(
        "--parser", type=Path, metavar="FILE", help="for PASTA-GAN++: Graphonomy's weights"
    )
    _add_photos(parser, "photos to calibrate and verify on")
    parser.add_argument(
        "--min-psnr",
        type=float,
        metavar="DB",
        help="fail below this (default: by precision; 40 for int8 and fp8)",
    )
    parser.add_argument(
        "--range-method",
        choices=get_args(RangeMethod),
        help=f"how int8 ranges are chosen (default: {DEFAULT_RANGE_METHOD})",
    )
    parser.add_argument(
        "--ranges", type=Path, metavar="FILE", help="reuse or keep activation ranges in this file"
    )


def _onnx(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=export_commands.onnx)
    _add_network(parser)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    parser.add_argument("--precision", choices=get_args(Precision), default="fp32")
    parser.add_argument("--portable", action="store_true", help="standard ops only, no custom node")
    parser.add_argument("--dynamic-batch", action="store_true", help="take any number of pairs")
    parser.add_argument(
        "--all-outputs", action="store_true", help="give the flow and the masks beside the picture"
    )


def _verify(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=export_commands.verify)
    parser.add_argument("bundle", type=Path, metavar="BUNDLE")
    parser.add_argument("--checkpoint", type=Path, help="also compare each stage with PyTorch")
    _add_weights(parser)
    _add_photos(parser, "photos to compare on")
    _add_corners(parser, "fail unless the bundle samples this way")
    parser.add_argument(
        "--min-psnr", type=float, metavar="DB", help="the lowest mean (default: the bundle's floor)"
    )
    parser.add_argument("--json", metavar="FILE", help="also write the figures; - prints only them")
    add_device_options(parser)


def _plugins(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=export_commands.plugins)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    parser.add_argument(
        "--tensorrt-root",
        type=Path,
        default=os.environ.get("TENSORRT_ROOT") or "/usr",
        metavar="DIR",
        help="where TensorRT's include/ is (default: $TENSORRT_ROOT, or /usr)",
    )
    parser.add_argument(
        "--gpu",
        type=_sm,
        nargs="+",
        action="extend",
        default=[],
        metavar="SM",
        help="as in sm_86 (default: all the usual ones)",
    )
    parser.add_argument("--nvcc", default="nvcc", metavar="FILE", help="default: the one on PATH")


def _triton(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=export_commands.triton)
    parser.add_argument("bundle", type=Path, metavar="BUNDLE")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="REPO")
    parser.add_argument(
        "--instances",
        type=positive,
        metavar="N",
        help="processes of the model for photos, on each GPU (default: 4, or 1 on a CPU)",
    )


def _add_network(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        nargs="?",
        type=Path,
        metavar="CHECKPOINT",
        help="a file or folder of weights (default: the built-in demonstration model)",
    )
    _add_weights(parser)
    parser.add_argument(
        "--size",
        type=_size,
        metavar="HxW",
        help="the size that the weights were trained at; for OpenPose and Graphonomy, the photos'",
    )
    _add_corners(parser, "how the weights were trained to sample; asked for where needed")
    parser.add_argument(
        "--allow-changed-source",
        action="store_true",
        help="PASTA-GAN++: accept a snapshot whose source is not the published code",
    )
    parser.add_argument(
        "--threads", type=positive, metavar="N", help="CPU threads (default: all that it may use)"
    )


def _add_corners(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("--corners", choices=get_args(Corners), help=meaning)


def _add_weights(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--warp", type=Path, metavar="FILE", help="the warp network's weights")
    parser.add_argument("--gen", type=Path, metavar="FILE", help="the generator's weights")
    parser.add_argument(
        "--network",
        metavar="MODULE:CLASS",
        help="import your own class for the weights, looking in the current folder first",
    )


def _add_photos(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--dataroot", type=Path, metavar="DIR", help=purpose)
    parser.add_argument("--pairs", type=Path, metavar="FILE", help="lines of `person garment`")
    parser.add_argument("--person", type=Path, metavar="DIR", help="or a folder of people")
    parser.add_argument("--garment", type=Path, metavar="DIR", help="with one of garments")
    parser.add_argument("--mask", type=Path, metavar="DIR", help="their masks, if not beside them")


def _size(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(\d+)[xX×](\d+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not HEIGHTxWIDTH, as in 256x192")
    return int(found[1]), int(found[2])


def _sm(text: str) -> int:
    if not (found := re.fullmatch(r"(?:sm_?)?(\d\d?)\.?(\d)", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a compute capability, as in sm_86")
    return int(found[1] + found[2])
