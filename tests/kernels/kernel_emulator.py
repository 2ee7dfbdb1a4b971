"""Builds the shipped kernel sources with g++ and runs them on host memory, under sanitizers."""

import ctypes
import io
import math
import os
import shutil
import struct
import subprocess
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import metafit.plugins
from metafit.plugins import convolution, plan
from metafit.plugins.tensors import ITEM_BYTES, check

SHIPPED = Path(metafit.plugins.__file__).with_name("kernels")
SUPPORT = Path(__file__).with_name("emulator")

FLAGS = [
    "-std=c++20",
    "-fno-strict-aliasing",
    "-fsanitize=address,alignment,bounds,float-cast-overflow,signed-integer-overflow",
    "-fno-sanitize-recover=all",
]
SANITIZER_OPTIONS = "detect_leaks=0:detect_stack_use_after_return=0:redzone=2048:symbolize=0"


class Order(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    SHUFFLED = 2


class KernelFault(AssertionError):
    """A sanitizer or the emulator stopped the kernel."""


def stage(folder):
    """Put the shipped sources in `folder`, with the emulator's ptx.cuh in place of theirs."""
    shutil.copytree(SHIPPED, folder, dirs_exist_ok=True)
    shutil.copytree(SUPPORT, folder, dirs_exist_ok=True)
    return folder


def build_object(source, sm=80):
    target = source.with_suffix(f".sm{sm}.o")
    # Unoptimised, a kernel makes every access that its source does, and each barrier has one site.
    level = "-O0" if source.suffix == ".cu" else "-O1"
    _gxx(level, f"-D__CUDA_ARCH__={sm}0", "-c", "-x", "c++", source, "-o", target)
    return target


def link(program, objects):
    _gxx(*objects, "-rdynamic", "-ldl", "-o", program)
    return Emulator(program)


def _gxx(*arguments):
    done = subprocess.run(["g++", *FLAGS, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def stored_bytes(tensor, images=None):
    batch = tensor.shape[0] if images is None else images
    return batch * tensor.stored_channels * math.prod(tensor.shape[2:]) * ITEM_BYTES[tensor.dtype]


@dataclass(frozen=True)
class Emulator:
    program: Path
    order: Order = Order.SHUFFLED
    mutant: int = 0
    absent_images: int = 0  # The kernel is told of this many more, before those that exist.

    def launch(self, operation, first, second, result, option, multiprocessors, step=None):
        """What `Launcher.launch` does, for pointers into this process."""
        check(operation, first, second, result, step)
        kernel = plan.choose(operation, first, second, result, multiprocessors)
        self.run(kernel, first, second, result, option, step)

    def run(self, kernel, first, second, result, option, step=None):
        arguments = plan.Arguments(first, second, result, option, step)
        for argument in (*arguments.tensors, arguments.step.offset, arguments.step.flow):
            argument.batch += self.absent_images
        joined = b"".join(map(bytes, arguments.tensors)) + struct.pack("f4x", option)
        blocks, tensors = kernel.blocks(result), (first, second, result, *(step or ()))
        starts = [0, 32, 64, 104, 136]
        memory = {at: self._memory(tensor) for at, tensor in zip(starts, tensors, strict=False)}
        first_block = self.absent_images * blocks // result.shape[0]
        self._execute(kernel, first_block, blocks, joined + bytes(arguments.step), memory)

    def convolve(self, layer, parameters, operands, tile):
        """What `Launcher.convolve` does, with a packed array and in the given tile."""
        argument = convolution.argument(layer, 0, operands)
        memory = {32 * at: self._memory(tensor) for at, tensor in enumerate(operands) if tensor}
        memory[type(argument).parameters.offset] = (parameters.ctypes.data, 0, parameters.nbytes)
        self._execute(tile.kernel, 0, tile.blocks(layer, operands.result), bytes(argument), memory)

    def _memory(self, tensor):
        return tensor.pointer, stored_bytes(tensor, self.absent_images), stored_bytes(tensor)

    def _execute(self, kernel, first_block, blocks, arguments, memory):
        """`memory` gives a pointer, absent bytes and a size for each address in `arguments`."""
        grid = (first_block, blocks, kernel.threads, kernel.shared_bytes)
        request = struct.pack("8i", *grid, self.order, self.mutant, len(arguments), len(memory))
        request += arguments
        for at, (pointer, absent, size) in memory.items():
            request += struct.pack("4q", at, absent, size, pointer % 16)
            request += ctypes.string_at(pointer, size)
        done = subprocess.run(
            [self.program, kernel.name],
            input=request,
            capture_output=True,
            env=os.environ | {"ASAN_OPTIONS": SANITIZER_OPTIONS},
        )
        if done.returncode:
            raise KernelFault(f"{kernel.name}: {done.stderr.decode()}")
        written = io.BytesIO(done.stdout)
        for pointer, _, size in memory.values():
            ctypes.memmove(pointer, written.read(size), size)
