"""An order of pairs in which a small cache of encodings is enough.

As in a blocked matrix product, a few photos of one side stay in the cache while every partner
of theirs goes past once.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from metafit.batch.jobs import Job
from metafit.manifest import Manifest

_WIDEST = 16  # a passing photo then costs each pair 1/16 of an encoder; more saves little
_PASSING = 3  # the last one is still among the recently used, and threads may be on the next two


@dataclass(frozen=True)
class Schedule:
    jobs: list[Job]
    cache_bytes: int
    """What this order needs. More would only fill up with encodings that are never used again."""
    encodings: int
    """How many it takes, if the cache keeps what it is meant to."""


def schedule(jobs: Sequence[Job], manifest: Manifest, cache_bytes: int) -> Schedule:
    person, garment = manifest.output_bytes("person"), manifest.output_bytes("garment")
    by_garment = [(job.garment, job.person) for job in jobs]
    return min(
        _blocked(jobs, by_garment, garment, person, cache_bytes),
        _blocked(jobs, [(job.person, job.garment) for job in jobs], person, garment, cache_bytes),
        # Pairs that share little are served as well by one photo of each side.
        _blocked(jobs, by_garment, garment, person, min(cache_bytes, garment + _PASSING * person)),
        key=lambda option: (option.encodings, option.cache_bytes),
    )


def _blocked(
    jobs: Sequence[Job],
    sides: Sequence[tuple[str, str]],
    kept_bytes: int,
    passing_bytes: int,
    cache_bytes: int,
) -> Schedule:
    width = max(1, min(_WIDEST, (cache_bytes - _PASSING * passing_bytes) // kept_bytes))
    rank: dict[str, int] = {}
    partners: dict[str, list[tuple[int, Job]]] = defaultdict(list)
    for job, (kept, passing) in zip(jobs, sides, strict=True):
        partners[kept].append((rank.setdefault(passing, len(rank)), job))
    # Photos with a partner in common share a block.
    rows = sorted(partners.values(), key=lambda row: min(partner for partner, _ in row))

    ordered: list[Job] = []
    encodings = len(rows)
    for start in range(0, len(rows), width):
        columns: dict[int, list[Job]] = defaultdict(list)
        for row in rows[start : start + width]:
            for partner, job in row:
                columns[partner].append(job)
        ordered.extend(job for column in columns.values() for job in column)
        encodings += len(columns)
    needed = min(width, len(rows)) * kept_bytes + _PASSING * passing_bytes
    return Schedule(ordered, min(needed, cache_bytes), encodings)
