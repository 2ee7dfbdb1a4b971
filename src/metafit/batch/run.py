"""A whole run, here or on a cluster: skip what is done, render the rest, account for it all."""

import csv
import io
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, count, islice, takewhile
from pathlib import Path

from metafit.batch.order import schedule
from metafit.batch.outputs import PAIRS_ON_A_SHEET, Outputs
from metafit.batch.render import Job, Outcome, render
from metafit.batch.results import SHEET, Results
from metafit.batch.stamps import save_picture
from metafit.bundle import Bundle
from metafit.datasets.pairs import Pair
from metafit.errors import InputError
from metafit.files import write_atomically
from metafit.images import person_pixels
from metafit.pipelines.cache import DEFAULT_CACHE_BYTES, EncodingCache
from metafit.pipelines.settings import Settings
from metafit.pipelines.tryon import TryOn
from metafit.progress import counting, printable, progress
from metafit.sheets import sheet


@dataclass(frozen=True)
class Renderer:
    bundle: Bundle
    settings: Settings
    render: Callable[[Iterator[Job], int], Generator[Outcome, None, None]]
    """Takes the jobs and the bytes that their order needs for encodings."""


@dataclass(frozen=True)
class BatchOutcome:
    written: int
    kept: int
    """Results of an earlier run that are up to date."""
    failures: dict[Pair, str]


def local_renderer(model: TryOn) -> Renderer:
    def render_here(jobs: Iterator[Job], cache_bytes: int) -> Generator[Outcome, None, None]:
        return render(model, EncodingCache(model, cache_bytes), jobs)

    return Renderer(model.bundle, model.settings, render_here)


def run_single(renderer: Renderer, outputs: Outputs) -> None:
    [pair] = outputs.pairs
    [outcome] = renderer.render(
        iter([Job(pair, outputs.output, outputs.stage_files(outputs.stages))]), 0
    )
    if outcome.error is not None:
        raise InputError(printable(outcome.error))
    if outputs.sheet:
        _write_sheets([(pair, outputs.output)], 1, outputs, renderer)


def run_batch(
    renderer: Renderer,
    outputs: Outputs,
    *,
    resume: bool = True,
    cache_bytes: int = DEFAULT_CACHE_BYTES,
) -> BatchOutcome:
    """Each pair is looked at only shortly before its turn, so the first picture comes at once."""
    pairs, results = outputs.pairs, Results(outputs, renderer.bundle, renderer.settings)
    plan = schedule(pairs, renderer.bundle.network, cache_bytes)
    written, errors = 0, dict[Pair, str]()
    with counting("trying on", len(pairs)) as advance:

        def due() -> Iterator[Job]:
            for job in map(results.claim, plan.pairs):
                if results.keep(job) and resume:
                    advance()
                else:
                    yield job

        jobs = due()
        if first := next(jobs, None):  # or else no cluster need start
            with closing(renderer.render(chain([first], jobs), plan.cache_bytes)) as outcomes:
                for outcome in outcomes:
                    results.record(outcome)
                    if outcome.error is None:
                        written += 1
                    else:
                        errors[outcome.job.pair] = outcome.error
                    advance()

    failures = {pair: errors[pair] for pair in pairs if pair in errors} if errors else {}
    _list_failures(failures, outputs.failure_list)
    results.sweep()
    if outputs.sheet:
        finished = ((pair, results.picture(pair)) for pair in pairs if pair not in failures)
        pages = _write_sheets(finished, len(pairs) - len(failures), outputs, renderer)
        for left_over in takewhile(Path.is_file, map(outputs.page, count(pages + 1))):
            results.set_aside(left_over)
    results.log_surprises()
    return BatchOutcome(written, len(pairs) - written - len(failures), failures)


def _list_failures(failures: dict[Pair, str], path: Path) -> None:
    if not failures:
        path.unlink(missing_ok=True)
        return
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    writer.writerow([*Pair._fields, "error"])
    for pair, error in failures.items():
        writer.writerow([*(photo and photo.absolute() for photo in pair), error])
    write_atomically(path, table.getvalue().encode(errors="backslashreplace"))


def _write_sheets(
    results: Iterable[tuple[Pair, Path]], total: int, outputs: Outputs, renderer: Renderer
) -> int:
    """Return how many pages. They are drawn from the files, so that results of an earlier run or
    of other machines are there too."""
    size, fit = renderer.bundle.network.signature.size, renderer.settings.fit
    framed = lru_cache(4 * PAIRS_ON_A_SHEET)(partial(person_pixels, size=size, fit=fit))
    across, number = 1 if total <= 4 else 3, 0
    remaining = progress(results, "drawing sheets", total)
    while shown := list(islice(remaining, PAIRS_ON_A_SHEET)):
        cells = [framed(path) for pair, result in shown for path in (*pair[:2], result) if path]
        rows = [cells[at : at + 3 * across] for at in range(0, len(cells), 3 * across)]
        page = sheet(rows, ["person", "garment", "result"] * (len(rows[0]) // 3))
        save_picture(page, outputs.page(number := number + 1), SHEET)
    return number
