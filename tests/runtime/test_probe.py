"""Faults planted in a back end's results, each of which must stop a load."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from metafit.bundle import Bundle, consistency
from metafit.errors import AccuracyError
from metafit.models.sampling import sample
from metafit.runtime.probe import check_probe
from metafit.runtime.session import Session, open_backend

STORED = {name: f"{name}/bundle" for name in ("format_1_int8", "format_2", "format_2_int8")}
STORED["format_1"] = "format_1"
BUILT = {"new": {"backend": "onnxruntime", "max_batch": 3}, "new_fp16": {"precision": "fp16"}}


class Spoiled:
    def __init__(self, backend, spoil):
        self.run = lambda items, wanted: spoil(backend.run(items, wanted))
        self.close, self.concurrency = lambda: None, 1


@pytest.fixture(scope="module")
def load(build):
    """`load(source, spoil)` loads a bundle on a back end whose results pass through `spoil`."""

    @cache
    def opened(source):
        stored = source in STORED and Path(__file__).parent / STORED[source]
        bundle = Bundle.open(stored or build("pfafn", **BUILT[source]))
        return bundle, open_backend(bundle)

    def load(source, spoil):
        bundle, backend = opened(source)
        check_probe(bundle, backend)  # It is sound without the fault.
        Session(bundle, Spoiled(backend, spoil))

    return load


def shifted(name):
    return lambda made: {name: np.roll(made[name], 3, -1)}


FAULTS = {
    "negative": (lambda made: {"picture": 255 - made["picture"]}, "picture is not tryon"),
    "bgr": (lambda made: {"picture": made["picture"][..., ::-1]}, "picture is not tryon"),
    "one level": (lambda made: {"picture": made["picture"] | 1}, "picture is not tryon"),
    "swapped masks": (
        lambda made: {"warped_mask": made["blend_mask"], "blend_mask": made["warped_mask"]},
        "warped_mask ",
    ),
    "opaque": (lambda made: {"blend_mask": np.ones_like(made["blend_mask"])}, "blend_mask "),
    "nan": (lambda made: {"blend_mask": made["blend_mask"] * np.nan}, "blend_mask "),
    **{name: (shifted(name), f"{name} ") for name in ("flow", "tryon", "warped_garment")},
}


@pytest.mark.parametrize("source", [*BUILT, *STORED])
@pytest.mark.parametrize("fault", FAULTS)
def test_each_wrong_output_stops_the_load(load, source, fault):
    change, message = FAULTS[fault]
    with pytest.raises(AccuracyError, match=f"on this machine its {message}"):
        load(source, lambda results: [made | change(made) for made in results])


CROSSINGS = {
    "first for all": lambda results: [results[0]] * len(results),
    "last for all": lambda results: [results[-1]] * len(results),
    "reversed": lambda results: results[::-1],
    "first picture for all": lambda results: [
        made | {"picture": results[0]["picture"]} for made in results
    ],
}


@pytest.mark.parametrize("source", ["new", "format_2"])
@pytest.mark.parametrize("crossing", CROSSINGS)
def test_crossed_batch_items_stop_the_load(load, source, crossing):
    with pytest.raises(AccuracyError, match="on this machine its "):
        load(source, CROSSINGS[crossing])


@pytest.mark.parametrize("seed", range(8))
def test_the_checks_sampling_is_pytorchs(seed):
    random = np.random.default_rng(seed)
    corners, zeros = ("aligned", "unaligned")[seed % 2], seed // 2 % 2
    source = random.normal(size=(3, *random.integers(2, 20, 2)))
    flow = random.normal(size=(2, 9, 7))
    flow[:, 0, :4] = [-1, 1, -1e6, 1e6]
    tensors = (torch.tensor(array)[None] for array in (source, flow))
    expected = sample(*tensors, "zeros" if zeros else "border", corners)[0]
    padded = np.pad(source, ((0, 0), (zeros, zeros), (zeros, zeros)))
    np.testing.assert_allclose(
        consistency._sample(padded, flow, corners, zeros), expected, atol=1e-9
    )
