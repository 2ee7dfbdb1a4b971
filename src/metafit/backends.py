"""What each back end can do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Precision = Literal["fp32", "fp16", "int8", "fp8"]
TargetName = Literal["auto", "tensorrt", "cuda", "cpu"]
BackendName = Literal[
    "tensorrt",
    "tensorrt-rtx",
    "onnxruntime-cuda",
    "pytorch-cuda",
    "onnxruntime",
    "openvino",
    "pytorch",
]

QUANTISED = ("int8", "fp8")


@dataclass(frozen=True)
class BackendTraits:
    target: TargetName
    extra: str
    library: str
    module: str
    """The module under `metafit.runtime` whose `open_backend` loads a bundle."""
    precisions: tuple[Precision, ...]
    triton: str | None
    """The Triton back end that can load its stages, if there is one."""
    runs_functions: bool = True
    quantises_results: bool = False
    """Whether its 8-bit convolutions need a quantised result and an integer bias."""

    @property
    def on_gpu(self) -> bool:
        return self.target != "cpu"

    @property
    def builds_engines(self) -> bool:
        return self.target == "tensorrt"

    @property
    def float_precision(self) -> Precision:
        """The default precision, also used for the layers that quantisation leaves out."""
        return "fp16" if self.on_gpu else "fp32"


_ALL: tuple[Precision, ...] = ("fp32", "fp16", "int8", "fp8")

# fmt: off
BACKENDS: Mapping[BackendName, BackendTraits] = {
    "tensorrt": BackendTraits(
        "tensorrt", "tensorrt", "tensorrt", "gpu.tensorrt", _ALL, triton="tensorrt"),
    "tensorrt-rtx": BackendTraits(
        "tensorrt", "tensorrt-rtx", "tensorrt_rtx", "gpu.tensorrt", _ALL, triton=None),
    "onnxruntime-cuda": BackendTraits(
        "cuda", "cuda", "onnxruntime", "gpu.onnxruntime_cuda", ("fp32", "fp16"),
        triton="onnxruntime"),
    "pytorch-cuda": BackendTraits(
        "cuda", "pytorch-cuda", "torch", "gpu.pytorch_cuda", ("fp32", "fp16"),
        triton="onnxruntime"),
    "openvino": BackendTraits(  # On a CPU it drops FP16's rounding.
        "cpu", "cpu", "openvino", "openvino_cpu", ("fp32", "int8"),
        triton="onnxruntime", runs_functions=False),
    "onnxruntime": BackendTraits(
        "cpu", "cpu", "onnxruntime", "onnxruntime_cpu", ("fp32", "fp16", "int8"),
        triton="onnxruntime", quantises_results=True),
    "pytorch": BackendTraits(
        "cpu", "pytorch", "torch", "pytorch_cpu", ("fp32", "fp16"), triton="onnxruntime"),
}
"""The back ends, in order of preference."""
# fmt: on


def can_load(backend: BackendName, built_for: BackendName) -> bool:
    """Tell whether `backend` runs a bundle that was built for `built_for`.

    ONNX Runtime reads every ONNX bundle; the other libraries need stages made for them.
    """
    reader, writer = BACKENDS[backend], BACKENDS[built_for]
    reads_onnx = reader.library == "onnxruntime" and not writer.builds_engines
    return reads_onnx or reader.library == writer.library
