import threading
from collections import OrderedDict

import numpy as np
import pytest
from drawn_photos import encoded, scene, shirt

from metafit.pipelines.photo_server import PhotoServer
from metafit.pipelines.settings import Settings
from metafit.runtime.bounded_cache import BoundedCache


@pytest.mark.parametrize("seed", range(5))
def test_it_keeps_the_most_recently_used_that_fit_and_reports_all_that_leave(seed):
    rng, dropped, expected, came = np.random.default_rng(seed), [], OrderedDict(), []
    cache = BoundedCache(20, len, on_drop=dropped.append)
    for key, action in rng.integers(0, (12, 8), (300, 2)).tolist():
        if action == 0:
            cache.drop(key), expected.pop(key, None)
        elif key in expected:
            assert cache.get(key) is expected[key]
            expected.move_to_end(key)
        else:
            assert cache.get(key) is None
            came.append(cache.put(key, [key] * int(rng.integers(1, 24))))
            if len(came[-1]) <= 20:
                expected[key] = came[-1]
        while sum(map(len, expected.values())) > 20:
            expected.popitem(last=False)
        assert sorted(cache.values()) == sorted(expected.values())
    cache.clear()
    assert (sorted(dropped), cache.bytes) == (sorted(came), 0)


def test_a_value_lapses_though_nothing_uses_the_cache():
    gone = threading.Event()
    BoundedCache(9, len, seconds=0.05, on_drop=lambda _: gone.set()).put("me", "photo")
    assert gone.wait(60)


@pytest.mark.parametrize("seconds", [0, 0.3, 600])
def test_triton_keeps_a_person_and_their_encoding_only_so_long(bundle, seconds):
    answer = PhotoServer(bundle, 0, Settings("pad"), seconds)
    with answer.model as model:
        answer({"person": encoded(scene()), "garment": encoded(shirt())})
        person, garment = map(model.bundle.network.encoding_bytes, ("person", "garment"))
        for _ in range(600 if seconds == 0.3 else 0):
            if model.encodings.bytes > garment:
                threading.Event().wait(0.1)
        assert model.encodings.bytes == garment + person * (seconds == 600)
