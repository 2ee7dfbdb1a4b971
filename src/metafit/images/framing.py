"""The ways to fit a photo into a frame, and a part of a photo at any resolution."""

from typing import Literal, NamedTuple, Self

from PIL import Image

from metafit.bundle.signature import Size

Fit = Literal["auto", "pad", "crop", "stretch"]
"""How a photo is fitted. `auto` needs a bundle's pose networks, so this package pads for it."""


class Box(NamedTuple):
    """A rectangle in fractions of a picture's sides, which holds at any resolution."""

    left: float = 0
    top: float = 0
    right: float = 1
    bottom: float = 1

    @classmethod
    def around(cls, mask: Image.Image, margin: float = 0) -> Self:
        """Bound the levels of 128 or more, adding `margin` times their extent on each side."""
        found = mask.point([0] * 128 + [255] * 128).getbbox()
        if found is None:
            return cls()
        left, top, right, bottom = found
        across, down = margin * (right - left), margin * (bottom - top)
        return cls(
            max(0, (left - across) / mask.width),
            max(0, (top - down) / mask.height),
            min(1, (right + across) / mask.width),
            min(1, (bottom + down) / mask.height),
        )

    def within(self, image: Image.Image) -> tuple[float, float, float, float]:
        """Return the box in the pixels of `image`, as Pillow takes it."""
        width, height = image.size
        return self.left * width, self.top * height, self.right * width, self.bottom * height

    def size(self, whole: Size) -> tuple[float, float]:
        """Return the box's height and width in a picture of the size `whole`."""
        return (self.bottom - self.top) * whole[0], (self.right - self.left) * whole[1]
