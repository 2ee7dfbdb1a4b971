"""An order of pairs in which a small cache of encodings is enough.

As in a blocked matrix product, a few photos of one side stay in the cache while every partner
of theirs goes past once.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from metafit.bundle.manifest import BundledNetwork
from metafit.datasets.pairs import Pair, Pairs
from metafit.pipelines.settings import Settings

DECODED_BYTES, DECODED_PHOTOS = 256 * 10**6, 24
"""The most that a run keeps of decoded photos, besides those in flight."""

_WIDEST = 16  # photos in a block; encoding a partner then costs each pair only 1/16
_PASSING = 3  # partners in the cache at once: the previous one, and two that threads are on
_PERSON, _GARMENT = 0, 1


@dataclass(frozen=True)
class Schedule:
    """The pairs in the order in which to render them."""

    pairs: Iterator[Pair]
    cache_bytes: int
    """The size of cache that this order needs. More would hold encodings that are never reused."""
    encodings: int
    """How many photos are encoded in this order, counting repeats."""


def largest_photo_bytes(settings: Settings) -> int:
    """Return the most that a person's decoded photo can take, or a result."""
    return 3 * settings.max_side**2


def schedule(
    pairs: Pairs, network: BundledNetwork, cache_bytes: int, person_bytes: int = 1, threads: int = 2
) -> Schedule:
    """Choose the order that encodes the fewest photos, when `threads` pairs run at once.

    A decoded person takes `person_bytes`.
    """
    widest = min(_WIDEST, DECODED_BYTES // person_bytes - _PASSING), _WIDEST
    sizes = network.encoding_bytes("person"), network.encoding_bytes("garment")
    # Pairs that share few photos do as well with blocks of one, which need less memory.
    least = min(cache_bytes, sizes[_GARMENT] + _PASSING * sizes[_PERSON])
    options = (_GARMENT, cache_bytes), (_PERSON, cache_bytes), (_GARMENT, least)
    has_encoder = {cut.photo for cut in network.signature.cuts}
    costs = int("person" in has_encoder), int("garment" in has_encoder)
    return min(
        (
            _blocked(pairs, kept, sizes, costs, room, widest[kept], threads)
            for kept, room in options
        ),
        key=lambda option: (option.encodings, option.cache_bytes),
    )


def _blocked(
    pairs: Pairs,
    kept: int,
    sizes: tuple[int, int],
    costs: tuple[int, int],
    cache_bytes: int,
    widest: int,
    threads: int,
) -> Schedule:
    counts, passing = (len(pairs.people), len(pairs.garments)), 1 - kept
    width = max(1, min(widest, (cache_bytes - _PASSING * sizes[passing]) // sizes[kept]))
    if pairs.listed is None:
        rows = _crossed(counts[kept], counts[passing], width)
        passes = math.ceil(counts[kept] / width) * counts[passing]
    else:
        rows, passes = _listed(pairs.listed[:, kept], pairs.listed[:, passing], width)
    ordered = (pairs.pair(row[kept], row[passing]) for row in rows)
    block = max(1, min(width, counts[kept]))
    partners = _PASSING + max(0, threads - 2) // block
    needed = block * sizes[kept] + partners * sizes[passing]
    return Schedule(
        ordered, min(needed, cache_bytes), costs[kept] * counts[kept] + costs[passing] * passes
    )


def _crossed(kept: int, passing: int, width: int) -> Iterator[tuple[int, int]]:
    for start in range(0, kept, width):
        for partner in range(passing):
            for photo in range(start, min(start + width, kept)):
                yield photo, partner


def _listed(
    kept: NDArray[np.int32], passing: NDArray[np.int32], width: int
) -> tuple[Iterator[tuple[int, int]], int]:
    """Return the pairs in order, and how many times a partner goes past a block."""
    first_partner = np.full(kept.max() + 1, passing.max())
    np.minimum.at(first_partner, kept, passing)
    # Photos with a partner in common share a block.
    block = first_partner.argsort(kind="stable").argsort() // width
    visit = block[kept] << 32 | passing
    order = visit.argsort(kind="stable")
    passes = 1 + np.count_nonzero(np.diff(visit[order]))
    return ((kept[row], passing[row]) for row in order), int(passes)
