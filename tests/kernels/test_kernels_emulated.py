"""The shipped kernel source, executed on the CPU."""

import math
from dataclasses import replace

import numpy as np
import pytest
from kernel_cases import CASES, TENSOR_CORE_CASES, Buffer, correlate, random_case
from kernel_emulator import KernelFault, Order, build_object, link

from metafit.plugins import plan

ONE_FOR_EACH_KERNEL = list({case.kernel: case for case in reversed(CASES)}.values())


@pytest.fixture(scope="module")
def turing(emulator_objects, tmp_path_factory):
    source = emulator_objects["correlation_mma.cu"].with_name("correlation_mma.cu")
    objects = emulator_objects | {source.name: build_object(source, sm=75)}
    return link(tmp_path_factory.mktemp("turing") / "emulator", objects.values())


def test_every_kernel_has_a_case():
    assert {case.kernel for case in CASES} == set(plan.KERNELS)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_float64(emulator, case):
    case.check(emulator)


@pytest.mark.parametrize("case", TENSOR_CORE_CASES[::3], ids=str)
def test_turing_matches_float64(turing, case):
    case.check(turing)


@pytest.mark.parametrize("seed", range(30))
def test_random_launches_match_float64(emulator, seed):
    random_case(seed).check(emulator)


@pytest.mark.parametrize("case", ONE_FOR_EACH_KERNEL, ids=str)
def test_neither_thread_order_nor_offsets_past_32_bits_change_a_bit(emulator, case):
    far = replace(emulator, order=Order.BACKWARD, absent_images=2**33 // math.prod(case.shape[1:]))
    assert case.check(far) == case.check(replace(emulator, order=Order.FORWARD))


@pytest.mark.parametrize("name", [name for name, k in plan.KERNELS.items() if k.shared_bytes])
def test_no_shared_memory_is_wasted(emulator, name, monkeypatch):
    kernel = plan.KERNELS[name]
    monkeypatch.setitem(plan.KERNELS, name, replace(kernel, shared_bytes=kernel.shared_bytes - 64))
    case = next(case for case in CASES if case.kernel == name)
    with pytest.raises(KernelFault, match="heap-buffer-overflow"):
        case.check(emulator)


@pytest.mark.parametrize("name", ["mma_large", "mma_small", "large_f16", "small_f16"])
def test_half_precision_sums_in_single(emulator, name):
    """Each product is beyond FP16's range, and so is every partial sum but the last."""
    a, b = np.full((2, 1, 16, 1, 1), 1024.0)
    b[:, 8:] = -1023
    buffers = [Buffer(v, "float16", "hwc8", 0) for v in (a, b, np.zeros((1, 49, 1, 1)))]
    emulator.run(plan.KERNELS[f"correlation_{name}"], *(buffer.tensor for buffer in buffers), 1.0)
    assert buffers[2].values[0, 24] == 512


@pytest.mark.parametrize("name", ["mma_large", "mma_medium", "mma_small", "mma_tiny", "large_f16"])
def test_nan_reaches_only_the_results_that_depend_on_it(emulator, name):
    a, b = np.ones((2, 1, 8, 3, 18))
    a[0, 3, 0, 1] = b[0, 5, 1, 11] = np.nan
    buffers = [Buffer(v, "float16", "hwc8", 0) for v in (a, b, np.zeros((1, 49, 3, 18)))]
    emulator.run(plan.KERNELS[f"correlation_{name}"], *(buffer.tensor for buffer in buffers), 0.1)
    assert (np.isnan(buffers[2].values) == np.isnan(correlate(a, b, 0.1))).all()


def _cute(shape, stride):
    """Each lane's element offsets under a CuTe layout, whose first mode varies fastest."""
    offsets = np.tensordot(stride, np.indices(shape), 1).ravel(order="F")
    return offsets.reshape(-1, 32).T


def _probe(emulator, name, *registers):
    buffers = [Buffer(r[None, None], r.dtype.name, "planar", 0) for r in registers]
    emulator.run(plan.Kernel(name, "", 32, 0, (0, 0, 0)), *(b.tensor for b in buffers), 0.0)
    return buffers[2].values[0, 0]


# The emulator follows the PTX ISA's formulas. These are the same fragments as CUTLASS states them
# (cute/atom/mma_traits_sm75.hpp, mma_traits_sm80.hpp, copy_traits_sm75.hpp), column-major.
ACCUMULATOR = _cute((4, 8, 2, 2), (32, 1, 16, 8))
OPERANDS = {
    8: (ACCUMULATOR, _cute((4, 8, 2), (16, 1, 8))),
    16: (_cute((4, 8, 2, 2, 2), (32, 1, 16, 8, 128)), _cute((4, 8, 2, 2), (16, 1, 8, 64))),
}


@pytest.mark.parametrize("depth", OPERANDS)
def test_emulated_mma_has_cutlass_layouts(emulator, depth):
    random = np.random.default_rng(0)
    a, b = (random.integers(-9, 9, (rows, depth)).astype(np.float16) for rows in (16, 8))
    c = random.integers(-9, 9, (16, 8)).astype(np.float32)
    layouts = (*OPERANDS[depth], ACCUMULATOR)
    registers = [m.ravel("F")[layout] for m, layout in zip((a, b, c), layouts, strict=True)]
    sums = _probe(emulator, f"probe_mma_k{depth}", *registers)
    assert (sums == (a @ b.T + c).ravel("F")[ACCUMULATOR]).all()


def test_emulated_ldmatrix_has_cutlass_layout(emulator):
    rows = np.arange(256, dtype=np.float16).reshape(32, 8)
    fragments = _probe(emulator, "probe_ldmatrix", rows, rows, np.zeros_like(rows))
    assert (fragments == _cute((32, 2, 4), (2, 1, 64))).all()
