import random
from collections import OrderedDict
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from metafit.batch.order import schedule
from metafit.bundle.signature import Cut
from metafit.datasets.pairs import Pairs

BYTES = {"person": 20, "garment": 10}
SIGNATURE = SimpleNamespace(cuts=[Cut(role, role) for role in BYTES])
MANIFEST = SimpleNamespace(encoding_bytes=BYTES.get, signature=SIGNATURE)


def pairs_of(people, garments, listed=None):
    rows = listed and np.int32(random.Random(0).sample(listed, len(listed)))
    outfits = [(Path(f"g{number}"), None) for number in range(garments)]
    return Pairs([Path(f"p{number}") for number in range(people)], outfits, rows)


def encodings(pairs, cache_bytes):
    """How many a least-recently-used cache needs."""
    plan = schedule(pairs, MANIFEST, cache_bytes)
    ordered = list(plan.pairs)
    assert len(ordered) == len(pairs)
    assert set(ordered) == set(pairs)
    assert plan.cache_bytes <= cache_bytes
    cache, misses = OrderedDict(), 0
    for pair in ordered:
        for role, size in BYTES.items():
            misses += cache.pop(getattr(pair, role), None) is None
            cache[getattr(pair, role)] = size
        while sum(cache.values()) > plan.cache_bytes:
            cache.popitem(last=False)
    return misses


@pytest.mark.parametrize(
    ("people", "garments", "cache_bytes", "most"),
    [
        (8, 8, 1000, 16),
        (3, 500, 1000, 503),
        (500, 3, 100, 503),
        (64, 64, 1000, 64 + 4 * 64),
        (64, 64, 140, 64 + 8 * 64),
        (5, 5, 1, 50),
    ],
)
def test_a_cross_product_does_not_thrash(people, garments, cache_bytes, most):
    pairs = [(person, garment) for person in range(people) for garment in range(garments)]
    assert encodings(pairs_of(people, garments), cache_bytes) <= most
    assert encodings(pairs_of(people, garments, pairs), cache_bytes) <= most


def test_garments_with_people_of_their_own_are_encoded_once():
    pairs = pairs_of(600, 30, [(person, person % 30) for person in range(600)])
    assert encodings(pairs, 1000) == 630


def test_large_photos_of_people_are_not_kept_in_blocks():
    ordered = schedule(pairs_of(8, 500), MANIFEST, 1000, person_bytes=10**8).pairs
    assert len(list(groupby(pair.person for pair in ordered))) == 8 * 32


def test_where_only_people_have_an_encoder_each_is_encoded_once():
    network = SimpleNamespace(
        encoding_bytes={"person": 159, "garment": 2}.get,
        signature=SimpleNamespace(cuts=SIGNATURE.cuts[:1]),
    )
    people = [pair.person for pair in schedule(pairs_of(100, 10), network, 250).pairs]
    assert len(list(groupby(people))) == 100


def test_the_cache_has_room_for_each_threads_partner():
    two, eight = (schedule(pairs_of(1, 500), MANIFEST, 1000, threads=n).cache_bytes for n in (2, 8))
    assert eight - two >= 6 * BYTES["garment"]
