import random
from collections import OrderedDict
from types import SimpleNamespace

import pytest

from metafit.batch.jobs import Job
from metafit.batch.order import schedule

BYTES = {"person": 20, "garment": 10}
MANIFEST = SimpleNamespace(output_bytes=BYTES.get)


def encodings(pairs, cache_bytes):
    """How many a least-recently-used cache needs, after shuffling and scheduling."""
    jobs = [Job(None, f"p{person}", f"g{garment}", None) for person, garment in pairs]
    random.Random(0).shuffle(jobs)
    plan = schedule(jobs, MANIFEST, cache_bytes)
    assert sorted(map(id, plan.jobs)) == sorted(map(id, jobs))
    assert plan.cache_bytes <= cache_bytes
    cache, misses = OrderedDict(), 0
    for job in plan.jobs:
        for role, size in BYTES.items():
            misses += cache.pop(getattr(job, role), None) is None
            cache[getattr(job, role)] = size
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
    assert encodings(pairs, cache_bytes) <= most


def test_garments_with_people_of_their_own_are_encoded_once():
    assert encodings([(person, person % 30) for person in range(600)], 1000) == 630
