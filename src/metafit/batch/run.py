"""A whole run, here or on a cluster: skip what is done, render the rest, account for it all."""

import csv
import io
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from metafit import __version__
from metafit.batch.jobs import make_jobs, save_picture
from metafit.batch.order import Schedule, schedule
from metafit.batch.outputs import PAIRS_ON_A_SHEET, Outputs, Target
from metafit.batch.pairs import Pair
from metafit.batch.render import Outcome, render
from metafit.bundle import Bundle
from metafit.files import write_atomically
from metafit.images import Fit, person_pixels
from metafit.progress import progress
from metafit.runtime.cache import DEFAULT_CACHE_BYTES, EncodingCache
from metafit.runtime.tryon import TryOn
from metafit.sheets import sheet


@dataclass(frozen=True)
class Renderer:
    bundle: Bundle
    fit: Fit
    render: Callable[[Schedule], Generator[Outcome, None, None]]


@dataclass(frozen=True)
class Report:
    written: int
    kept: int
    """Results of an earlier run that are up to date."""
    failures: dict[Pair, str]


def local_renderer(model: TryOn) -> Renderer:
    def render_here(plan: Schedule) -> Generator[Outcome, None, None]:
        return render(model, EncodingCache(model, plan.cache_bytes), plan.jobs)

    return Renderer(model.bundle, model.fit, render_here)


def run_batch(
    renderer: Renderer,
    outputs: Outputs,
    *,
    resume: bool = True,
    cache_bytes: int = DEFAULT_CACHE_BYTES,
) -> Report:
    bundle, targets = renderer.bundle, outputs.targets
    jobs = make_jobs(targets, f"{__version__} {bundle.fingerprint} {renderer.fit}")
    due = [
        job for job in progress(jobs, "checking", len(targets)) if not (resume and job.is_done())
    ]

    errors: dict[Pair, str] = {}
    if due:
        with closing(renderer.render(schedule(due, bundle.manifest, cache_bytes))) as outcomes:
            for job, error in progress(outcomes, "trying on", len(due)):
                if error is not None:
                    errors[job.target.pair] = error
                    if outputs.failure_list:
                        job.set_stale_pictures_aside()

    failures = {target.pair: errors[target.pair] for target in targets if target.pair in errors}
    if outputs.failure_list:
        _list_failures(failures, outputs.failure_list)
    if outputs.sheets:
        finished = [target for target in targets if target.pair not in failures]
        _write_sheets(finished, outputs.sheets, bundle.manifest.size, renderer.fit)
    return Report(len(due) - len(failures), len(targets) - len(due), failures)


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
    targets: Sequence[Target], pages: Sequence[Path], size: tuple[int, int], fit: Fit
) -> None:
    """From the files, so that results of an earlier run or of other machines are there too."""
    framed = lru_cache(4 * PAIRS_ON_A_SHEET)(partial(person_pixels, size=size, fit=fit))
    across = 1 if len(targets) <= 4 else 3
    for page, start in zip(pages, range(0, len(targets), PAIRS_ON_A_SHEET), strict=False):
        cells = [
            framed(path)
            for target in targets[start : start + PAIRS_ON_A_SHEET]
            for path in (target.pair.person, target.pair.garment, target.picture)
        ]
        rows = [cells[at : at + 3 * across] for at in range(0, len(cells), 3 * across)]
        save_picture(sheet(rows, ["person", "garment", "result"] * (len(rows[0]) // 3)), page)
