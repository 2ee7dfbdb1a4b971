"""A whole run, here or on a cluster: skip what is done, render the rest, list what failed."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from metafit.batch.failures import list_failures
from metafit.batch.names import PlainNames, Task
from metafit.batch.order import largest_photo_bytes, schedule
from metafit.batch.outputs import Outputs
from metafit.batch.reading import PhotoReader
from metafit.batch.render import Outcomes, render
from metafit.batch.results import Results
from metafit.batch.sheet_pages import write_sheets
from metafit.bundle import Bundle
from metafit.datasets.pairs import Pair, Pairs
from metafit.errors import InputError
from metafit.pipelines.settings import Settings
from metafit.pipelines.tryon import TryOn
from metafit.progress import counted, counting, printable
from metafit.runtime.encodings import DEFAULT_CACHE_BYTES

log = logging.getLogger(__name__)


class Renderer(NamedTuple):
    """A model that renders tasks, in this process or on a cluster."""

    bundle: Bundle
    settings: Settings
    render: Callable[[Iterator[Task], Results, int], Outcomes]
    """Its last argument is the size of the cache of encodings that the tasks' order needs."""
    concurrency: int
    """How many pairs one model runs at once."""


class Report(NamedTuple):
    """What became of a run's pairs."""

    written: int
    kept: int
    failures: dict[Pair, str]
    failure_list: Path | None


def local_renderer(model: TryOn) -> Renderer:
    """Render with a model that is loaded in this process."""
    return Renderer(model.bundle, model.settings, partial(render, model), model.concurrency)


def run_single(renderer: Renderer, pairs: Pairs, outputs: Outputs) -> None:
    """Render the one pair to the file that the user named, or raise InputError."""
    results = Results(outputs, PhotoReader(pairs.photos), renderer.bundle, renderer.settings)
    [(_, outcome)] = renderer.render(map(Task, pairs), results, 0)
    if isinstance(outcome, str):
        raise InputError(printable(outcome))
    if outputs.sheet:
        write_sheets(
            pairs, lambda _: outputs.output, results, renderer.bundle, renderer.settings.fit
        )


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
    bundle, settings, _, threads = renderer
    results = Results(outputs, PhotoReader(pairs.photos), bundle, settings)
    names, hash_of = PlainNames(pairs), cache(results.reader.hash)
    plan = schedule(pairs, bundle.network, cache_bytes, largest_photo_bytes(settings), threads)
    written, errors, suffixed = 0, dict[Pair, str](), dict[Pair, Path]()

    def hashes(pair: Pair) -> list[str]:
        return list(map(hash_of, outputs.inputs(pair)))

    def record(pair: Pair, picture: Path) -> None:
        if picture != outputs.picture(pair):
            suffixed[pair] = picture

    def result_of(pair: Pair) -> Path | None:
        return None if pair in errors else suffixed.get(pair) or outputs.picture(pair)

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
        write_sheets(pairs, result_of, results, bundle, settings.fit)
    return Report(written, len(pairs) - written - len(failures), failures, failure_list)
