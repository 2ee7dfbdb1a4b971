"""Which GPUs an engine is built for."""

import logging
import re
from dataclasses import dataclass

from metafit.backends import Precision
from metafit.errors import BackendError, InputError
from metafit.extras import tensorrt_cuda
from metafit.plugins.compiler import OLDEST_SM
from metafit.plugins.driver import Device, check_driver, device_count, open_device
from metafit.plugins.tensorrt import library

log = logging.getLogger(__name__)

_OLDEST_FP8_SM = 89
_TURING = 75
# NVIDIA advises against sharing an engine with SM 75, which slows the newer GPUs down.
_OLDEST_PORTABLE_SM = 80


@dataclass(frozen=True)
class GpuTarget:
    sms: tuple[int, ...]
    device: Device | None
    """This machine's GPU, if it is one of them."""

    def __str__(self) -> str:
        names = ", ".join(f"sm_{sm}" for sm in self.sms)
        return f"{names} ({self.device.name})" if self.device else names


def choose_target(gpu: str | None, device_index: int, precision: Precision) -> GpuTarget:
    """Choose the GPUs to build for, and refuse those where the engines would not work."""
    target = _find_target(gpu, device_index, precision)
    if target.device:
        check_driver(library.loaded_name(), tensorrt_cuda(library.loaded_name()))
    if library.is_rtx():
        _review_for_rtx(target, precision)
    return target


def _find_target(gpu: str | None, device_index: int, precision: Precision) -> GpuTarget:
    """Take the GPU asked for, else this machine's, else all that one TensorRT-RTX engine serves."""
    asked = None if gpu is None else _parse(gpu)
    device = _device(device_index)
    oldest = _OLDEST_FP8_SM if precision == "fp8" else OLDEST_SM
    if not library.is_rtx() and (device is None or asked not in (None, device.sm)):
        found = f"this one is sm_{device.sm}" if device else "there is none here"
        raise BackendError(
            f"TensorRT builds on the kind of GPU that will run the engines, and {found}.\n"
            "Use --backend tensorrt-rtx, which builds without one, or --target cpu."
        )
    sm = asked or (device.sm if device else None)
    if sm is None:
        oldest = max(oldest, _OLDEST_PORTABLE_SM)
        return GpuTarget(tuple(sm for sm in library.rtx_sms() if sm >= oldest), None)
    if device is None or device.sm != sm:
        device, known = None, library.rtx_sms()
        if sm not in known:
            raise InputError(
                f"TensorRT-RTX builds for {GpuTarget(known, None)}, not sm_{sm}.\n"
                "Build on that GPU, with --backend tensorrt."
            )
    if sm < oldest:
        raise InputError(f"{precision} engines need a GPU of sm_{oldest} or newer, not sm_{sm}")
    return GpuTarget((sm,), device)


def _review_for_rtx(target: GpuTarget, precision: Precision) -> None:
    if precision == "int8" and _TURING in target.sms:
        raise InputError(
            f"TensorRT-RTX has no INT8 on sm_{_TURING}: it would convolve in FP16, between twice "
            "as many launches.\nUse --precision fp16, or --backend tensorrt."
        )
    if precision in ("int8", "fp8"):
        log.warning(
            "on TensorRT-RTX, %s takes about 40%% more launches than fp16 and may be slower; "
            "time both with metafit-bench",
            precision,
        )
    if not set(target.sms) <= set(library.rtx_sms()):
        log.warning("TensorRT-RTX is not made for %s; %s", target, library.instead_of_rtx())


def _parse(gpu: str) -> int:
    found = re.fullmatch(r"(?:sm[_ ]?)?([1-9]\d?)\.?(\d)", gpu.strip().lower())
    if not found:
        raise InputError(f"name the GPU by its compute capability, such as sm_86, not {gpu!r}")
    return int(found[1] + found[2])


def _device(index: int) -> Device | None:
    try:
        device_count()
    except BackendError:
        return None
    return open_device(index)
