"""metafit-bench: how fast a bundle is, and how several compare."""

import argparse
import dataclasses
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from metafit.cli.common import (
    Parser,
    add_annotations_option,
    add_common_options,
    add_device_options,
    add_fit_option,
    load_model,
    open_session,
    positive,
    run_command,
)
from metafit.errors import InputError
from metafit.extras import needs_extra
from metafit.files import check_replaceable, to_json, write_atomically

if TYPE_CHECKING:
    from metafit.bench.benchmark import Benchmark
    from metafit.bench.compare import Comparison
    from metafit.bench.steps import StepBenchmark
    from metafit.bench.timing import Latency
    from metafit.bundle.measures import Measure
    from metafit.datasets.pairs import Pair
    from metafit.runtime.session import Session

_DESCRIPTION = "Check a bundle and time it, or compare several in speed, size, memory and quality."


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="metafit-bench", description=_DESCRIPTION)
    parser.add_argument(
        "--engine",
        dest="engines",
        type=Path,
        nargs="+",
        action="extend",
        required=True,
        metavar="BUNDLE",
        help="made by metafit-export build; several are timed in turns, and put in one table",
    )
    add_device_options(parser)
    parser.add_argument("--batch", type=positive, default=1, metavar="N", help="default: 1")
    parser.add_argument(
        "--reuse",
        choices=["none", "garment", "person", "both"],
        default="none",
        help="which encodings are already in hand (default: none)",
    )
    parser.add_argument("--runs", type=positive, metavar="N", help="default: 20, or 10 seconds")
    parser.add_argument("--json", metavar="FILE", help="also write the figures; - prints only them")
    parser.add_argument(
        "--compare",
        nargs="*",
        type=Path,
        metavar="CHECKPOINT",
        help="time PyTorch and plain exports too: a file, a folder, or the two halves",
    )
    parser.add_argument(
        "--network",
        metavar="MODULE:CLASS",
        help="with --compare: your own class that the checkpoint belongs to",
    )
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="a .png or .svg of the comparison"
    )
    parser.add_argument(
        "--photos",
        nargs="+",
        type=Path,
        metavar="PHOTO",
        help="time each step from these files, the person's and any garment's, to the result",
    )
    _add_quality_options(parser)
    add_fit_option(parser)
    add_annotations_option(parser)
    add_common_options(parser)
    return run_command(_bench, parser.parse_args(argv))


def _add_quality_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("quality, against photos of people in their own garments")
    group.add_argument("--dataroot", type=Path, metavar="DIR", help="a data set, such as VITON")
    for option, held in (("person", "people"), ("garment", "garments"), ("mask", "their masks")):
        group.add_argument(f"--{option}", type=Path, metavar="DIR", help=f"or a folder of {held}")
    group.add_argument("--pairs", type=Path, metavar="FILE", help="lines of `person garment`")
    group.add_argument(
        "--sheet", type=Path, metavar="FILE", help="a .png of the pairs that differ most"
    )
    group.add_argument("--no-lpips", action="store_true", help="skip LPIPS and its download")


def _check_outputs(args: argparse.Namespace) -> None:
    """Refuse, before any long work, to write where something would be lost."""
    if args.chart and args.chart.suffix not in (".png", ".svg"):
        raise InputError("--chart takes a .png or .svg file")
    if args.sheet and (args.sheet.suffix != ".png" or not args.pairs):
        raise InputError("--sheet takes a .png file, and goes with --pairs")
    report = None if args.json in (None, "-") else Path(args.json)
    files = [path.resolve() for path in (report, args.chart, args.sheet) if path]
    if len(set(files)) < len(files):
        raise InputError("--json, --chart and --sheet each need a file of their own")
    if report:
        check_replaceable(report, "report of metafit-bench", rb'\A\{\s*"setting":')
    for kind in ("chart", "sheet"):
        if path := getattr(args, kind):
            check_replaceable(path, kind, f"metafit-bench {kind}".encode())


