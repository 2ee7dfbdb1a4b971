"""What a bundle says of itself, in `manifest.json`."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

FORMAT_VERSION = 1

Precision = Literal["fp32", "fp16", "int8", "fp8"]
Corners = Literal["aligned", "unaligned"]
"""Whether a flow's -1 and 1 are the centres of the outermost pixels, or their outer edges."""
TargetName = Literal["auto", "tensorrt", "cuda", "cpu"]
BackendName = Literal["tensorrt", "tensorrt-rtx", "onnxruntime-cuda", "onnxruntime", "openvino"]


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: Literal["uint8", "int8", "float16", "float32"]
    shape: tuple[int, ...]
    """Of one item: the batch axis comes before it."""
    channels_last: bool = False
    """A feature map stored H × W × C, where PyTorch has C × H × W."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * {"float32": 4, "float16": 2}.get(self.dtype, 1)


@dataclass(frozen=True)
class Stage:
    name: str
    file: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


@dataclass(frozen=True)
class Manifest:
    format_version: int
    architecture: str
    checkpoint_sha256: str
    precision: Precision
    size: tuple[int, int]
    max_batch: int
    backend: BackendName
    gpu: str | None
    """What the engines were built for, such as `sm_90 (NVIDIA H100)`; None for ONNX stages."""
    native_plugins: bool
    """The engines carry the C++ plugin library, so they load outside Python."""
    stages: tuple[Stage, ...]
    """In an order in which they can run."""
    files: dict[str, str]
    """The SHA-256 of every file that the bundle needs."""
    libraries: dict[str, str]
    probe_floor_db: float
    executed_at_build: bool
    """False if the machine that built the bundle could not run it."""
    rebuild_command: str
    corners: Corners = "aligned"
    mean_floor_db: float | None = None
    """What an 8-bit bundle's pictures were held to, as a mean over photos."""
    fp32_layers: tuple[str, ...] = ()
    """Those that an FP16 bundle could not have in FP16."""

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        return {spec.name: spec for stage in self.stages for spec in stage.inputs + stage.outputs}

    def stage(self, name: str) -> Stage:
        return next(stage for stage in self.stages if stage.name == name)

    def output_bytes(self, stage: str) -> int:
        """The size of what a stage makes of one item."""
        return sum(spec.nbytes for spec in self.stage(stage).outputs)

    def plan(self, given: Collection[str], wanted: Collection[str]) -> tuple[Stage, ...]:
        """The stages that must run, in order, to get `wanted` from `given`."""
        missing = set(wanted) - set(given)
        needed = []
        for stage in reversed(self.stages):
            made = {spec.name for spec in stage.outputs}
            if missing & made:
                needed.append(stage)
                missing = (missing - made) | ({spec.name for spec in stage.inputs} - set(given))
        if missing:
            raise ValueError(f"no stage makes {', '.join(sorted(missing))}, and it was not given")
        return tuple(reversed(needed))
