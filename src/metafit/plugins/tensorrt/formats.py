"""The memory layouts that the plugins ask of TensorRT, by the names of `TensorFormat`."""

WIDE = 8
"""From this many channels on, a tensor lies between convolutions, which work channels-last."""


def accepted_formats(dtype: str, channels: int, unpadded: bool) -> tuple[str, ...]:
    """The kernels take any layout; offering few keeps TensorRT from choosing a slow one."""
    if unpadded and (dtype == "float16" or channels >= WIDE):
        return ("HWC",)
    if dtype == "float16":
        return ("HWC8",) if channels >= WIDE else ("LINEAR", "HWC8")
    return ("LINEAR",)


def pitch(format_name: str, channels: int) -> int:
    """`DeviceTensor.pitch` for a tensor in this format."""
    return {"LINEAR": 0, "HWC": channels, "HWC8": -(-channels // 8) * 8}[format_name]


def fits_hwc8(dtype: str, channels: int) -> bool:
    """Whether HWC8 holds such a tensor without padding, and so is plain N × H × W × C."""
    return dtype == "float16" and channels % 8 == 0
