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
from metafit.plugins import compiler, plan
from metafit.plugins.driver import Device, call, check_driver
from metafit.plugins.tensors import DeviceTensor, Operation, Step, check

_MAX_BLOCKS = 2**31 - 1


class Launcher:
    """The kernels of one GPU. Any thread may use it, whatever context is current there."""

    def __init__(self, device: Device) -> None:
        self.device = device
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
        if not blocks:
            return
        function = self._function(kernel)
        arguments = plan.Arguments(first, second, result, option, step)
        with self.device.current():
            call(
                cuda.cuLaunchKernel,
                function,
                *(blocks, 1, 1),
                *(kernel.threads, 1, 1),
                kernel.shared_bytes,
                cuda.CUstream(stream),
                ctypes.addressof(arguments.pointers),
                0,
            )

    def _function(self, kernel: plan.Kernel) -> Any:
        if kernel.name not in self._functions:
            with self._loading:
                if kernel.name not in self._functions:
                    self._load_source(kernel.source)
        return self._functions[kernel.name]

    def _load_source(self, source: str) -> None:
        check_driver("kernels")
        cubin = compiler.cached_cubin(source, self.device.sm)
        shared_limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self.device.current():
            module = call(cuda.cuModuleLoadData, cubin)
            for kernel in plan.KERNELS.values():
                if kernel.source == source:
                    function = call(cuda.cuModuleGetFunction, module, kernel.name.encode())
                    call(cuda.cuFuncSetAttribute, function, shared_limit, kernel.shared_bytes)
                    self._functions[kernel.name] = function


@functools.cache
def launcher(device: Device) -> Launcher:
    """Return the process's one launcher for that GPU."""
    return Launcher(device)
