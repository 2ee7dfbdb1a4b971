"""The PyTorch op on the CPU, on a GPU, and down its GPU path with the emulator for a GPU."""

import os
import subprocess
import sys

import pytest
import torch
from kernel_cases import correlate
from torch.nn import functional

from metafit.errors import InputError
from metafit.plugins import torch_cuda
from metafit.plugins.torch_ops import correlation, plain_correlation

needs_gpu = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and PyTorch with CUDA"),
]
CUDA = pytest.param("cuda", marks=needs_gpu)

LAYOUTS = {
    "planar": lambda t: t,
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "channel_slice": lambda t: LAYOUTS["channels_last"](t.repeat(1, 2, 1, 1))[:, : t.shape[1]],
    "transposed": lambda t: t.mT.contiguous().mT,
    "broadcast": lambda t: t[:1].expand_as(t),
}


@pytest.fixture(params=["cpu", "emulated", CUDA])
def device(request):
    if request.param != "emulated":
        return request.param
    request.getfixturevalue("emulated_torch")
    return "cpu"


def normal(*shape, dtype=torch.float32, device="cpu", seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def pair(shape=(2, 8, 4, 5), **options):
    return [normal(*shape, seed=seed, **options).requires_grad_() for seed in (1, 2)]


def assert_matches_definition(a, b, upstream):
    result = correlation(a, b)
    assert result.dtype == torch.result_type(a, b)
    exact = [t.detach().cpu().double().requires_grad_() for t in (a, b)]
    expected = plain_correlation(*exact)
    actuals = (result, *torch.autograd.grad(result, (a, b), upstream))
    wanted = (expected, *torch.autograd.grad(expected, exact, upstream.cpu().double()))
    for actual, value in zip(actuals, wanted, strict=True):
        rounding = torch.finfo(actual.dtype).eps / 2
        floor = 1e-12 if actual.dtype == torch.float64 else 2e-6
        torch.testing.assert_close(actual.cpu().double(), value, rtol=rounding, atol=floor)


def test_the_definition_agrees_with_the_kernels_reference():
    a, b = (t.detach() for t in pair((2, 3, 5, 9), dtype=torch.float64))
    expected = torch.from_numpy(correlate(a.numpy(), b.numpy(), 1))
    torch.testing.assert_close(plain_correlation(a, b), expected)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float, torch.double], ids=str)
def test_result_and_gradients_round_once(device, dtype):
    options = {"dtype": dtype, "device": device}
    assert_matches_definition(*pair(**options), normal(2, 49, 4, 5, **options))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, layout):
    options = {"dtype": torch.half, "device": device}
    a, b, upstream = map(LAYOUTS[layout], (*pair(**options), normal(2, 49, 4, 5, **options)))
    assert_matches_definition(a, b, upstream)
    assert (correlation(a, b).stride(1) == 1) == layout.startswith("channel")


def test_mixed_types_promote_under_autocast(device):
    """There, `grid_sample` gives FP32 while convolutions give 16 bits."""
    a, b = pair(device=device)
    with torch.autocast(device):
        assert_matches_definition(a, b.half(), normal(2, 49, 4, 5, device=device))


def test_empty_batch(device):
    a, b = pair((0, 3, 4, 5), device=device)
    correlation(a, b).sum().backward()
    assert correlation(a, b).shape == (0, 49, 4, 5)
    assert a.grad.shape == b.grad.shape == a.shape


@pytest.mark.parametrize("where", ["cpu", CUDA])
def test_first_and_second_derivatives(where):
    inputs = pair((1, 2, 3, 5), dtype=torch.float64, device=where)
    assert torch.autograd.gradcheck(correlation, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(correlation, inputs, fast_mode=True)


@pytest.mark.parametrize("where", ["cpu", CUDA])
@pytest.mark.parametrize("layout", ["planar", "channels_last"])
def test_opcheck(where, layout):
    a, b, upstream = (
        LAYOUTS[layout](normal(2, channels, 4, 5, device=where)).requires_grad_()
        for channels in (3, 3, 49)
    )
    torch.library.opcheck(torch.ops.metafit.cost_volume.default, (a, b))
    torch.library.opcheck(torch.ops.metafit.correlation_gradient.default, (upstream, a, True))


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (torch.ones(1, 2, 3, 4), torch.ones(1, 1, 3, 4), "one shape"),
        (torch.ones(2, 3, 4), torch.ones(2, 3, 4), "one shape"),
        (torch.ones(1, 0, 3, 4), torch.ones(1, 0, 3, 4), "one shape"),
        (torch.ones(1, 2, 3, 4).int(), torch.ones(1, 2, 3, 4), "floating-point"),
        (torch.ones(1, 2, 3, 4), torch.ones(1, 2, 3, 4, device="meta"), "one device"),
    ],
)
def test_unfit_inputs_are_refused(a, b, message):
    with pytest.raises(InputError, match=message):
        correlation(a, b)


@pytest.mark.parametrize("device", ["emulated", CUDA], indirect=True)
@pytest.mark.parametrize("layout", ["planar", "channels_last"])
@pytest.mark.parametrize("padding", ["border", "zeros"])
@pytest.mark.parametrize("aligned", [True, False])
def test_warp_is_grid_sample(device, layout, padding, aligned):
    features = LAYOUTS[layout](normal(2, 8, 5, 7, device=device))
    flow = normal(2, 2, 6, 4, device=device, seed=1)
    expected = functional.grid_sample(
        features, flow.permute(0, 2, 3, 1), padding_mode=padding, align_corners=aligned
    )
    warped = torch_cuda.warp(features, flow, zero_padding=padding == "zeros", align_corners=aligned)
    torch.testing.assert_close(warped, expected)


def test_warp_refuses_to_drop_a_gradient_or_read_host_memory():
    features, flow = pair((1, 2, 3, 3))
    with pytest.raises(InputError, match="no gradient"):
        torch_cuda.warp(features, flow)
    with pytest.raises(InputError, match="on one GPU, but got cpu"):
        torch_cuda.warp(features.detach(), flow.detach())


def test_the_cpu_op_needs_no_cuda_bindings():
    script = (
        "import sys; sys.modules['cuda'] = None; import torch\n"
        "from metafit.plugins.torch_ops import correlation\n"
        "assert correlation(*torch.ones(2, 1, 1, 1, 1)).sum() == 1"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


@pytest.mark.parametrize("where", [CUDA])
def test_follows_the_current_stream_into_a_graph(where):
    a, b = (t.detach() for t in pair(device=where))
    correlation(a, b)  # Loads the kernels.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = correlation(a, b)
    a.neg_()
    graph.replay()
    torch.testing.assert_close(result, plain_correlation(a, b))


@pytest.mark.parametrize("where", [CUDA])
def test_a_tensor_of_more_than_2_to_the_31_elements(where):
    if torch.cuda.mem_get_info()[0] < 7 * 2**30:
        pytest.skip("needs 7 GiB of GPU memory")
    features = torch.zeros(1, 2048, 1032, 1024, dtype=torch.half, device=where)
    corner = normal(1, 2048, 8, 8, dtype=torch.half, device=where)
    features[..., -8:, -8:] = corner
    expected = plain_correlation(corner.float(), corner.float()).half()
    torch.testing.assert_close(correlation(features, features)[..., -8:, -8:], expected)
