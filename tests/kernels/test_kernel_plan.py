"""The choice of kernel, and what is refused before any launch."""

import os
import subprocess
import sys

import pytest

from metafit.errors import InputError
from metafit.plugins import plan
from metafit.plugins.tensors import DeviceTensor, Operation, Step, check

H100 = 132


def half(shape, pitch=0, pointer=256):
    return DeviceTensor(pointer, shape, "float16", pitch)


@pytest.mark.parametrize(
    ("batch", "size", "kernel", "blocks"),
    [
        (1, (8, 6), "tiny", 192),
        (2, (8, 6), "small", 128),
        (1, (16, 12), "small", 256),
        (1, (32, 24), "small", 768),
        (1, (64, 48), "medium", 96),
        (1, (128, 96), "large", 96),
        (16, (128, 96), "large", 1536),
    ],
)
def test_the_networks_levels_spread_over_the_chip(batch, size, kernel, blocks):
    features, costs = half((batch, 256, *size), 256), half((batch, 49, *size), 56)
    chosen = plan.choose(Operation.CORRELATION, features, features, costs, H100)
    assert (chosen.name, chosen.blocks(costs)) == (f"correlation_mma_{kernel}", blocks)


@pytest.mark.parametrize(
    ("channels", "pitch", "pointer"), [(16, 0, 256), (16, 20, 256), (16, 16, 264), (12, 16, 256)]
)
def test_tensor_cores_get_only_whole_aligned_chunks(channels, pitch, pointer):
    good, odd = half((1, channels, 8, 6), 16), half((1, channels, 8, 6), pitch, pointer)
    for inputs in [(good, odd), (odd, good)]:
        chosen = plan.choose(Operation.CORRELATION, *inputs, half((1, 49, 8, 6), 56), H100)
        assert chosen.name == "correlation_small_f16"


FEATURES, COSTS = half((1, 8, 4, 4)), half((1, 49, 4, 4))
FLOW = DeviceTensor(256, (1, 2, 4, 4), "float32")
TALL_FLOW = DeviceTensor(256, (1, 2, 8, 4), "float32")
LONG = (1, 2**24 + 1)


@pytest.mark.parametrize(
    ("operation", "tensors", "message"),
    [
        ("correlation", (FEATURES, half((1, 8, 4, 5)), COSTS), "of one shape"),
        ("correlation", (half((8, 4, 4)), half((8, 4, 4)), COSTS), "of one shape"),
        ("correlation", (half((1, 0, 4, 4)), half((1, 0, 4, 4)), COSTS), "of one shape"),
        ("correlation", (FEATURES, FEATURES, FEATURES), "gives shape"),
        ("correlation", (FEATURES, FEATURES, half(COSTS.shape, 48)), "cannot hold 49"),
        ("correlation", (FEATURES, half(FEATURES.shape, 0, 257), COSTS), "not aligned"),
        ("correlation", [half((1, c, *LONG)) for c in (1, 1, 49)], "no axis over"),
        ("gradient", (FEATURES, FEATURES, FEATURES), "N × 49"),
        ("warp", (FEATURES, half(FLOW.shape), FEATURES), "takes types"),
        ("warp", (half((2, 8, 4, 4)), FLOW, FEATURES), "a flow of shape"),
        ("compose_flow", (FLOW, FEATURES, FLOW), "N × 2"),
        ("warp", (FEATURES, FLOW, FEATURES, Step(FLOW, FLOW)), "takes no step"),
        ("compose_warp", (FEATURES, FLOW, FEATURES), "takes a step"),
        ("compose_warp", (FEATURES, FLOW, FEATURES, Step(TALL_FLOW, FLOW)), "of one shape"),
        ("compose_warp", (FEATURES, FLOW, FEATURES, Step(FLOW, half(FLOW.shape))), "takes types"),
        ("compose_warp", (FEATURES, FLOW, half((1, 8, 8, 4)), Step(FLOW, TALL_FLOW)), "or doubles"),
    ],
)
def test_unfit_tensors_are_refused(operation, tensors, message):
    with pytest.raises(InputError, match=message):
        check(Operation(operation), *tensors)


def test_no_gpu_is_a_plain_message():
    pytest.importorskip("cuda.bindings")
    script = "from metafit.plugins.driver import open_device; open_device()"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.stderr.splitlines()[-1].startswith(b"metafit.errors.BackendError: No NVIDIA")
