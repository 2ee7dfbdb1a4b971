"""The options of metafit-run."""

import argparse
from pathlib import Path

from metafit.cli.common import (
    Parser,
    add_annotations_option,
    add_common_options,
    add_engine_options,
    add_fit_option,
    positive,
)

SUFFIXES = {"png": ".png", "jpeg": ".jpg", "jpg": ".jpg", "webp": ".webp"}

_EXAMPLES = """examples:
  metafit-run --engine bundle --person me.jpg --garment shirt.jpg -o out.png
  metafit-run --engine bundle --person people/ --garment shirts/ -o results/ --sheet
  metafit-run --engine bundle --dataroot dataset/ --pairs pairs.txt -o results/
  metafit-run --engine bundle --person clip.mp4 --garment shirt.jpg -o out.mp4
  metafit-run --engine pasta --person me.jpg --garment model.jpg --mode lower -o out.png
  metafit-run --engine openpose --person people/ -o keypoints/"""


def make_parser() -> Parser:
    parser = Parser(
        prog="metafit-run",
        description="Try garments on people: one pair, all combinations, listed pairs, or a clip.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_engine_options(parser)
    add_fit_option(parser)
    add_annotations_option(parser)
    add_common_options(parser)

    add = parser.add_argument_group("photos").add_argument
    add("--person", type=Path, metavar="PATH", help="a photo, a folder of them, or a clip")
    add("--garment", type=Path, metavar="PATH", help="a photo, or a folder of them")
    add(
        "--mask", type=Path, metavar="PATH", help="the garment's mask, or a folder (default: found)"
    )
    add("--dataroot", type=Path, metavar="DIR", help="a data set, such as VITON or Dress Code")
    add(
        "--pairs",
        type=Path,
        metavar="FILE",
        help="a `person garment` line for each picture, naming photos in the folders",
    )

    add = parser.add_argument_group("results").add_argument
    add(
        "-o",
        "--output",
        required=True,
        metavar="PATH",
        help="a picture, a folder for many, or a clip",
    )
    add(
        "--sheet",
        type=Path,
        nargs="?",
        const=True,
        metavar="FILE",
        help="also write the photos and results side by side (default: beside the output)",
    )
    add(
        "--save-stages",
        type=Path,
        metavar="DIR",
        help="also write what the network was given, and its stages' results",
    )
    add("--skeleton", action="store_true", help="OpenPose: also draw the joints on the photo")
    add("--format", choices=list(SUFFIXES), help="of a folder's pictures (default: png)")
    add("--force", action="store_true", help="render again what is already up to date")

    add = parser.add_argument_group("large runs").add_argument
    add(
        "--cache-mb", type=positive, metavar="N", help="memory for reusing encodings (default: 250)"
    )
    add(
        "--ray",
        nargs="?",
        const="local",
        metavar="ADDRESS",
        help="run on a Ray cluster (default: start one on this machine)",
    )
    add("--workers", type=positive, metavar="N", help="with --ray (default: as many as fit)")
    return parser
