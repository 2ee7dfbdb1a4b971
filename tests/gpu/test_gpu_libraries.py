"""Arrays of PyTorch, CuPy and PyCUDA, and our kernels inside a graph, on a real GPU."""

from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import record

from metafit.errors import InputError

pytest.importorskip("cuda.bindings.driver")

from copying_stages import CopyingStages, expected, item, open_copying

from metafit.bundle.manifest import BundledNetwork, Stage, TensorSpec
from metafit.plugins.launch import launcher
from metafit.plugins.tensors import DeviceTensor, Operation
from metafit.runtime.gpu.backend import GpuBackend

pytestmark = pytest.mark.gpu


@pytest.fixture
def backend(real_gpu):
    with closing(open_copying(real_gpu)) as backend:
        yield backend


@pytest.fixture
def torch(real_gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return torch


@pytest.mark.parametrize("side_stream", [False, True])
def test_pytorch_tensors_go_in_and_come_out(backend, torch, side_stream):
    values = {name: torch.from_numpy(array).cuda() for name, array in item(0).items()}
    tensors = {name: torch.zeros_like(tensor) for name, tensor in values.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else torch.cuda.default_stream()):
        torch.cuda._sleep(200_000_000)
        for name, tensor in tensors.items():
            tensor.copy_(values[name])
        [result] = backend.run([tensors], ["result"], on_device=True)
        picture = torch.as_tensor(result["result"], device="cuda")
        assert picture.data_ptr() == result["result"].pointer
        assert_array_equal(picture.cpu().numpy(), expected(item(0)))


def test_pytorch_views_reach_the_host(backend, torch):
    tensor = torch.rand(3, 40, 30, device="cuda").permute(1, 2, 0)[5:, ::2]
    assert_array_equal(backend.to_host(tensor), tensor.cpu().numpy())
    with pytest.raises(InputError, match="detach"):
        backend.to_host(tensor.clone().requires_grad_())


def test_cupy_arrays_go_in_and_come_out(backend):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        arrays = {name: cupy.asarray(values) + 0 for name, values in item(0).items()}
        [result] = backend.run([arrays], ["result"], on_device=True)
        assert_array_equal(cupy.asarray(result["result"]).get(), expected(item(0)))
        assert_array_equal(backend.to_host(arrays["x"][::-1, 3:]), item(0)["x"][::-1, 3:])


def test_pycuda_arrays_of_a_private_context_go_in(backend):
    driver = pytest.importorskip("pycuda.driver")
    from pycuda import gpuarray

    driver.init()
    context = driver.Device(0).make_context()
    try:
        arrays = {name: gpuarray.to_gpu(values) for name, values in item(0).items()}
        assert_array_equal(backend.run([arrays], ["result"])[0]["result"], expected(item(0)))
        del arrays
    finally:
        context.pop()


def test_a_kernel_is_captured_and_replayed(real_gpu, caplog):
    shapes = {"a": (16, 9, 7), "b": (16, 9, 7), "costs": (49, 9, 7)}
    a, b, costs = (TensorSpec(name, "float32", shape) for name, shape in shapes.items())
    kernels = launcher(real_gpu)
    kernels.load(Operation.CORRELATION)

    class Correlating(CopyingStages):
        def bind(self, stage, batch, addresses, scratch):
            tensors = [
                DeviceTensor(addresses[n], (batch, *s), "float32") for n, s in shapes.items()
            ]
            return lambda stream: kernels.launch(Operation.CORRELATION, *tensors, stream)

    network = record(
        BundledNetwork, stages=(Stage("correlate", "", (a, b), (costs,)),), max_batch=2
    )
    rng = np.random.default_rng(0)
    with closing(GpuBackend(network, real_gpu, Correlating)) as backend:
        for batch in (1, 2, 2):
            items = [{n: rng.normal(size=a.shape).astype("f") for n in "ab"} for _ in range(batch)]
            for given, result in zip(items, backend.run(items, ["costs"]), strict=True):
                unshifted = (given["a"] * given["b"]).mean(0)
                assert_allclose(result["costs"][24], unshifted, atol=1e-5)
    assert "without a CUDA graph" not in caplog.text
