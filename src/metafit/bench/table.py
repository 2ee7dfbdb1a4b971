"""Several bundles in one table: speed, size, memory, and quality against real photos."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from metafit.bench.benchmark import Workload, setting
from metafit.bench.footprint import RunOptions, peak_bytes
from metafit.bench.timing import Latency, in_turns
from metafit.bundle import Bundle
from metafit.datasets.own_garments import is_named_alike
from metafit.datasets.pairs import Pair
from metafit.errors import InputError, naming
from metafit.evaluation.quality import Distances, Quality, Shown, measure_quality, own_pairs
from metafit.extras import needs_extra
from metafit.machine import wall_clock
from metafit.pipelines.settings import Settings
from metafit.pipelines.table import dresses, pipeline_for
from metafit.pipelines.tryon import TryOn
from metafit.progress import counted, progress
from metafit.runtime.session import Session

log = logging.getLogger(__name__)

CONFIDENCE = 0.95


class Column(NamedTuple):
    """How a measure of quality is shown."""

    title: str
    decimals: int
    better: str = "higher"


COLUMNS = {
    "psnr_db": Column("PSNR dB", 2),
    "ssim": Column("SSIM", 4),
    "lpips": Column("LPIPS", 4, "lower"),
    "iou": Column("IoU", 4),
}


@dataclass(frozen=True)
class Estimate:
    """A mean, with Student's 95% confidence interval unless there is only one value."""

    mean: float
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, values: ArrayLike, *, logarithms: bool = False) -> Self:
        """With `logarithms`, it is the geometric mean, which suits ratios."""
        x = np.log(values) if logarithms else np.asarray(values)
        ends = [x.mean()]
        if (count := len(x)) > 1:
            margin = stdtrit(count - 1, (1 + CONFIDENCE) / 2) * x.std(ddof=1) / np.sqrt(count)
            ends += [x.mean() - margin, x.mean() + margin]
        return cls(*map(float, np.exp(ends) if logarithms else ends))


@dataclass(frozen=True)
class Row:
    """One bundle's figures. Those that compare it with the first row are missing from that."""

    name: str
    bundle: str
    fingerprint: str
    setting: dict[str, str]
    """The facts in which the rows differ."""
    latency: Latency
    time_ratio: Estimate | None
    """Its time over the first row's, round by round."""
    size_bytes: int
    peak_host_bytes: int | None
    peak_device_bytes: int | None
    quality: dict[str, float]
    """The mean of each measure in `COLUMNS` that could be taken."""
    difference: dict[str, Estimate]
    """Its scores less the first row's, pair by pair."""
    failed_pairs: int
    """How many pairs failed in this bundle though they worked in another."""


@dataclass(frozen=True)
class Table:
    """What `metafit-bench` prints for several bundles, and writes as JSON."""

    setting: dict[str, str]
    """The facts that all rows share."""
    rows: list[Row]
    notes: list[str]
    left_out: list[dict[str, Any]]
    """The pairs that count in no row, each with the reason."""
    pairs: list[dict[str, Any]]
    """Each scored pair's files and, for each measure, a score for each row."""


def compare_bundles(
    folders: Sequence[Path],
    pairs: Sequence[Pair] = (),
    settings: Settings | None = None,
    options: RunOptions | None = None,
    *,
    runs: int | None = None,
    lpips: bool = True,
) -> tuple[Table, list[Shown]]:
    """Time bundles in turns and, on `pairs` of people in their own garments, score them.

    Returns the table, and the pictures of the pairs on which the bundles differ most.
    """
    options, quality, notes = options or RunOptions(), Quality(), list[str]()
    bundles = dict(zip(row_names(folders), map(Bundle.open, folders), strict=True))
    if pairs:
        _require_one_job(bundles)
        pairs, others = own_pairs(pairs)
    with ExitStack() as stack:
        models: dict[str, TryOn] = {}
        timers, facts = {}, {}
        for name, bundle in progress(bundles.items(), "loading", len(bundles)):
            with naming(name):
                if pairs:
                    models[name] = stack.enter_context(_load(bundle, settings, options))
                session = models[name].session if pairs else _open(bundle, options, stack)
                work = Workload.of(session, options.batch, options.reuse)
                work.check()
            timers[name] = wall_clock(work)
            how = {"backend": options.backend or bundle.manifest.backend, "reuse": options.reuse}
            facts[name] = setting(session, options.batch) | how
        seconds = in_turns(timers, runs)
        for name, model in models.items():
            chosen = {key: getattr(model.settings, key) for key in ("fit", "old_clothes")}
            facts[name] |= {key: value for key, value in chosen.items() if value}
        if pairs:
            quality = measure_quality(models, pairs, _load_lpips(options, notes) if lpips else None)
            quality.left_out |= others

    first, *_ = facts.values()
    shared = {k: x for k, x in first.items() if all(f.get(k) == x for f in facts.values())}
    scores, rows = _by_measure(quality), list[Row]()
    for at, (name, bundle) in enumerate(
        progress(bundles.items(), "measuring memory", len(bundles))
    ):
        ratios = np.divide(seconds[name], seconds[next(iter(bundles))])
        # Compiling takes memory too, so the child must find every network in the disk's cache.
        for helper in bundle.manifest.networks.keys() - {bundle.job}:
            options.open(bundle.for_job(helper)).close()
        host_bytes, device_bytes = peak_bytes(bundle.folder, options)
        row = Row(
            name=name,
            bundle=str(bundle.folder),
            fingerprint=bundle.fingerprint,
            setting={key: value for key, value in facts[name].items() if key not in shared},
            latency=Latency.of(seconds[name], options.batch),
            time_ratio=Estimate.of(ratios, logarithms=True) if at else None,
            size_bytes=sum((bundle.folder / file).stat().st_size for file in bundle.manifest.files),
            peak_host_bytes=host_bytes,
            peak_device_bytes=device_bytes,
            quality={key: float(x[:, at].mean()) for key, x in scores.items()},
            difference={key: Estimate.of(x[:, at] - x[:, 0]) for key, x in scores.items() if at},
            failed_pairs=sum(name in why.bundles for why in quality.left_out.values()),
        )
        rows.append(row)
    left_out = [_files(pair) | why._asdict() for pair, why in quality.left_out.items()]
    scored = [_files(pair) | figures for pair, figures in quality.scores.items()]
    table = Table(shared, rows, [*notes, *_cautions(rows, quality)], left_out, scored)
    return table, quality.most_different