def _bench(args: argparse.Namespace) -> int:
    _check_outputs(args)
    if args.network and args.compare is None:
        raise InputError("--network goes with --compare")
    args.engine, *others = args.engines
    if others or args.dataroot or args.pairs or args.person or args.garment or args.mask:
        return _in_one_table(args)
    if args.chart and args.compare is None:
        raise InputError("--chart goes with --compare, or with several bundles")
    if args.compare is not None and (len(args.compare) > 2 or args.reuse != "none"):
        raise InputError("--compare takes one checkpoint, and times with and without --reuse")
    from metafit.bundle.measures import measure_of

    result: Benchmark | Comparison | StepBenchmark
    if args.photos:
        result, table = _from_photos(args)
        figures = to_json(result)
    else:
        with closing(open_session(args, args.engine, _compared_job(args))) as session:
            measure, timed = (
                measure_of(session.signature.result),
                _alone if args.compare is None else _beside_peers,
            )
            result, table = timed(args, session, measure)
        figures = to_json(dataclasses.asdict(result, dict_factory=partial(_named, measure)))
    _report(args, result.setting, table, figures)
    return 0


def _report(
    args: argparse.Namespace, setting: dict[str, str], table: list[str], figures: bytes
) -> None:
    if args.json == "-":
        print(figures.decode(), end="")
        return
    print(", ".join(f"{name}: {value}" for name, value in setting.items()), end="\n\n")
    print("\n".join(table), flush=True)
    if args.json:
        write_atomically(Path(args.json), figures)


def _in_one_table(args: argparse.Namespace) -> int:
    from metafit.bench.footprint import RunOptions
    from metafit.bench.table import compare_bundles
    from metafit.bench.table_sheet import draw_sheet
    from metafit.cli.bundle_table import table_lines
    from metafit.pipelines.settings import Settings

    if args.compare is not None or args.photos:
        raise InputError("--compare and --photos take one bundle, and no pairs")
    if args.chart:
        with needs_extra("bench"):
            from metafit.bench.table_chart import draw_chart
    table, shown = compare_bundles(
        args.engines,
        _given_pairs(args),
        Settings(args.fit, args.max_side, args.mode, args.annotations, args.old_clothes),
        RunOptions(args.backend, args.device, args.threads, args.batch, args.reuse),
        runs=args.runs,
        lpips=not args.no_lpips,
    )
    _report(args, table.setting, table_lines(table), to_json(table))
    if args.chart:
        write_atomically(args.chart, draw_chart(table, args.chart.suffix[1:]))
    if args.sheet:
        write_atomically(args.sheet, draw_sheet([row.name for row in table.rows], shown))
    return 0


def _given_pairs(args: argparse.Namespace) -> "list[Pair]":
    """List the pairs to score, and take a data set's own annotations as `metafit-run` does."""
    from metafit.bundle import Bundle
    from metafit.datasets.layouts import layouts_in
    from metafit.datasets.pairs import given_pairs
    from metafit.pipelines.table import pipeline_for_build

    if (args.person or args.garment) and not args.pairs:
        raise InputError("give --pairs too, to say which garment each person wears")
    pipeline = pipeline_for_build(Bundle.described(args.engine).job)
    photos = args.dataroot, args.pairs, args.person, args.garment, args.mask
    pairs = given_pairs(*photos, modes=pipeline.modes)
    if args.dataroot and "labels" in pipeline.helper_jobs:
        first, *others = layouts_in(args.dataroot, args.pairs)
        args.annotations = args.annotations or (None if others else first.annotations)
    return pairs


def _named(measure: "Measure", fields: list[tuple[str, object]]) -> dict[str, object]:
    """Make a JSON object in which a score goes by its measure's name, such as `psnr_db`."""
    return {measure.key if name == "score" else name: value for name, value in fields}


