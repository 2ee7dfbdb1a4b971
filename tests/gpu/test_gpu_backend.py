"""Buffers, chaining and capture: against the fake driver, and marked `gpu` on real hardware."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from metafit.errors import BackendError, InputError

cuda = pytest.importorskip("cuda.bindings.driver")

from copying_stages import (  # noqa: E402
    MAX_BATCH,
    SHAPE,
    CopyingStages,
    Described,
    Producer,
    expected,
    item,
    open_copying,
    swapped,
)

from metafit.plugins.driver import call  # noqa: E402

PATIENCE = 60  # seconds; only a deadlock takes them


@pytest.fixture
def backend(device):
    with closing(open_copying(device)) as backend:
        yield backend


@pytest.fixture
def producer(device):
    with closing(Producer(device)) as producer:
        yield producer


def run_and_check(backend, *seeds):
    items = [item(seed) for seed in seeds]
    for given, result in zip(items, backend.run(items, ["result"]), strict=True):
        assert_array_equal(result["result"], expected(given))


@pytest.mark.parametrize("capturable", [True, False])
def test_stages_chain_at_every_batch_size(device, capturable, caplog):
    with closing(open_copying(device, CopyingStages(capturable))) as backend:
        for seed, batch in enumerate([1, 3, 1, 2, 3, 2]):
            run_and_check(backend, *range(10 * seed, 10 * seed + batch))
    assert not caplog.records


def test_results_belong_to_the_caller(backend):
    [first] = backend.run([item(0)], ["result", "x_code"])
    run_and_check(backend, 1)
    backend.close()
    assert_array_equal(first["result"], expected(item(0)))
    assert_array_equal(first["x_code"], swapped(item(0)["x"]))


def test_encodings_stay_on_the_device_and_mix_with_host_arrays(backend):
    items = [item(0), item(1)]
    codes = backend.run([{"x": one["x"]} for one in items], ["x_code"], on_device=True)
    run_and_check(backend, 2, 3)
    mixed = [
        codes[1] | {"y": items[1]["y"]},
        {"x_code": swapped(items[0]["x"]), "y": items[0]["y"]},
    ]
    for one, result in zip(items[::-1], backend.run(mixed, ["result"]), strict=True):
        assert_array_equal(result["result"], expected(one))


def test_a_device_result_is_complete_and_outlives_the_model(device, producer):
    with closing(open_copying(device)) as backend:
        [result] = backend.run([item(0)], ["result"], on_device=True)
        assert_array_equal(producer.read_later(result["result"])(), expected(item(0)))
    assert_array_equal(producer.read_later(result["result"])(), expected(item(0)))
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(result)


def test_dropped_memory_is_not_written_while_the_default_stream_reads_it(backend, producer):
    array = backend.run([item(0)], ["result"], on_device=True)[0]["result"]
    address, reading = array.pointer, producer.read_later(array)
    del array
    assert backend.run([item(1)], ["result"], on_device=True)[0]["result"].pointer == address
    assert_array_equal(reading(), expected(item(0)))


@pytest.mark.parametrize("on_default_stream", [False, True], ids=["named", "unnamed"])
def test_a_device_input_is_read_after_its_stream(backend, producer, on_default_stream):
    given = item(0)
    arrays = {name: producer.array(values, on_default_stream) for name, values in given.items()}
    assert_array_equal(backend.run([arrays], ["result"])[0]["result"], expected(given))


@pytest.mark.parametrize("seed", range(12))
def test_to_host_follows_any_strides(backend, producer, seed):
    rng = np.random.default_rng(seed)
    base = rng.integers(0, 100, (7, 6, 5)).astype(rng.choice(["uint8", "float16", "float32"]))
    cuts = (slice(*rng.choice([None, 3], 1), None, rng.choice([1, 2, -1, -2])) for _ in range(3))
    view = base[tuple(cuts)].transpose(rng.permutation(3))
    array = producer.array(base, shape=view.shape, strides=view.strides)
    interface = array.__cuda_array_interface__
    interface["data"] = (interface["data"][0] + view.ctypes.data - base.ctypes.data, False)
    assert_array_equal(backend.to_host(array), view, strict=True)


def test_unusable_inputs_are_refused_and_harm_nothing(backend, producer):
    x = item(0)["x"]
    faults = [
        (Described(x.__array_interface__), "host memory"),
        (producer.array(x[:16]), r"shape \(32, 24, 3\), not uint8 of shape \(16"),
        (producer.array(x.astype(np.float32)), "not float32"),
        (producer.array(x, strides=(3, 96, 1)), "contiguous"),
        (producer.array(x, mask=object()), "masked"),
        (x[:, :, :1], "not uint8 of shape"),
        ("x", "cannot read a str"),
    ]
    for array, message in faults:
        with pytest.raises(InputError, match=message):
            backend.run([{"y": np.zeros(SHAPE, np.uint8), "x": array}], ["result"])
    with pytest.raises(InputError, match="3 items at a time"):
        backend.run([item(0)] * (MAX_BATCH + 1), ["result"])
    run_and_check(backend, 1)


def test_every_thread_gets_its_own_answers(backend):
    def work(seed):
        run_and_check(backend, *range(10 * seed, 10 * seed + 1 + seed % MAX_BATCH))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(120)))


class Held:
    """A device array that holds up the call which reads it."""

    def __init__(self, array):
        self.array, self.reached, self.release = array, threading.Event(), threading.Event()

    @property
    def __cuda_array_interface__(self):
        self.reached.set()
        assert self.release.wait(PATIENCE)
        return self.array.__cuda_array_interface__


def test_a_second_call_overtakes_and_close_waits_for_the_first(backend, producer):
    held = Held(producer.array(item(0)["x"]))
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(backend.run, [item(0) | {"x": held}], ["result"])
        try:
            assert held.reached.wait(PATIENCE)
            run_and_check(backend, 1)
            closed = pool.submit(backend.close)
            with pytest.raises(TimeoutError):
                closed.result(0.1)
        finally:
            held.release.set()
        assert_array_equal(first.result(PATIENCE)[0]["result"], expected(item(0)))
        closed.result(PATIENCE)
    with pytest.raises(BackendError, match="closed"):
        run_and_check(backend, 2)


def during_captures(stages, action, times):
    """Have another thread do `action` in the middle of the next captures."""
    visits = iter([False] + [True] * times)  # The first run is not captured.
    outcomes = []

    def interrupt(stage):
        if stage.name == "join" and next(visits, False):
            with ThreadPoolExecutor(1) as pool:
                outcomes.append(pool.submit(action).exception())

    stages.before_enqueue = interrupt
    return outcomes


def test_another_thread_may_allocate_and_use_the_default_stream_during_a_capture(device, caplog):
    def other_library():
        with device.current():
            pointer = call(cuda.cuMemAlloc, 1 << 20)
            call(cuda.cuMemsetD8Async, pointer, 1, 1 << 20, 1)
            call(cuda.cuStreamSynchronize, 1)
            pointers.append(pointer)

    stages, pointers = CopyingStages(), []
    with closing(open_copying(device, stages)) as backend:
        outcomes = during_captures(stages, other_library, times=3)
        run_and_check(backend, 0, 1)
    with device.current():
        call(cuda.cuMemFree, *pointers)
    assert outcomes == [None]
    assert not caplog.records


@pytest.mark.parametrize(("times", "warned"), [(1, False), (3, True)])
def test_a_broken_capture_is_tried_again_and_then_done_without(device, caplog, times, warned):
    def wait_for_the_device():
        with device.current():
            call(cuda.cuCtxSynchronize)

    stages = CopyingStages()
    with closing(open_copying(device, stages)) as backend:
        during_captures(stages, wait_for_the_device, times)
        run_and_check(backend, 0, 1)
        run_and_check(backend, 2, 3)
    assert ("without a CUDA graph" in caplog.text) == warned


def test_a_failed_stage_is_an_error_and_the_next_call_is_right(device):
    def fail(stage):
        if stage.name == "right":
            raise BackendError("no luck")

    stages = CopyingStages()
    with closing(open_copying(device, stages)) as backend:
        stages.before_enqueue = fail
        with pytest.raises(BackendError, match="no luck"):
            run_and_check(backend, 0, 1)
        stages.before_enqueue = lambda stage: None
        run_and_check(backend, 2, 3)


def test_it_describes_and_times_itself(backend, device):
    assert 0 < backend.timer([item(0)], ["result"])() < PATIENCE
    assert backend.describe()["device"] == f"{device.name} (sm_{device.sm})"
    assert backend.peak_device_bytes() >= 0
