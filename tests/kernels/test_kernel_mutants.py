"""The emulated tests must notice a kernel that lacks a barrier, a wait or a bounds check."""

import re
from dataclasses import replace

import pytest
from kernel_cases import CASES
from kernel_emulator import SHIPPED, Order, build_object, link, stage

# Which kernels to try, the file, an expression in it, and what takes that expression's place.
MUTANTS = [
    ("correlation_mma_large", "correlation_mma.cu", "await_copies<Stages - 2>()", "void()"),
    ("correlation_mma_medium", "correlation_mma.cu", "cp_async_wait<Pending>()",
     "cp_async_wait<Pending + 1>()"),
    ("correlation_mma_large", "correlation_mma.cu", "cp_async_commit()", "void()"),
    ("correlation_mma_large", "correlation_mma.cu", "(column / 2 % kStepChunks)", "0"),
    ("correlation_mma_large", "correlation_mma.cu", "c + first_channel() < channels_", "true"),
    ("correlation_mma_large", "correlation_mma.cu", "c == kDisplacements - 1", "false"),
    ("correlation_mma_small", "correlation_mma.cu", "c < image.channels", "true"),
    ("correlation_mma_tiny", "correlation_mma.cu", "pixel < Pixels", "true"),
    ("correlation_mma_tiny", "correlation_mma.cu", "column < count", "column + 1 < count"),
    ("correlation_mma_tiny", "cost_volume.cuh", "pixel >= Pixels", "pixel >= kStrip"),
    ("correlation_large_f32", "correlation.cu", "y >= costs.height", "false"),
    ("correlation_medium_f16", "correlation.cu", "x + i >= costs.width", "false"),
    ("correlation_small_f32", "cost_volume.cuh", "origin.x + pixel >= costs.width", "false"),
    ("correlation_large_f32", "window.cuh", "can_hold<Quad>(source)", "true"),
    ("correlation_medium_f32", "window.cuh", "i < run", "true"),
    ("correlation_large_f16", "window.cuh", "c_ < image_.channels", "true"),
    ("gradient_f32", "gradient.cu", "gradient.contains(y + pixel, x)", "true"),
    ("gradient_f16", "tensor.cuh", "can_hold<Pack<T, 4>>(target)", "true"),
    ("warp_scalar_f32", "tensor.cuh", "within(y, height)", "y < height"),
    ("warp_vector_f16", "tensor.cuh", "within(x, width)", "x >= 0"),
    ("warp_scalar_f16", "tensor.cuh", "c < stored_channels", "true"),
    ("warp_vector_f16", "warp.cu", "c + i < features.channels ? sum : 0.0f", "sum"),
    ("warp_vector_f32", "warp.cu", "fmaxf(x, -reach)", "x"),
    ("compose_flow_f32", "warp.cu", "!composed.contains(y, x)", "false"),
    ("warp_vector_f16", "warp.cu", "static_cast<int>(option) & 1", "option != 0"),
    ("warp_scalar_f16", "warp.cu", "static_cast<int>(option) & 2", "0"),
    ("warp_scalar_f32", "warp.cu", "share * size - 0.5f", "share * size"),
    ("compose_flow_f16", "warp.cu", "pixel * size / (size - 1) - 0.5f", "pixel"),
    ("compose_flow_f32", "warp.cu", "pixel * size / (size - 1)", "pixel"),
    ("compose_warp_vector_f16", "warp.cu", "place < rows * columns", "true"),
    ("compose_warp_vector_f16", "warp.cu", "index < 0 ? 0 : min(index, extent - 1)", "index"),
    ("compose_warp_vector_f32", "warp.cu", "x % 2 ? 1 : -1", "1"),
    ("compose_warp_vector_f32", "warp.cu", "step->offset_is_half", "false"),
    ("compose_warp_scalar_f16", "warp.cu", "y % 2 ? columns : -columns", "-columns"),
    ("compose_warp_scalar_f16", "warp.cu", "Columns / 2 + 2", "Columns / 2 + 1"),
    ("compose_warp_scalar_f32", "warp.cu", "Rows / 2 + 2", "Rows / 2 + 1"),
    ("compose_warp_scalar_f32", "warp.cu", "stepped.contains(y, x)", "true"),
]  # fmt: skip

_BARRIER_USERS = {
    "correlation_mma.cu": "correlation_mma_large",
    "correlation.cu": "correlation_large_f32",
    "cost_volume.cuh": "correlation_small_f32",
    "gradient.cu": "gradient_f32",
    "warp.cu": "compose_warp_vector_f16",
}
MUTANTS += [
    (_BARRIER_USERS[path.name], path.name, barrier, "void()")
    for path in sorted(SHIPPED.iterdir())
    if path.name != "convolution.cu"  # test_convolution.py removes its barrier.
    for barrier in re.findall(r"__syncthreads\(\);.*", path.read_text())
]


@pytest.fixture(scope="module")
def mutable(emulator_objects, tmp_path_factory):
    """One program holds all the mutants, each behind a run-time switch."""
    folder = stage(tmp_path_factory.mktemp("mutants"))
    for number, (_, file, original, mutation) in enumerate(MUTANTS, 1):
        source = (folder / file).read_text()
        assert original in source, f"{file} no longer has `{original}`"
        expression, semicolon, comment = original.partition(";")
        switch = f"(active_mutant == {number} ? {mutation} : ({expression})){semicolon}{comment}"
        (folder / file).write_text(source.replace(original, switch))
    objects = {path.name: build_object(folder / path.name) for path in SHIPPED.glob("*.cu")}
    return link(folder / "emulator", (emulator_objects | objects).values())


def test_the_program_is_right_with_no_mutant_active(mutable):
    for kernel in {kernel for kernel, *_ in MUTANTS}:
        next(case for case in CASES if case.kernel == kernel).check(mutable)


@pytest.mark.parametrize(
    "index", range(len(MUTANTS)), ids=[f"{file}: {text}" for _, file, text, _ in MUTANTS]
)
def test_mutant_is_caught(mutable, index):
    def run_cases():
        for case in CASES:
            if case.kernel == MUTANTS[index][0]:
                case.check(replace(mutable, mutant=index + 1, order=Order.SHUFFLED))

    with pytest.raises(AssertionError):
        run_cases()
