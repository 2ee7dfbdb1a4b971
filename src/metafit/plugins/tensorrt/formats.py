"""The memory layouts that the plugins ask of TensorRT, by the names of `TensorFormat`."""

WIDE = 8
"""From this many channels on, a tensor lies between convolutions, which work channels-last."""


def accepted_formats(dtype: str, channels: int, rtx: bool) -> tuple[str, ...]:
    """The kernels take any layout; offering few keeps TensorRT from choosing a slow one."""
    if rtx:
        # It times nothing and takes the first on offer. It reaches HWC8 by two copies.
        return ("HWC",) if dtype == "float16" or channels >= WIDE else ("LINEAR",)
    if dtype == "float16":
        return ("HWC8",) if channels >= WIDE else ("LINEAR", "HWC8")
    return ("LINEAR", "HWC") if channels >= WIDE else ("LINEAR",)


def pitch(format_name: str, channels: int) -> int:
    """`DeviceTensor.pitch` for a tensor in this format."""
    return {"LINEAR": 0, "HWC": channels, "HWC8": -(-channels // 8) * 8}[format_name]
