"""The memory layouts that the plugins ask of TensorRT, by the names of `TensorFormat`."""

from enum import IntFlag

from metafit.plugins.tensors import DISPLACEMENTS

WIDE = 8
"""From this many channels on, a tensor lies between convolutions, which work channels-last."""

PADDED_COST_CHANNELS = 56


class Layout(IntFlag):
    """A node's field `layout`. Each flag spares TensorRT-RTX a copy, and implies the first."""

    HWC = 1
    """In place of HWC8, which it reaches only by two copies."""
    PADDED_COSTS = 2
    """Channels of zeros follow the 49 costs, since its convolutions take no odd count."""
    PRIVATE_FIRST = 4
    """The higher flags say the same of the other inputs, and then of the outputs."""

    @staticmethod
    def private(at: int) -> "Layout":
        """Only plugins touch tensor number `at`, so it can be HWC but called LINEAR.

        Between two plugins, TensorRT-RTX copies a tensor of any other format.
        """
        return Layout(Layout.PRIVATE_FIRST << at)

    @property
    def cost_channels(self) -> int:
        return PADDED_COST_CHANNELS if Layout.PADDED_COSTS in self else DISPLACEMENTS


def accepted_formats(dtype: str, channels: int, layout: Layout, at: int) -> tuple[str, ...]:
    """The kernels take any layout; offering few keeps TensorRT from choosing a slow one."""
    if Layout.private(at) in layout:
        return ("LINEAR",)
    if layout and (dtype == "float16" or channels >= WIDE):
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
