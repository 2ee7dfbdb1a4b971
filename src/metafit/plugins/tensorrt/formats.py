"""The memory layouts that the plugins ask of TensorRT, by the names of `TensorFormat`."""

from enum import IntFlag

from metafit.plugins.tensors import DISPLACEMENTS

WIDE = 8
"""From this many channels on, a tensor lies between convolutions, which work channels-last."""

PADDED_COST_CHANNELS = 56


class MemoryFormat(IntFlag):
    """A node's field `layout`. Each flag spares TensorRT-RTX a copy, and implies the first."""

    HWC = 1
    """Use HWC, since TensorRT-RTX needs two copies to reach HWC8."""
    PADDED_COSTS = 2
    """Pad the 49 costs with zeros, since TensorRT-RTX convolves no odd number of channels."""
    PRIVATE_FIRST = 4
    """`private(0)`. Higher bits stand for the other inputs, and then the outputs."""

    @staticmethod
    def private(at: int) -> "MemoryFormat":
        """Return the flag for a tensor that only plugins touch, which is HWC but declared LINEAR.

        Between two plugins, TensorRT-RTX copies a tensor of any other format.
        """
        return MemoryFormat(MemoryFormat.PRIVATE_FIRST << at)

    @property
    def cost_channels(self) -> int:
        return PADDED_COST_CHANNELS if MemoryFormat.PADDED_COSTS in self else DISPLACEMENTS


def accepted_formats(dtype: str, channels: int, layout: MemoryFormat, at: int) -> tuple[str, ...]:
    """List the formats to offer for tensor `at`: few, so that TensorRT picks no slow one."""
    if MemoryFormat.private(at) in layout:
        return ("LINEAR",)
    if layout and (dtype == "float16" or channels >= WIDE):
        return ("HWC",)
    if dtype == "float16":
        return ("HWC8",) if channels >= WIDE else ("LINEAR", "HWC8")
    return ("LINEAR",)


def pitch(format_name: str, channels: int) -> int:
    """Return `DeviceTensor.pitch` for a tensor in this format."""
    return {"LINEAR": 0, "HWC": channels, "HWC8": -(-channels // 8) * 8}[format_name]


def fits_hwc8(dtype: str, channels: int) -> bool:
    """Whether HWC8 holds such a tensor without padding, and so is plain N × H × W × C."""
    return dtype == "float16" and channels % 8 == 0
