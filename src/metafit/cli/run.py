"""metafit-run: try garments on people."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from metafit.cli.common import load_model, run_command, settings_of
from metafit.cli.run_clip import FOR_PHOTOS, asks_for_clip, run_clip, warn_of_clips
from metafit.cli.run_options import SUFFIXES, make_parser
from metafit.errors import InputError, MetafitError
from metafit.extras import needs_extra
from metafit.progress import counted, printable

if TYPE_CHECKING:
    from metafit.batch.outputs import Outputs
    from metafit.batch.run import Renderer, Report
    from metafit.datasets.pairs import Pairs

_CAUSES_SHOWN = 20
_FOR_PAIRS = (
    "mask",
    "pairs",
    "mode",
    "old_clothes",
    "annotations",
    "sheet",
    "save_stages",
    "format",
    "ray",
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = make_parser()
    args = parser.parse_args(argv)
    if asks_for_clip(args):
        for option in filter(vars(args).get, FOR_PHOTOS):
            parser.error(f"--{option.replace('_', '-')} is for photos, not for a clip")
        if not args.garment:
            parser.error("a clip needs --garment, and a bundle that dresses a person")
        return run_command(run_clip, args)
    if args.person and not (args.garment or args.dataroot) and _annotates(args.engine):
        for option in filter(vars(args).get, _FOR_PAIRS):
            parser.error(f"--{option.replace('_', '-')} is for bundles that dress a person")
        return run_command(_annotate, args)
    photos = args.person, args.garment
    if any(photos) if args.dataroot and args.pairs else args.dataroot or not all(photos):
        parser.error("give either --person and --garment, or --dataroot and --pairs")
    if args.skeleton:
        parser.error("--skeleton goes with a bundle of OpenPose")
    if args.mask and args.dataroot:
        parser.error("--mask goes with --garment; a dataroot has its own folder of masks")
    if args.workers and not args.ray:
        parser.error("--workers goes with --ray")
    if args.ray and args.device:
        parser.error("Ray hands out the GPUs; limit them with CUDA_VISIBLE_DEVICES, not --device")
    return run_command(_run, args)


def _annotates(engine: Path) -> bool:
    from metafit.bundle import Bundle
    from metafit.pipelines.table import dresses

    with suppress(MetafitError, OSError):
        return not dresses(Bundle.described(engine))
    return engine.is_dir()  # a damaged bundle, which the run will report


def _annotate(args: argparse.Namespace) -> int:
    from metafit.batch.annotating import annotate, targets
    from metafit.bundle import Bundle
    from metafit.pipelines.annotators import Annotator
    from metafit.pipelines.table import pipeline_for

    bundle = Bundle.described(args.engine)
    wanted = targets(pipeline_for(bundle), args.person, args.output, skeleton=args.skeleton)
    with load_model(args, Annotator) as model:
        written, failures = annotate(model, wanted, resume=not args.force)
    _warn_of_stale(Path(args.output).parent if wanted.named else Path(args.output))
    for cause in failures:
        print(f"error: {printable(cause)}", file=sys.stderr)
    if not args.quiet and (kept := len(wanted.files) - written - len(failures)) + written:
        note = f", kept {kept} that are up to date" if kept else ""
        print(f"wrote the {bundle.job} of {counted(written, 'photo')} to {args.output}{note}")
    return int(bool(failures))


def _run(args: argparse.Namespace) -> int:
    from metafit.batch.run import run_batch, run_single
    from metafit.runtime.encodings import DEFAULT_CACHE_BYTES

    if args.ray:  # Its workers have another working folder.
        for option, path in vars(args).items():
            setattr(args, option, path.absolute() if isinstance(path, Path) else path)
    pairs, outputs = _pairs(args), _outputs(args)
    outputs.check(pairs)
    with ExitStack() as stack:
        if outputs.single:
            run_single(_renderer(args, stack), pairs, outputs)
            summary, finished, status = f"wrote {outputs.output}", 1, 0
        else:
            report = run_batch(
                _renderer(args, stack),
                pairs,
                outputs,
                resume=not args.force,
                cache_bytes=args.cache_mb * 10**6 if args.cache_mb else DEFAULT_CACHE_BYTES,
            )
            _warn_of_stale(outputs.output)
            _print_failures(report, len(pairs))
            kept = f", kept {report.kept} that are up to date" if report.kept else ""
            summary = f"wrote {counted(report.written, 'picture')} to {args.output}{kept}"
            finished, status = report.written + report.kept, int(bool(report.failures))
    if not args.quiet:
        print(summary)
        if outputs.sheet and finished:
            print(f"side by side: {outputs.sheet}")
    return status


def _pairs(args: argparse.Namespace) -> "Pairs":
    from metafit.bundle import Bundle
    from metafit.datasets.layouts import layouts_in, named_layout
    from metafit.datasets.pairs import crossed_pairs, listed_pairs
    from metafit.pipelines.table import pipeline_for

    if args.dataroot:
        layouts = layouts_in(args.dataroot, args.pairs)
        if (
            len(layouts) == 1
            and "labels" in pipeline_for(Bundle.described(args.engine)).helper_jobs
        ):
            args.annotations = args.annotations or layouts[0].annotations
        return listed_pairs(layouts, args.pairs)
    if not args.pairs:
        if args.person.is_dir():
            warn_of_clips(args.person)
        return crossed_pairs(args.person, args.garment, args.mask)
    return listed_pairs([named_layout(args.person, args.garment, args.mask)], args.pairs)


def _outputs(args: argparse.Namespace) -> "Outputs":
    from metafit.batch.outputs import Outputs
    from metafit.bundle import Bundle
    from metafit.images.encode import FORMATS
    from metafit.pipelines.settings import Settings
    from metafit.pipelines.table import pipeline_for

    output = Path(args.output).absolute() if args.ray else Path(args.output)
    pipeline = pipeline_for(Bundle.described(args.engine))

    many = args.pairs or args.person.is_dir() or args.garment.is_dir()
    is_folder = output.is_dir() or args.output.endswith(("/", os.sep)) or not output.suffix
    suffix, named_format = SUFFIXES[args.format or "png"], FORMATS.get(output.suffix.lower())
    if single := not many and not is_folder:
        if args.format and named_format != FORMATS[suffix]:
            raise InputError(f"--format {args.format} does not match the name {output}")
    elif named_format and not is_folder:
        raise InputError(f"a batch writes a picture for each pair; give -o a folder, not {output}")
    sheet = output.with_name(f"{output.stem}_sheet.png") if single else output / "sheet.png"
    return Outputs(
        output,
        single,
        suffix,
        sheet if args.sheet is True else args.sheet,
        args.save_stages,
        pipeline.stage_names if args.save_stages else (),
        [path for path in (args.person, args.garment, args.mask, args.pairs) if path],
        partial(pipeline.side_files, Settings(annotations=args.annotations)),
    )


def _renderer(args: argparse.Namespace, stack: ExitStack) -> "Renderer":
    from metafit.batch.run import local_renderer
    from metafit.bundle import Bundle
    from metafit.pipelines.tryon import TryOn

    if not args.ray:
        return local_renderer(stack.enter_context(load_model(args, TryOn)))
    with needs_extra("ray"):
        from metafit.batch.ray_render import ray_renderer
    TryOn.check_kind(bundle := Bundle.open(args.engine))
    return ray_renderer(
        bundle,
        settings_of(args, bundle),
        args.ray,
        backend=args.backend,
        threads=args.threads,
        workers=args.workers,
    )


def _warn_of_stale(folder: Path) -> None:
    if folder.is_dir() and (number := sum(e.name.endswith(".stale") for e in os.scandir(folder))):
        files = counted(number, "earlier file")
        print(f"{printable(folder)} has {files}, renamed *.stale", file=sys.stderr)


def _print_failures(report: "Report", total: int) -> None:
    if not report.failures:
        return
    for cause, pairs in Counter(report.failures.values()).most_common(_CAUSES_SHOWN):
        print(f"failed ({counted(pairs, 'pair')}): {printable(cause)}", file=sys.stderr)
    print(
        f"error: {len(report.failures)} of {counted(total, 'pair')} failed; "
        f"all are listed in {printable(report.failure_list)}",
        file=sys.stderr,
    )
