"""Choosing a kernel and its number of blocks. This is pure arithmetic, so tests need no GPU.

Every kernel has the signature of `KERNEL` in kernels/tensor.cuh, and a one-dimensional grid,
in which each block writes one tile of the result.
"""

import ctypes
from dataclasses import dataclass

from metafit.plugins.tensors import DeviceTensor, Operation, Step


@dataclass(frozen=True)
class Kernel:
    name: str
    source: str
    threads: int
    shared_bytes: int
    tile: tuple[int, int, int]  # Channels (0 for all), rows and columns of the result.

    def blocks(self, result: DeviceTensor) -> int:
        count, _, height, width = result.shape
        for extent, step in zip((result.stored_channels, height, width), self.tile, strict=True):
            count *= -(-extent // step) if step else 1
        return count


KERNELS = {
    kernel.name: kernel
    for kernel in [
        Kernel("correlation_mma_large", "correlation_mma.cu", 128, 55808, (0, 8, 16)),
        Kernel("correlation_mma_medium", "correlation_mma.cu", 128, 44032, (0, 4, 8)),
        Kernel("correlation_mma_small", "correlation_mma.cu", 128, 896, (7, 1, 8)),
        Kernel("correlation_mma_tiny", "correlation_mma.cu", 128, 224, (7, 1, 2)),
        Kernel("correlation_large_f16", "correlation.cu", 224, 29184, (0, 8, 32)),
        Kernel("correlation_large_f32", "correlation.cu", 224, 29184, (0, 8, 32)),
        Kernel("correlation_medium_f16", "correlation.cu", 224, 17920, (0, 8, 16)),
        Kernel("correlation_medium_f32", "correlation.cu", 224, 17920, (0, 8, 16)),
        Kernel("correlation_small_f16", "correlation.cu", 256, 7168, (7, 1, 8)),
        Kernel("correlation_small_f32", "correlation.cu", 256, 7168, (7, 1, 8)),
        Kernel("gradient_f16", "gradient.cu", 128, 19840, (64, 8, 32)),
        Kernel("gradient_f32", "gradient.cu", 128, 19840, (64, 8, 32)),
        Kernel("warp_vector_f16", "warp.cu", 256, 0, (128, 4, 8)),
        Kernel("warp_vector_f32", "warp.cu", 256, 0, (64, 4, 8)),
        Kernel("warp_scalar_f16", "warp.cu", 128, 0, (8, 4, 32)),
        Kernel("warp_scalar_f32", "warp.cu", 128, 0, (8, 4, 32)),
        Kernel("compose_flow_f16", "warp.cu", 128, 0, (0, 4, 32)),
        Kernel("compose_flow_f32", "warp.cu", 128, 0, (0, 4, 32)),
        Kernel("compose_warp_vector_f16", "warp.cu", 256, 256, (128, 4, 8)),
        Kernel("compose_warp_vector_f32", "warp.cu", 256, 256, (64, 4, 8)),
        Kernel("compose_warp_scalar_f16", "warp.cu", 128, 1024, (8, 4, 32)),
        Kernel("compose_warp_scalar_f32", "warp.cu", 128, 1024, (8, 4, 32)),
    ]
}


def candidates(
    operation: Operation, first: DeviceTensor, second: DeviceTensor, result: DeviceTensor
) -> list[str]:
    """List the kernels that can take these tensors, largest tile first."""
    typed = second if operation is Operation.COMPOSE_FLOW else first
    suffix = "f16" if typed.dtype == "float16" else "f32"
    if operation is Operation.CORRELATION:
        in_chunks = first.is_vectorised and second.is_vectorised and first.shape[1] % 8 == 0
        if suffix == "f16" and in_chunks:
            return [f"correlation_mma_{size}" for size in ("large", "medium", "small", "tiny")]
        return [f"correlation_{size}_{suffix}" for size in ("large", "medium", "small")]
    if operation in (Operation.WARP, Operation.COMPOSE_WARP):
        kind = "vector" if first.is_vectorised and result.is_vectorised else "scalar"
        return [f"{operation}_{kind}_{suffix}"]
    return [f"{operation}_{suffix}"]


def choose(
    operation: Operation,
    first: DeviceTensor,
    second: DeviceTensor,
    result: DeviceTensor,
    multiprocessors: int,
) -> Kernel:
    """Pick the largest tile that gives half the multiprocessors a block, or else the smallest."""
    kernels = [KERNELS[name] for name in candidates(operation, first, second, result)]
    return next((k for k in kernels if 2 * k.blocks(result) >= multiprocessors), kernels[-1])


class TensorArgument(ctypes.Structure):
    """`Tensor` of kernels/tensor.cuh."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int) for name in ("batch", "channels", "height", "width", "pitch")),
    )


class StepArgument(ctypes.Structure):
    """`Step` of kernels/tensor.cuh."""

    _fields_ = (
        ("offset", TensorArgument),
        ("flow", TensorArgument),
        ("offset_is_half", ctypes.c_int),
    )


class Arguments:
    """A kernel's arguments as `cuLaunchKernel` takes them: `pointers` lives as long as this."""

    def __init__(
        self,
        first: DeviceTensor,
        second: DeviceTensor,
        result: DeviceTensor,
        option: float,
        step: Step | None = None,
    ) -> None:
        self.tensors = [tensor_argument(tensor) for tensor in (first, second, result)]
        self._option = ctypes.c_float(option)
        self.step = StepArgument()
        if step:
            self.step = StepArgument(*map(tensor_argument, step), step.offset.dtype == "float16")
        values = (*self.tensors, self._option, self.step)
        self.pointers = (ctypes.c_void_p * 5)(*map(ctypes.addressof, values))


def tensor_argument(tensor: DeviceTensor) -> TensorArgument:
    return TensorArgument(tensor.pointer, *tensor.shape, tensor.pitch)
