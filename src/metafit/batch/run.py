"""A whole run, here or on a cluster: skip what is done, render the rest, list what failed."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import cache, lru_cache, partial
from itertools import chain, count, islice, takewhile
from pathlib import Path
from typing import NamedTuple

from metafit.batch.failures import list_failures
from metafit.batch.names import PlainNames, Task
from metafit.batch.order import largest_photo_bytes, schedule
from metafit.batch.outputs import Outputs
from metafit.batch.reading import PhotoReader
from metafit.batch.render import Outcomes, render
from metafit.batch.results import Results
from metafit.batch.stamps import SHEET_MARK, encoded, set_aside
from metafit.bundle import Bundle
from metafit.datasets.pairs import Pair, Pairs
from metafit.errors import InputError
from metafit.files import check_replaceable, write_atomically
from metafit.images import person_pixels
from metafit.images.decode import Pixels
from metafit.pipelines.settings import Settings
from metafit.pipelines.tryon import TryOn
from metafit.progress import counted, counting, printable, progress
from metafit.runtime.encodings import DEFAULT_CACHE_BYTES
from metafit.sheets import sheet

log = logging.getLogger(__name__)

_PAIRS_ON_A_SHEET = 24


class Renderer(NamedTuple):
    """A model that renders tasks, in this process or on a cluster."""

    bundle: Bundle
    settings: Settings
    render: Callable[[Iterator[Task], Results, int], Outcomes]
    """Its last argument is the size of the cache of encodings that the tasks' order needs."""


class Report(NamedTuple):
    """What became of a run's pairs."""

    written: int
    kept: int
    failures: dict[Pair, str]
    failure_list: Path | None


def local_renderer(model: TryOn) -> Renderer:
    """Render with a model that is loaded in this process."""
    return Renderer(model.bundle, model.settings, partial(render, model))


def run_single(renderer: Renderer, pairs: Pairs, outputs: Outputs) -> None:
    """Render the one pair to the file that the user named, or raise InputError."""
    results = Results(outputs, PhotoReader(pairs.photos), renderer.bundle, renderer.settings)
    [(task, outcome)] = renderer.render(map(Task, pairs), results, 0)
    if isinstance(outcome, str):
        raise InputError(printable(outcome))
    if outputs.sheet:
        _write_sheets([(task.pair, outcome)], 1, results, renderer)


def run_batch(
    renderer: Renderer,
    pairs: Pairs,
    outputs: Outputs,
    *,
    resume: bool = True,
    cache_bytes: int = DEFAULT_CACHE_BYTES,
) -> Report:
    """Render into a folder every pair that is not up to date there.

    Each pair is looked at only shortly before its turn, so the first picture comes at once.
    """
    bundle, settings, _ = renderer
    results = Results(outputs, PhotoReader(pairs.photos), bundle, settings)
    names, hash_of = PlainNames(pairs), cache(results.reader.hash)
    plan = schedule(pairs, bundle.network, cache_bytes, largest_photo_bytes(settings))
    written, errors, suffixed = 0, dict[Pair, str](), dict[Pair, Path]()

    def hashes(pair: Pair) -> list[str]:
        return list(map(hash_of, outputs.inputs(pair)))

    def record(pair: Pair, picture: Path) -> None:
        if picture != outputs.picture(pair):
            suffixed[pair] = picture

    def due(advance: Callable[[], object]) -> Iterator[Task]:
        for pair in plan.pairs:
            task = Task(pair, names.is_shared(pair))
            may_be_kept = resume and (task.name_is_shared or outputs.picture(pair).exists())
            if may_be_kept and (picture := results.current(task, hashes(pair))):
                record(pair, picture)
                advance()
            else:
                yield task

    with (
        counting("trying on", len(pairs)) as advance,
        closing(renderer.render(due(advance), results, plan.cache_bytes)) as outcomes,
    ):
        for task, outcome in outcomes:
            if isinstance(outcome, Path):
                record(task.pair, outcome)
                written += 1
            else:
                errors[task.pair] = outcome
                results.set_aside_outdated(task, hashes(task.pair))
            advance()
    if taken := [path for pair, path in suffixed.items() if not names.is_shared(pair)]:
        message = "%s got a suffix, as in %s, because a picture of other photos has the plain name"
        log.warning(message, counted(len(taken), "result"), printable(taken[0].name))

    failures = {pair: errors[pair] for pair in pairs if pair in errors} if errors else {}
    failure_list = list_failures(failures, pairs, results)
    if outputs.sheet:
        done = (pair for pair in pairs if pair not in failures)
        shown = ((pair, suffixed.get(pair) or outputs.picture(pair)) for pair in done)
        _write_sheets(shown, len(pairs) - len(failures), results, renderer)
    return Report(written, len(pairs) - written - len(failures), failures, failure_list)


def _write_sheets(
    pictures: Iterable[tuple[Pair, Path]], total: int, results: Results, renderer: Renderer
) -> None:
    """Draw the pages from the files, so that they show kept results and other machines' too."""
    size, fit = renderer.bundle.network.signature.size, renderer.settings.fit

    @lru_cache(4 * _PAIRS_ON_A_SHEET)
    def framed(path: Path) -> Pixels:
        return person_pixels(results.reader.piped.get(path) or path, size, fit)

    first, across = Path(results.outputs.sheet or ""), 1 if total <= 4 else 3
    pages = chain([first], (first.with_stem(f"{first.stem}-{number}") for number in count(2)))
    remaining = progress(pictures, "drawing sheets", total)
    while shown := list(islice(remaining, _PAIRS_ON_A_SHEET)):
        cells = [framed(path) for pair, result in shown for path in (*pair[:2], result)]
        rows = [cells[at : at + 3 * across] for at in range(0, len(cells), 3 * across)]
        page = sheet(rows, ["person", "garment", "result"] * (len(rows[0]) // 3))
        check_replaceable(path := next(pages), "sheet", SHEET_MARK)
        write_atomically(path, encoded(page, path.suffix, "sheet"))
    with suppress(InputError):  # A longer sheet's last pages would pass for this one's.
        for left_over in takewhile(Path.is_file, pages):
            check_replaceable(left_over, "sheet", SHEET_MARK)
            set_aside(left_over)
