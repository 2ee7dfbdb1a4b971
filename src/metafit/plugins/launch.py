"""Launches the kernels on pointers and a stream. Knows neither TensorRT nor PyTorch.

kernels = launcher(open_device(0))
kernels.load(Operation.CORRELATION)                       # compiles, or reads the cache
kernels.launch(Operation.CORRELATION, a, b, result, stream, 0.1)
"""

import ctypes
import functools
import threading
from typing import Any

from cuda.bindings import driver as cuda

from metafit.errors import InputError
from metafit.plugins import compiler, convolution, plan
from metafit.plugins.driver import Device, call, check_driver
from metafit.plugins.tensors import DeviceTensor, Operation, Step, check

_MAX_BLOCKS = 2**31 - 1
_SHARED_LIMIT = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


class Launcher:
    """The kernels of one GPU. Any thread may use it, whatever context is current there."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._modules: dict[str, Any] = {}
        self._functions: dict[str, Any] = {}
        self._loading = threading.Lock()

    def load(self, *operations: Operation) -> None:
        """Load every kernel of these operations, so that `launch` only ever enqueues."""
        for kernel in plan.KERNELS.values():
            if kernel.name.startswith(operations):
                self._function(kernel)

    def launch(
        self,
        operation: Operation,
        first: DeviceTensor,
        second: DeviceTensor,
        result: DeviceTensor,
        stream: int,
        option: float = 1.0,
        step: Step | None = None,
    ) -> None:
        """Enqueue one kernel. `Operation` says what the inputs and `option` are.

        After `load`, this neither compiles, allocates nor waits, so it can be captured in a graph.
        """
        check(operation, first, second, result, step)
        kernel = plan.choose(operation, first, second, result, self.device.multiprocessors)
        blocks = kernel.blocks(result)
        if blocks > _MAX_BLOCKS:
            raise InputError(f"{result.shape} is too large for one {operation}: split the batch.")
        arguments = plan.Arguments(first, second, result, option, step)
        self._enqueue(kernel, blocks, arguments.pointers, stream)

    def convolve(
        self, layer: convolution.Layer, parameters: int, operands: convolution.Operands, stream: int
    ) -> None:
        """Enqueue one layer. The first call loads the kernels, and cannot be captured."""
        argument = convolution.argument(layer, parameters, operands)
        tile = convolution.choose(layer, operands.result, self.device.multiprocessors)
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(argument))
        blocks = tile.blocks(layer, operands.result)
        self._enqueue(tile.kernel, blocks, pointers, stream, overlaps=True)

    def _enqueue(
        self, kernel: plan.Kernel, blocks: int, pointers: Any, stream: int, overlaps: bool = False
    ) -> None:
        if not blocks:
            return
        config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
        config.sharedMemBytes, config.hStream = kernel.shared_bytes, cuda.CUstream(stream)
        if overlaps and self.device.sm >= 90:  # See `await_earlier_kernels` in kernels/ptx.cuh.
            overlap = cuda.CUlaunchAttribute()
            overlap.id = (
                cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            )
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1
        function = self._function(kernel)
        with self.device.current():
            call(cuda.cuLaunchKernelEx, config, function, ctypes.addressof(pointers), 0)

    def _function(self, kernel: plan.Kernel) -> Any:
        if kernel.name not in self._functions:
            with self._loading, self.device.current():
                if kernel.source not in self._modules:
                    check_driver("kernels")
                    cubin = compiler.cached_cubin(kernel.source, self.device.sm)
                    self._modules[kernel.source] = call(cuda.cuModuleLoadData, cubin)
                module = self._modules[kernel.source]
                function = call(cuda.cuModuleGetFunction, module, kernel.name.encode())
                call(cuda.cuFuncSetAttribute, function, _SHARED_LIMIT, kernel.shared_bytes)
                self._functions[kernel.name] = function
        return self._functions[kernel.name]


@functools.cache
def launcher(device: Device) -> Launcher:
    """Return the process's one launcher for that GPU."""
    return Launcher(device)
