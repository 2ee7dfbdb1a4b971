"""metafit-run with a video file as the person."""

import argparse
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from metafit.cli.common import settings_of
from metafit.errors import InputError
from metafit.progress import counted, printable

if TYPE_CHECKING:
    from metafit.pipelines.tryon import TryOn

log = logging.getLogger(__name__)

FOR_PHOTOS = ("dataroot", "pairs", "sheet", "save_stages", "skeleton", "format", "ray", "workers")
_SUFFIXES = {".mp4", ".m4v", ".mov", ".3gp", ".webm", ".mkv", ".avi", ".ts", ".mts", ".m2ts"}


def asks_for_clip(args: argparse.Namespace) -> bool:
    """Tell whether the person, or else the result, is named as a video file."""
    return bool(args.person) and (_is_clip(args.person) or _is_clip(Path(args.output)))


def run_clip(args: argparse.Namespace) -> int:
    """Dress the person in a clip, and say which frames were left undressed."""
    from metafit.datasets.pairs import garments_with_masks
    from metafit.video import dress_clip
    from metafit.video.clip import Clip
    from metafit.video.dressing import check_output

    for folder in filter(Path.is_dir, (args.person, args.garment)):
        raise InputError(f"video needs one clip and one garment's photo; {folder} is a folder")
    [(garment, mask)] = garments_with_masks(args.garment, args.mask)
    clip = Clip.survey(args.person)  # Both checks come before the model, which loads slowly.
    check_output(output := Path(args.output), args.person, garment, mask)
    with _load(args) as model:
        report = dress_clip(model, clip, garment, output, mask)
    for cause in report.undressed:
        frames = f"{counted(cause.frames, 'frame')}, first at {cause.first_seconds:.1f} s"
        print(f"undressed ({frames}): {printable(cause.message)}", file=sys.stderr)
    if not args.quiet:
        left = sum(cause.frames for cause in report.undressed)
        print(f"wrote {output}: {counted(report.frames, 'frame')}, {left} left undressed")
    return 0


def warn_of_clips(people: Path) -> None:
    """Say that a run leaves out the clips in a folder of people."""
    names = sorted(path.name for path in people.iterdir() if _is_clip(path) and path.name[0] != ".")
    if names:
        message = "skipping %s in %s, such as %s; give --person one clip at a time"
        log.warning(message, counted(len(names), "clip"), people, printable(names[0]))


def _load(args: argparse.Namespace) -> "TryOn":
    """Load the model, but first refuse a bundle that cannot dress a video."""
    from metafit.bundle import Bundle
    from metafit.pipelines.streams.stream import require_streamable
    from metafit.pipelines.tryon import TryOn

    bundle = Bundle.open(args.engine)
    require_streamable(bundle, settings := settings_of(args, bundle))
    return TryOn.open(bundle, settings, args.backend, args.device, args.threads)


def _is_clip(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.is_dir()
