"""ONNX Runtime's CUDA provider. The custom nodes run as their standard-op functions."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from cuda.bindings import driver as cuda

from metafit.bundle import Bundle
from metafit.bundle.manifest import Stage
from metafit.errors import BackendError
from metafit.extras import install_command
from metafit.plugins.driver import call, check_driver, open_device
from metafit.runtime.backend import Backend
from metafit.runtime.gpu.backend import GpuBackend
from metafit.runtime.gpu.lane import Enqueue, Executor

log = logging.getLogger(__name__)

_PROVIDER = "CUDAExecutionProvider"
# Arithmetic on shapes belongs on the CPU; these do not.
_HEAVY_OPS = {"Conv", "ConvTranspose", "GridSample", "InstanceNormalization", "MatMul", "Resize"}


def open_backend(bundle: Bundle, device: int = 0) -> Backend:
    check_installation()
    gpu = open_device(device)
    onnxruntime.preload_dlls()  # It does not look among pip's CUDA and cuDNN by itself.
    return GpuBackend(bundle.network, gpu, lambda: _Sessions(bundle, device))


def check_installation() -> None:
    """Raise unless this ONNX Runtime has a CUDA provider, and one that the driver can run."""
    built_for = getattr(onnxruntime, "cuda_version", "")  # Empty in the CPU's package.
    check_driver("cuda", int(built_for.partition(".")[0]) if built_for else None)
    if _PROVIDER not in onnxruntime.get_available_providers():
        raise BackendError(
            "the installed ONNX Runtime has no CUDA provider; its two packages overwrite each "
            f"other.\nIn metafit's checkout: {install_command('cuda')}"
        )


class _Sessions(Executor):
    """Sessions have their own streams, so the host waits between stages.

    A session plans every convolution again whenever its shapes change (onnxruntime#23006). So each
    power of two has its own, and a batch of 7 runs as 4 + 2 + 1. Both lanes share them.
    """

    capturable = False

    def __init__(self, bundle: Bundle, device: int) -> None:
        self._device = device
        self._sessions = {
            (stage.name, 2**bit): _session(bundle, stage, 2**bit, device)
            for stage in bundle.network.stages
            for bit in range(bundle.network.max_batch.bit_length())
        }

    def bind(self, stage: Stage, batch: int, addresses: Mapping[str, int], scratch: int) -> Enqueue:
        sizes = [2**bit for bit in reversed(range(batch.bit_length())) if batch >> bit & 1]
        parts = [
            self._bind_part(stage, sum(sizes[:at]), size, addresses)
            for at, size in enumerate(sizes)
        ]

        def run(stream: int) -> None:
            call(cuda.cuStreamSynchronize, cuda.CUstream(stream))
            try:
                for part in parts:
                    part()  # It returns when the outputs are written.
            except Exception as error:  # Its errors have no common base.
                raise BackendError(
                    f"ONNX Runtime cannot run {stage.file}: {_one_line(error)}"
                ) from error

        return run

    def _bind_part(
        self, stage: Stage, first: int, size: int, addresses: Mapping[str, int]
    ) -> Callable[[], None]:
        session = self._sessions[stage.name, size]
        binding = session.io_binding()
        for specs, bind in (stage.inputs, binding.bind_input), (stage.outputs, binding.bind_output):
            for spec in specs:
                layout = (np.dtype(spec.dtype).type, (size, *spec.shape))
                address = addresses[spec.name] + first * spec.nbytes
                bind(spec.name, "cuda", self._device, *layout, address)
        return partial(session.run_with_iobinding, binding)

    def describe(self) -> dict[str, str]:
        return {"onnxruntime": onnxruntime.__version__}

    def close(self) -> None:
        self._sessions.clear()


def _session(bundle: Bundle, stage: Stage, batch: int, device: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_free_dimension_override_by_name("batch", batch)
    settings = {
        "device_id": device,
        # At 0, no convolution runs on the tensor cores, not even in FP16.
        "use_tf32": int(bundle.network.precision != "fp32"),
        # The default search times every algorithm in every session.
        "cudnn_conv_algo_search": "HEURISTIC",
    }
    try:
        session = onnxruntime.InferenceSession(
            bundle.folder / stage.file, options, [(_PROVIDER, settings)], enable_fallback=0
        )
    except Exception as error:
        raise BackendError(f"ONNX Runtime cannot load {stage.file}: {_one_line(error)}") from error
    if _PROVIDER not in session.get_providers():
        raise BackendError(
            "ONNX Runtime could not start its CUDA provider, most often for want of CUDA or "
            f"cuDNN.\nIn metafit's checkout: {install_command('cuda')}"
        )
    on_cpu = _HEAVY_OPS.intersection(
        node.op_type
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name != _PROVIDER
        for node in part.get_nodes()
    )
    if on_cpu and batch == 1:
        log.warning("ONNX Runtime runs %s of %s on the CPU", ", ".join(sorted(on_cpu)), stage.file)
    return session


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:400]
