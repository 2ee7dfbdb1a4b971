"""How a CPU back end shares its cores, on stand-ins for the stages."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from support import bundle_of

from metafit.bundle.manifest import Stage, TensorSpec
from metafit.errors import BackendError
from metafit.models.pfafn import Pfafn
from metafit.runtime.cores import Cores, Lanes
from metafit.runtime.faster_way import FasterWay
from metafit.runtime.host import HostBackend

PATIENCE = 30  # seconds; only a hang takes so long


class Stages:
    """Stages that add up their inputs, and fail if a runner or a core is used twice at once."""

    def __init__(self, threads):
        self.threads, self.in_use, self.loads, self.runs = threads, 0, [], []
        self.meanwhile, self._lock = lambda stage: None, threading.Lock()

    def load(self, stage, threads):
        self.loads.append((stage, threads))
        busy = threading.Lock()

        def run(inputs):
            assert busy.acquire(blocking=False)
            with self._lock:
                self.runs.append((stage, threads))
                self.in_use += threads
                assert self.in_use <= self.threads
            try:
                self.meanwhile(stage)
                return {stage: sum(inputs.values())}
            finally:
                with self._lock:
                    self.in_use -= threads
                busy.release()

        return run

    def cores(self, lanes):
        return Cores({"s": self.load("s", self.threads)}, Lanes(lanes, self.threads), self.load)

    def backend(self, lanes, folder):
        reads = {"person": "p", "garment": "g", "warp": "person garment", "generate": "warp"}
        stages = tuple(
            Stage(name, "", specs(inputs), specs(name)) for name, inputs in reads.items()
        )
        signature = Pfafn.signature((256, 192))
        network = bundle_of(folder, signature=signature, stages=stages, max_batch=4).network
        runners = {name: self.load(name, self.threads) for name in reads}
        return HostBackend(network, runners, {}, lanes=Lanes(lanes, self.threads), load=self.load)


def specs(names):
    return tuple(TensorSpec(name, "int32", (1,)) for name in names.split())


def item(number):
    return {"p": np.array([number]), "g": np.array([100 * number])}


@pytest.mark.parametrize(
    ("threads", "most", "lanes"),
    [(1, 8, 1), (2, 8, 2), (7, 8, 7), (10, 8, 5), (12, 8, 6), (64, 8, 8), (6, 4, 3), (64, 1, 1)],
)
def test_lanes_leave_few_threads_over(threads, most, lanes):
    assert Lanes.within(threads, most) == (lanes, threads)


@pytest.mark.parametrize(
    ("threads", "lanes", "callers", "each"),
    [(2, 2, 1, 2), (2, 2, 2, 1), (64, 8, 5, 64), (64, 8, 6, 8), (9, 8, 1, 9), (4, 1, 3, 4)],
)
def test_callers_get_lanes_only_if_they_fill_most_of_them(threads, lanes, callers, each):
    cores = (stages := Stages(threads)).cores(lanes)
    with ExitStack() as stack:
        for _ in range(callers):
            stack.enter_context(cores.calling())
        cores.run("s", {})
    cores.run("s", {})
    assert stages.runs == [("s", each), ("s", threads)]


def test_the_items_of_a_batch_run_at_once(tmp_path):
    backend, both = (stages := Stages(2)).backend(2, tmp_path), threading.Barrier(2)
    stages.meanwhile = lambda stage: both.wait(PATIENCE)
    with backend._cores.calling():  # or the first to start might take both cores
        made = backend.run([item(1), item(2)], ["generate"])
    assert [each["generate"] for each in made] == [101, 202]
    assert {threads for _, threads in stages.runs} == {1}


def test_a_lone_caller_tries_its_encoders_side_by_side_from_its_third_pair(tmp_path):
    backend, both = (stages := Stages(8)).backend(4, tmp_path), threading.Barrier(2)
    for _ in range(2):
        backend.run([item(1)], ["generate"])
    assert len(stages.loads) == 4
    stages.meanwhile = lambda stage: stage in ("person", "garment") and both.wait(PATIENCE)
    assert backend.run([item(3)], ["generate"]) == [{"generate": 303}]
    assert dict(stages.runs[-4:]) == {"person": 4, "garment": 4, "warp": 8, "generate": 8}


@pytest.mark.parametrize(("threads", "lanes"), [(2, 2), (3, 3), (16, 8), (4, 1)])
def test_any_mix_of_callers_gets_its_own_results_within_the_cores(threads, lanes, tmp_path):
    backend, chance = (stages := Stages(threads)).backend(lanes, tmp_path), random.Random(0)
    stages.meanwhile = lambda stage: threading.Event().wait(1e-4)
    batches = [chance.sample(range(99), chance.choice([1, 1, 3])) for _ in range(60)]
    with ThreadPoolExecutor(7) as pool:
        made = pool.map(lambda batch: backend.run([*map(item, batch)], ["generate"]), batches)
    assert [[each["generate"] / 101 for each in batch] for batch in made] == batches
    backend.warm_up()
    assert stages.loads.count(("generate", threads // lanes)) == lanes


def test_a_failure_gives_its_lane_back():
    cores = (stages := Stages(2)).cores(2)
    stages.meanwhile = lambda stage: 1 / 0
    for _ in range(3):
        with pytest.raises(ZeroDivisionError):
            cores.run("s", {})
    assert len(stages.loads) == 1


def test_closing_waits_for_a_running_stage_and_refuses_the_next():
    cores, started, may_end = (stages := Stages(2)).cores(2), threading.Event(), threading.Event()
    stages.meanwhile = lambda stage: (started.set(), may_end.wait(PATIENCE))
    with ThreadPoolExecutor(3) as pool:
        running = pool.submit(cores.run, "s", {"x": 1})
        started.wait(PATIENCE)
        waiting, closing = pool.submit(cores.run, "s", {}), pool.submit(cores.close)
        with pytest.raises(BackendError, match="closed"):
            waiting.result(PATIENCE)
        assert not closing.done()
        may_end.set()
    assert running.result() == {"s": 1}


def test_the_faster_way_is_followed_and_the_slower_is_tried_again():
    now, taken = [0], []
    way = FasterWay(lambda: now[0])
    for call in range(96):
        with way.timing() as other:
            now[0] += (12 if call < 40 else 8) if other else 10
            taken += [call] * other
    assert taken == [2, 3, 32, *range(64, 96)]
