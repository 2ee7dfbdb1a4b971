"""The records in a bundle's `manifest.json`."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from metafit.backends import BackendName, Precision
from metafit.bundle.signature import Corners, OldClothes, Signature

FORMAT_VERSION = 3

PROBE_FILE = "probe.npz"

_ITEM_BYTES = {"float16": 2, "float32": 4, "int32": 4, "int64": 8}  # `--help` must not load NumPy

CHECKSUM = "checksum"
"""The last stage's output of a few sums, which show a NaN that 8-bit pixels would hide."""


@dataclass(frozen=True)
class TensorSpec:
    """The name, type and shape of a stage's input or output."""

    name: str
    dtype: Literal["bool", "uint8", "int8", "int32", "int64", "float16", "float32"]
    shape: tuple[int, ...]
    """The shape of one item, without the batch axis."""
    channels_last: bool = False
    """A feature map stored H × W × C, where PyTorch has C × H × W."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _ITEM_BYTES.get(self.dtype, 1)


@dataclass(frozen=True)
class Stage:
    """One `.onnx` or `.engine` file, with its inputs and outputs."""

    name: str
    file: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


@dataclass(frozen=True)
class BundledNetwork:
    """One network of a bundle: its weights' identity, its stages and its floors."""

    architecture: str
    checkpoint_sha256: str
    corners: Corners
    precision: Precision
    max_batch: int
    signature: Signature
    stages: tuple[Stage, ...]
    """In an order in which they can run."""
    probe: str
    """The file of the probe's inputs, with PyTorch's answer."""
    probe_floor: float
    """The lowest score that the probe may get, in the measure of the signature's result."""
    mean_floor: float | None = None
    """For an 8-bit network: the lowest mean score over photos that it was built for."""
    fp32_layers: tuple[str, ...] = ()
    """The layers of an FP16 network that the build returned to FP32."""

    @property
    def file_prefix(self) -> str:
        """What its files' names start with: nothing for a bundle's first network."""
        return self.probe.removesuffix(PROBE_FILE)

    old_clothes: OldClothes = "remove"
    """The default for this network: "keep" for one that paints skin badly."""

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        return {spec.name: spec for stage in self.stages for spec in stage.inputs + stage.outputs}

    def stage(self, name: str) -> Stage:
        return next(stage for stage in self.stages if stage.name == name)

    def encoding_bytes(self, photo: str) -> int:
        """The size of one encoding of this photo, or of its pixels if it has no encoder."""
        for cut in self.signature.cuts:
            if cut.photo == photo:
                return sum(spec.nbytes for spec in self.stage(cut.stage).outputs)
        return sum(self.tensors[x.pixels].nbytes for x in self.signature.photos[photo])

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

    def check_wiring(self) -> None:
        """Raise ValueError unless the stages fit together. No hash covers formats 1 and 2."""
        signature = self.signature
        if self.max_batch < 1 or not math.isfinite(self.probe_floor):
            raise ValueError("max_batch is under 1, or the probe's floor is no number")
        names = [cut.stage for cut in signature.cuts]
        if [stage.name for stage in self.stages] != names or not signature.outputs:
            raise ValueError(f"its stages are not {', '.join(names)}, or give nothing")
        known = {TensorSpec(x.pixels, "uint8", (*x.size, x.channels)) for x in signature.inputs}
        for stage in self.stages:
            for spec in set(stage.inputs) - known:
                raise ValueError(f"nothing makes {spec.name} as stage {stage.name} reads it")
            known.update(stage.outputs)
        self.plan([x.pixels for x in signature.inputs], signature.results)


@dataclass(frozen=True)
class Manifest:
    """What a bundle was built for, its files, and its networks."""

    format_version: int
    backend: BackendName
    gpu: str | None
    """What the engines were built for, such as `sm_90 (NVIDIA H100)`; None for ONNX stages."""
    native_plugins: bool
    """The engines carry the C++ plugin library, so they load outside Python."""
    executed_at_build: bool
    """False if the machine that built the bundle could not run it."""
    rebuild_command: str
    libraries: dict[str, str]
    files: dict[str, str]
    """The SHA-256 of every file that the bundle needs."""
    networks: dict[str, BundledNetwork]
    """The networks by job. The first is the main one, and the others are its helpers."""