def row_names(folders: Sequence[Path]) -> list[str]:
    """Name each bundle by as little of its path as tells it from the others."""
    paths = [Path(os.path.abspath(folder)).parts for folder in folders]  # noqa: PTH100  (a link keeps its name)
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(set(paths)):
        depth += 1
    names: list[str] = []
    for parts in paths:
        name = plain = Path(*parts[-depth:]).as_posix()
        copies = 1
        while name in names:
            name = f"{plain} ({(copies := copies + 1)})"
        names.append(name)
    return names


def _require_one_job(bundles: Mapping[str, Bundle]) -> None:
    (first, its_bundle), *_ = bundles.items()
    for name, bundle in bundles.items():
        if not dresses(bundle):
            raise InputError(
                f"{name} holds {bundle.network.architecture}, which dresses nobody; "
                "leave the photos out to time it"
            )
        if bundle.job != its_bundle.job:
            raise InputError(
                f"{first} ({its_bundle.network.architecture}) and {name} "
                f"({bundle.network.architecture}) take different kinds of garment photo; score "
                "them separately, or leave the photos out to time them together"
            )


def _open(bundle: Bundle, options: RunOptions, stack: ExitStack) -> Session:
    return stack.enter_context(closing(options.open(bundle)))


def _load(bundle: Bundle, settings: Settings | None, options: RunOptions) -> TryOn:
    pipeline_for(bundle).require_file_support(settings := settings or Settings(), bundle)
    return TryOn.open(bundle, settings, options.backend, options.device, options.threads)


def _load_lpips(options: RunOptions, notes: list[str]) -> Distances | None:
    """Load LPIPS, or add a note that says why it is missing."""
    try:
        with needs_extra("bench"):
            import torch

            from metafit.evaluation.perceptual import Lpips
        if options.threads:
            torch.set_num_threads(options.threads)
        return Lpips(options.device)
    except Exception as error:  # The hub's HTTP client has errors of its own.
        first_line = str(error).strip().partition("\n")[0]
        notes.append(f"There is no LPIPS: {first_line}")
        log.info("going on without LPIPS")
        return None


def _by_measure(quality: Quality) -> dict[str, Any]:
    """Gather each measure's scores in an array of pairs × bundles."""
    found = {key: [x[key] for x in quality.scores.values() if key in x] for key in COLUMNS}
    return {key: np.array(scores) for key, scores in found.items() if scores}


def _files(pair: Pair) -> dict[str, Any]:
    return {"person": str(pair.person), "garment": str(pair.garment)}


def _cautions(rows: Sequence[Row], quality: Quality) -> Iterator[str]:
    """Say what a reader must know before trusting the scores."""
    if unsure := sum(not is_named_alike(pair) for pair in quality.scores):
        yield (
            f"The names of {counted(unsure, 'pair')} do not show whether the person wears that "
            "garment in their photo. The scores mean something only if they do."
        )
    if 0 < (labelled := sum("iou" in x for x in quality.scores.values())) < len(quality.scores):
        yield f"IoU is over the {counted(labelled, 'pair')} with usable labels."
    if any("old_clothes" in row.setting for row in rows):
        yield (
            "The rows differ in old_clothes, which changes every picture. "
            "Give --old-clothes to compare the networks alone."
        )
    for row in rows:
        if row.failed_pairs:
            yield f"{row.name} failed on {counted(row.failed_pairs, 'pair')} that another could do."
