"""Fitting a picture of any shape into the network's frame, by padding, cropping or stretching."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self, get_args

import numpy as np
from PIL import Image

from metafit.bundle.signature import Size
from metafit.errors import InputError
from metafit.images.decode import Pixels

Fit = Literal["auto", "pad", "crop", "stretch"]
"""How a photo is fitted. `auto` needs a bundle's pose networks, so this package pads for it."""

_LEAST_SPAN = 0.7  # of the frame; a smaller garment is warped badly
_MARGIN = 0.035  # as in the photos that the network was trained on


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


@dataclass(frozen=True)
class Framing:
    """Where a photo goes in the frame. Its mask, at whatever resolution, goes the same way."""

    frame: Size
    filled: Size
    """The part of the frame that the photo covers, in the middle."""
    shown: Box
    """The part of the photo that is kept."""

    @classmethod
    def of(cls, photo: tuple[float, float], frame: Size, fit: Fit) -> Self:
        if fit not in get_args(Fit):
            raise InputError(f"fit must be one of {', '.join(get_args(Fit))}, not {fit!r}")
        wider = (photo[1] * frame[0]) / (photo[0] * frame[1])
        across, down = min(1, wider), min(1, 1 / wider)
        if fit in ("auto", "pad"):
            filled = max(1, round(frame[0] * down)), max(1, round(frame[1] * across))
            return cls(frame, filled, Box())
        middle = Box((1 - down) / 2, (1 - across) / 2, (1 + down) / 2, (1 + across) / 2)
        return cls(frame, frame, middle if fit == "crop" else Box())

    @classmethod
    def of_garment(cls, photo: Size, frame: Size, mask: Image.Image) -> Self:
        """Pad a garment's photo, cropping its margins first if they would leave it small."""
        whole = cls.of(photo, frame, "pad")
        if np.divide(Box.around(mask).size(whole.filled), frame).max() >= _LEAST_SPAN:
            return whole
        near = Box.around(mask, _MARGIN)
        return replace(cls.of(near.size(photo), frame, "pad"), shown=near)

    def photo(self, image: Image.Image) -> Pixels:
        """Frame the photo as H×W×3, padded with the median colour of the adjoining edges."""
        scaled = self._scaled(image, Image.Resampling.LANCZOS)
        if self.filled == self.frame:
            return np.array(scaled)
        pixels = np.asarray(scaled)
        edges = pixels[:, [0, -1]] if self.filled[1] < self.frame[1] else pixels[[0, -1]]
        return self._padded(scaled, tuple(int(level) for level in np.median(edges, axis=(0, 1))))

    def mask(self, grey: Image.Image) -> Pixels:
        """Frame a mask as H×W×1: 255 where its level is 128 or more, and 0 elsewhere."""
        levels = self._padded(self._scaled(grey, Image.Resampling.BILINEAR), (0,))
        return np.where(levels[..., None] >= 128, np.uint8(255), np.uint8(0))

    def _scaled(self, image: Image.Image, resampling: Image.Resampling) -> Image.Image:
        return image.resize(self.filled[::-1], resampling, self.shown.within(image))

    def _padded(self, image: Image.Image, colour: tuple[int, ...]) -> Pixels:
        canvas = Image.new(image.mode, self.frame[::-1], colour)
        canvas.paste(
            image, ((canvas.width - image.width) // 2, (canvas.height - image.height) // 2)
        )
        return np.array(canvas)
