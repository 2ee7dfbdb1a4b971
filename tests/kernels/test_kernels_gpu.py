"""The emulator's cases, and the network's own sizes, on a real GPU. Needs only cuda-bindings."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import pytest
from kernel_cases import CASES, HWC8, PLANAR, Case, random_case
from kernel_emulator import stored_bytes

from metafit.errors import BackendError
from metafit.plugins.tensors import Operation, Step

cuda = pytest.importorskip("cuda.bindings.driver")

from metafit.plugins.driver import call, current_device, open_device  # noqa: E402
from metafit.plugins.launch import Launcher  # noqa: E402

pytestmark = pytest.mark.gpu

GUARD = 4096  # Bytes of NaN on either side of a tensor.


class Gpu:
    """Runs a launch described in host memory on a stream of its own, directly or from a graph."""

    def __init__(self, launcher, captured=False):
        self.launcher, self.device, self.captured = launcher, launcher.device, captured

    def launch(self, operation, first, second, result, option, multiprocessors, step=None):
        self.launcher.device = replace(self.device, multiprocessors=multiprocessors)
        with self.device.current(), ExitStack() as cleanup:
            stream = call(cuda.cuStreamCreate, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
            cleanup.callback(cuda.cuStreamDestroy, stream)
            given = (first, second, result, *(step or ()))
            tensors = [cleanup.enter_context(_uploaded(tensor)) for tensor in given]
            step = step and Step(*tensors[3:])
            call(cuda.cuCtxSynchronize)
            with _replayed(stream) if self.captured else ExitStack():
                self.enqueue(operation, *tensors[:3], int(stream), option, step)
            call(cuda.cuStreamSynchronize, stream)
            for target, written in zip(given[2::2], tensors[2::2], strict=True):
                _download(target, written)

    def enqueue(self, *arguments):
        self.launcher.launch(*arguments)


def _download(target, written):
    guarded = np.empty(stored_bytes(target) + 2 * GUARD, np.uint8)
    call(cuda.cuMemcpyDtoH, guarded.ctypes.data, written.pointer - GUARD, guarded.size)
    assert (guarded[:GUARD] == 0xFF).all(), "wrote before the result"
    assert (guarded[-GUARD:] == 0xFF).all(), "wrote past the result"
    ctypes.memmove(target.pointer, guarded[GUARD:].ctypes.data, stored_bytes(target))


@contextmanager
def _uploaded(tensor):
    start, size = GUARD + tensor.pointer % 16, stored_bytes(tensor)
    allocation = call(cuda.cuMemAlloc, start + size + GUARD)
    try:
        call(cuda.cuMemsetD8, allocation, 0xFF, start + size + GUARD)
        call(cuda.cuMemcpyHtoD, int(allocation) + start, tensor.pointer, size)
        yield replace(tensor, pointer=int(allocation) + start)
    finally:
        cuda.cuMemFree(allocation)


@contextmanager
def _replayed(stream):
    # In this mode an allocation or a wait on any thread fails the capture.
    call(cuda.cuStreamBeginCapture, stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    try:
        yield
    finally:
        graph = call(cuda.cuStreamEndCapture, stream)
    assert call(cuda.cuGraphGetNodes, graph, 0)[1] == 1
    executable = call(cuda.cuGraphInstantiate, graph, 0)
    call(cuda.cuGraphLaunch, executable, stream)
    call(cuda.cuStreamSynchronize, stream)
    call(cuda.cuGraphExecDestroy, executable)
    call(cuda.cuGraphDestroy, graph)


@pytest.fixture(scope="module")
def launcher():
    try:
        device = open_device()
    except BackendError as error:
        pytest.skip(str(error))
    launcher = Launcher(device)
    launcher.load(*Operation)
    return launcher


FULL_SIZE = [
    Case("correlation_mma_large", (2, 256, 128, 96), HWC8, 0.1),
    Case("correlation_mma_medium", (1, 256, 64, 48), HWC8, 0.1),
    Case("correlation_mma_small", (1, 256, 32, 24), HWC8, 0.1),
    Case("correlation_large_f32", (1, 256, 128, 96), PLANAR, 0.1),
    Case("gradient_f32", (1, 256, 64, 48), PLANAR, 1.0),
    Case("warp_vector_f16", (1, 256, 32, 24), ("hwc8", "planar", "hwc8")),
    Case("compose_flow_f16", (1, 2, 128, 96), ("planar", "hwc8", "planar")),
    Case(
        "compose_warp_vector_f16",
        (1, 256, 32, 24),
        ("hwc8", "planar", "hwc8"),
        step=("float16", "dense", 2, "planar"),
    ),
]


@pytest.mark.parametrize("case", [*CASES, *FULL_SIZE], ids=str)
def test_matches_float64_and_repeats_exactly_from_a_graph(launcher, case):
    assert case.check(Gpu(launcher)) == case.check(Gpu(launcher, captured=True))


def test_random_launches_match_float64(launcher):
    for seed in range(300):
        random_case(seed).check(Gpu(launcher))


def test_launches_from_a_thread_with_no_context_and_leaves_it_none(launcher):
    def enqueue_bare(*arguments):
        launcher.launch(*arguments)
        assert not int(call(cuda.cuCtxGetCurrent))

    gpu = Gpu(launcher)
    with ThreadPoolExecutor(1) as pool:
        gpu.enqueue = lambda *arguments: pool.submit(enqueue_bare, *arguments).result()
        CASES[0].check(gpu)


def test_device_is_described(launcher):
    device = open_device()
    assert device.name.isprintable()
    assert device.sm >= 75
    assert device.multiprocessors > 0
    with device.current():
        assert current_device() == device
    with pytest.raises(BackendError, match="no GPU 999"):
        open_device(999)