def _compared_job(args: argparse.Namespace) -> str | None:
    """Of a bundle's several networks, pick the one whose checkpoint `--compare` names."""
    from metafit.bundle import Bundle

    if not args.compare or len(Bundle.described(args.engine).manifest.networks) == 1:
        return None
    with needs_extra("export"):
        from metafit.models.checkpoint import job_of
    return job_of(args.compare, args.network)


def _from_photos(args: argparse.Namespace) -> "tuple[StepBenchmark, list[str]]":
    from metafit.bench.steps import NETWORK, benchmark_steps
    from metafit.bundle import Bundle
    from metafit.pipelines.model import Model
    from metafit.pipelines.table import dresses
    from metafit.pipelines.tryon import TryOn

    if args.compare is not None or args.batch > 1 or args.reuse != "none":
        raise InputError("--photos times one new pair, and takes no --compare, --batch or --reuse")
    with load_model(args, TryOn if dresses(Bundle.described(args.engine)) else Model) as model:
        result = benchmark_steps(model, args.photos, args.runs)
    table = [f"{'':<34}{'p50 ms':>10}{'p90 ms':>10}{'× network':>11}"]
    for name, latency in result.steps.items():
        ratio = latency.p50_ms / result.steps[NETWORK].p50_ms
        table.append(f"{name:<34}{latency.p50_ms:>10.1f}{latency.p90_ms:>10.1f}{ratio:>11.2f}")
    return result, [*table, "", f"peak memory {(result.peak_host_bytes or 0) / 1e6:.0f} MB"]


def _alone(
    args: argparse.Namespace, session: "Session", measure: "Measure"
) -> "tuple[Benchmark, list[str]]":
    from metafit.bench.benchmark import benchmark

    result = benchmark(session, args.batch, args.reuse, args.runs)
    rows = {"end to end": result.end_to_end, "device only": result.device_only}
    rows |= {f"  {name}": latency for name, latency in result.stages.items()}
    peaks = {"host": result.peak_host_bytes, "device": result.peak_device_bytes}
    memory = ", ".join(f"{peak / 1e6:.0f} MB {where}" for where, peak in peaks.items() if peak)
    return result, [
        f"{'':<12}{_HEADINGS}",
        *(f"{name:<12}{_figures(latency)}" for name, latency in rows.items()),
        "",
        f"{result.end_to_end.runs} runs; {measure.show(result.score)} against PyTorch; "
        f"peak memory {memory or 'unknown'}",
    ]


def _beside_peers(
    args: argparse.Namespace, session: "Session", measure: "Measure"
) -> "tuple[Comparison, list[str]]":
    with needs_extra("export"):
        from metafit.bench.compare import compare, draw_chart
    result = compare(
        session,
        args.compare,
        own_class=args.network,
        backend=args.backend,
        batch=args.batch,
        runs=args.runs,
        device=args.device,
        threads=args.threads,
    )
    if args.chart:
        write_atomically(args.chart, draw_chart(result, measure.unit, args.chart.suffix[1:]))
    width, ours = max(len(entry.name) for entry in result.entries), result.entries[0].latency
    table = [f"{'':<{width}}{_HEADINGS}{'× metafit':>11}  against PyTorch"]
    for entry in result.entries:
        error = "not finite" if entry.score is None else measure.show(entry.score)
        ratio = entry.latency.p50_ms / ours.p50_ms
        table.append(f"{entry.name:<{width}}{_figures(entry.latency)}{ratio:>11.2f}  {error}")
    table += [f"{name}: not run ({why})" for name, why in result.not_run.items()]
    return result, [*table, "", f"{ours.runs} interleaved runs"]


_HEADINGS = f"{'p50 ms':>10}{'p90 ms':>10}{'p99 ms':>10}{'pictures/s':>12}"


def _figures(latency: "Latency") -> str:
    percentiles = (latency.p50_ms, latency.p90_ms, latency.p99_ms)
    return "".join(f"{ms:>10.2f}" for ms in percentiles) + f"{latency.pictures_per_second:>12.2f}"
