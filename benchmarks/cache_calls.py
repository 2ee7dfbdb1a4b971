"""What one call asks of the CUDA driver: through the cache, and on `metafit-bench`'s own path.

    python benchmarks/cache_calls.py BUNDLE [--batch N] [--stand-in]

`--stand-in` needs no GPU and takes a bundle of any back end: the tests' driver takes the calls, and
nothing is computed. The counts are then those of TensorRT engines with that bundle's tensors.
"""

import argparse
import itertools
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from cuda.bindings import driver as cuda

from metafit import EncodingCache, TryOn
from metafit.bundle import Bundle
from metafit.plugins.driver import open_device
from metafit.runtime.gpu.backend import GpuBackend
from metafit.runtime.probe import read_probe
from metafit.runtime.session import Session


class Counts(NamedTuple):
    graphs: int
    copies: int
    bytes: int
    waits: int


def count(work):
    with ExitStack() as stack:
        graphs, copies, waits = (
            stack.enter_context(mock.patch.object(cuda, name, wraps=getattr(cuda, name)))
            for name in ("cuGraphLaunch", "cuMemcpyAsync", "cuStreamSynchronize")
        )
        work()
    moved = sum(call.args[2] for call in copies.call_args_list)
    return Counts(graphs.call_count, copies.call_count, moved, waits.call_count)


def calls(model, batch):
    """Each kind of call's counts, by its description."""
    rng, mask = np.random.default_rng(0), np.full(model.size, 255, np.uint8)
    noise = (rng.integers(0, 256, (*model.size, 3), np.uint8) for _ in itertools.count())
    people = [[model.prepare_person(next(noise)) for _ in range(batch)] for _ in range(3)]
    shirts = [[model.prepare_garment(next(noise), mask) for _ in range(batch)] for _ in range(3)]
    cache = EncodingCache(model, max_bytes=sys.maxsize)

    def cached(person, shirt):
        return partial(cache.batch, list(zip(people[person], shirts[shirt], strict=True)))

    model.warm_up()
    in_order = {
        "new pair": cached(0, 0),
        "new garment, the same person": cached(0, 1),
        "new person, the same garment": cached(1, 1),
        "new person, an earlier garment": cached(2, 0),
        "both known, from earlier calls": cached(0, 1),
        "both known, the same again": cached(0, 1),
    }
    return {name: count(work) for name, work in in_order.items()}


def on_a_stand_in(bundle):
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "gpu"))
    from fake_driver import FakeDriver

    driver, answers = FakeDriver(mock.Mock(setattr=setattr), False), read_probe(bundle)[1]

    def bind(stage, batch, addresses, scratch):
        def answer_the_probe():
            for spec in stage.outputs:
                target = driver.view(addresses[spec.name], (batch, *spec.shape), spec.dtype)
                target[:] = answers.get(spec.name, 0)

        return lambda stream: driver.enqueue(stream, answer_the_probe)

    stages = mock.Mock(capturable=True, bind=bind, scratch_bytes=lambda stage: 0, describe=dict)
    return TryOn(Session(bundle, GpuBackend(bundle.network, open_device(), lambda: stages)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--stand-in", action="store_true", help="count without a GPU")
    args = parser.parse_args()
    model = on_a_stand_in(Bundle.open(args.bundle)) if args.stand_in else TryOn.load(args.bundle)
    with model:
        if model.session.backend.peak_device_bytes() is None:
            parser.error("this bundle runs on the CPU; add --stand-in")
        print(f"{model.session.backend.describe()['device']}, batch {args.batch}")
        print(f"{'':32}{'graphs':>7}{'copies':>7}{'MB':>8}{'waits':>7}")
        for name, (graphs, copies, moved, waits) in calls(model, args.batch).items():
            print(f"{name:32}{graphs:7}{copies:7}{moved / 1e6:8.2f}{waits:7}")


if __name__ == "__main__":
    main()
