"""Which GPUs an engine is built for."""

import re
from dataclasses import dataclass
from typing import Any

from metafit.errors import BackendError, InputError
from metafit.manifest import Precision
from metafit.plugins.compiler import OLDEST_SM
from metafit.plugins.driver import Device, device_count, open_device
from metafit.plugins.tensorrt import library

_OLDEST_FP8_SM = 89
# NVIDIA advises against sharing an engine with SM 75, which slows the newer GPUs down.
_OLDEST_PORTABLE_SM = 80


@dataclass(frozen=True)
class Target:
    sms: tuple[int, ...]
    device: Device | None
    """This machine's GPU, if it is one of them."""

    def __str__(self) -> str:
        names = ", ".join(f"sm_{sm}" for sm in self.sms)
        return f"{names} ({self.device.name})" if self.device else names


def choose_target(gpu: str | None, device_index: int, precision: Precision) -> Target:
    """For the loaded library: the GPU asked for, else the one here, else all that RTX shares."""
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
        return Target(tuple(sm for sm in rtx_sms(library.loaded()) if sm >= oldest), None)
    if device is None or device.sm != sm:
        device, known = None, rtx_sms(library.loaded())
        if sm not in known:
            raise InputError(
                f"TensorRT-RTX builds for {Target(known, None)}, not sm_{sm}.\n"
                "Build on that GPU, with --backend tensorrt."
            )
    if sm < oldest:
        raise InputError(f"{precision} engines need a GPU of sm_{oldest} or newer, not sm_{sm}")
    return Target((sm,), device)


def rtx_sms(trt: Any) -> tuple[int, ...]:
    """What TensorRT-RTX can build for without having the GPU."""
    names = trt.ComputeCapability.__members__
    return tuple(sorted(int(name[2:]) for name in names if re.fullmatch(r"SM\d+", name)))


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
