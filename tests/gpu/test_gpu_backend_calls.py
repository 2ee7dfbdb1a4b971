"""What the GPU back end asks of the driver, as the fake one sees it."""

import gc
import sys
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from metafit.errors import BackendError, InputError

cuda = pytest.importorskip("cuda.bindings.driver")

from copying_stages import (  # noqa: E402
    SHAPE,
    CopyingStages,
    Described,
    Producer,
    expected,
    item,
    open_copying,
)
from fake_driver import PRIVATE  # noqa: E402

from metafit.runtime.gpu import pool  # noqa: E402
from metafit.runtime.gpu.streams import Stream  # noqa: E402


@pytest.fixture
def backend(fake):
    with closing(open_copying(fake.device)) as backend:
        yield backend


@pytest.fixture
def producer(fake):
    with closing(Producer(fake.device)) as producer:
        yield producer


@pytest.mark.parametrize("on_device", [False, True])
def test_a_warm_call_is_three_copies_one_graph_and_one_wait(fake, backend, on_device):
    backend.run([item(0)], ["result"], on_device=on_device)
    fake.calls.clear()
    fake.bus_bytes = 0
    backend.run([item(1)], ["result"], on_device=on_device)
    context = {"cuCtxPushCurrent": 1, "cuCtxPopCurrent": 1}
    assert (
        fake.calls == {"cuMemcpyAsync": 3, "cuGraphLaunch": 1, "cuStreamSynchronize": 1} | context
    )
    assert fake.bus_bytes == (2 if on_device else 4) * np.prod(SHAPE)


def test_single_pairs_capture_nothing_after_loading(fake, backend):
    captures = fake.calls["cuStreamBeginCapture"]
    codes = [backend.run([item(0)], [f"{name}_code"], on_device=True)[0] for name in "xy"]
    for reused in ({}, *codes, codes[0] | codes[1]):
        backend.run([item(0) | reused], ["result"])
    assert fake.calls["cuStreamBeginCapture"] == captures


def test_encoders_run_side_by_side_with_scratch_memory_of_their_own(fake):
    stages = CopyingStages()
    with closing(open_copying(fake.device, stages)) as backend:
        backend.run([item(0)], ["result"])
    origin, side = fake.launched[-1].branches.values()
    assert side.work[0] == (origin, 0)  # It waits for nothing that the other encoder does.
    assert len(stages.bound) == 2 * 4  # Plans share a lane's contexts.
    scratch = [{name: pointer for name, _, pointer in stages.bound[at : at + 4]} for at in (0, 4)]
    assert all(lane["left"] == lane["join"] == lane["last"] != lane["right"] for lane in scratch)
    assert not set(scratch[0].values()) & set(scratch[1].values())


@pytest.mark.parametrize("method", ["wait_for", "synchronize"])
def test_the_fake_shows_a_missing_wait(fake, monkeypatch, method):
    with closing(open_copying(fake.device)) as backend, monkeypatch.context() as patch:
        patch.setattr(Stream, method, lambda *_: None)
        [result, _] = backend.run([item(0), item(1)], ["result"])
        with fake.device.current():
            cuda.cuCtxSynchronize()
    assert not np.array_equal(result["result"], expected(item(0)))


def test_a_refused_call_leaves_no_copy_queued(fake, backend):
    with pytest.raises(InputError):
        backend.run([item(0), item(1) | {"y": np.zeros(3)}], ["result"])
    assert all(queue.done == len(queue.work) for queue in fake.streams.values())


def test_the_timer_leaves_transfers_out(backend):
    assert backend.timer([item(0)], ["result"])() == 0.001


def test_a_tensor_is_read_after_pytorchs_current_stream(backend, producer, monkeypatch):
    class Tensor(Described):
        device = "cuda:0"

    streams = {"cuda:0": SimpleNamespace(cuda_stream=producer.stream.handle)}
    torch = SimpleNamespace(Tensor=Tensor, cuda=SimpleNamespace(current_stream=streams.get))
    monkeypatch.setitem(sys.modules, "torch", torch)
    interface = producer.array(item(0)["x"], version=2).__cuda_array_interface__
    del interface["stream"]
    assert_array_equal(backend.to_host(Tensor(interface)), item(0)["x"])


def test_a_private_context_is_waited_for_and_another_gpu_refused(fake, backend, producer):
    array = producer.array(item(0)["x"], stream=None)
    allocation = fake.allocations[array.__cuda_array_interface__["data"][0]]
    allocation.context = PRIVATE
    assert_array_equal(backend.to_host(array), item(0)["x"])
    assert fake.calls["cuCtxSynchronize"] == fake.calls["cuCtxSynchronize", PRIVATE] == 1
    allocation.device = 1
    with pytest.raises(InputError, match="on GPU 1, and the model on GPU 0"):
        backend.to_host(array)


def test_idle_memory_is_bounded(fake, backend, monkeypatch):
    size = 2 * int(np.prod(SHAPE))
    monkeypatch.setattr(pool, "MAX_IDLE_BYTES", 4 * size)
    before = fake.memory_left
    results = [backend.run([item(0)], ["result"], on_device=True) for _ in range(10)]
    assert backend.peak_device_bytes() == (1 << 32) - before + 10 * size
    results.clear()
    backend.run([item(0)], ["result"], on_device=True)
    assert before - fake.memory_left == 4 * size


@pytest.mark.parametrize("memory", [0, 10_000, 70_000, 100_000])
def test_a_load_that_runs_out_of_memory_leaves_nothing(fake, memory):
    fake.memory_left, stages = memory, CopyingStages()
    with pytest.raises(BackendError, match="OUT_OF_MEMORY"):
        open_copying(fake.device, stages)
    assert stages.closed
    assert not fake.leftovers


def test_a_model_that_is_dropped_unclosed_gives_its_memory_back(fake):
    open_copying(fake.device).run([item(0)], ["result"], on_device=True)
    gc.collect()
    assert not fake.leftovers


def test_a_call_goes_to_the_lane_that_holds_its_encoding(fake, backend):
    with backend.turn([]):  # keeps the lane that would be used next
        [code] = backend.run([item(0)], ["x_code"], on_device=True)
    fake.calls.clear()
    [result] = backend.run([code | {"y": item(0)["y"]}], ["result"])
    assert fake.calls["cuMemcpyAsync"] == 2
    assert_array_equal(result["result"], expected(item(0)))


def test_an_encoding_that_another_library_may_have_changed_is_copied_again(fake, backend):
    [code] = backend.run([item(0)], ["x_code"], on_device=True)
    address = code["x_code"].__cuda_array_interface__["data"][0]
    for level in (1, 2):
        fake.view(address, SHAPE, np.uint8)[:] = level
        [result] = backend.run([code | {"y": item(0)["y"]}], ["result"])
        assert (result["result"][: SHAPE[0]] == level).all()


def test_runs_in_one_turn_do_not_overwrite_each_others_inputs(backend):
    with backend.turn([]) as run:
        kept = [run([item(seed)], [], ["result"])[0]["result"] for seed in range(2)]
    assert_array_equal(list(map(backend.to_host, kept)), [expected(item(0)), expected(item(1))])
