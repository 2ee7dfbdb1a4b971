"""A picture of any shape → the network's frame."""

from dataclasses import dataclass
from typing import Literal, Self, get_args

import numpy as np
from PIL import Image

from metafit.errors import InputError
from metafit.images.decode import Pixels

Fit = Literal["pad", "crop", "stretch"]


@dataclass(frozen=True)
class Framing:
    """Where a photo goes in the frame. Its mask, at whatever resolution, goes the same way."""

    frame: tuple[int, int]
    """Width and height of the result."""
    filled: tuple[int, int]
    """Width and height of the part that the photo covers, in the middle."""
    shown: tuple[float, float]
    """The share of the photo's width and height that is kept, from the middle."""

    @classmethod
    def of(cls, photo: tuple[int, int], frame: tuple[int, int], fit: Fit) -> Self:
        if fit not in get_args(Fit):
            raise InputError(f"fit must be one of {', '.join(get_args(Fit))}, not {fit!r}")
        wider = (photo[0] * frame[1]) / (photo[1] * frame[0])
        across, down = min(1, wider), min(1, 1 / wider)
        if fit == "pad":
            filled = max(1, round(frame[0] * across)), max(1, round(frame[1] * down))
            return cls(frame, filled, (1, 1))
        return cls(frame, frame, (down, across) if fit == "crop" else (1, 1))

    def photo(self, image: Image.Image) -> Pixels:
        """H×W×3. Padding takes the colour of the edges that it adjoins, as more backdrop would."""
        scaled = self._scaled(image, Image.Resampling.LANCZOS)
        if self.filled == self.frame:
            return np.array(scaled)
        pixels = np.asarray(scaled)
        edges = pixels[:, [0, -1]] if self.filled[0] < self.frame[0] else pixels[[0, -1]]
        return self._padded(scaled, tuple(int(level) for level in np.median(edges, axis=(0, 1))))

    def mask(self, grey: Image.Image) -> Pixels:
        """H×W×1, 255 where the grey level is 128 or more and 0 elsewhere."""
        levels = self._padded(self._scaled(grey, Image.Resampling.BILINEAR), (0,))
        return np.where(levels[..., None] >= 128, np.uint8(255), np.uint8(0))

    def _scaled(self, image: Image.Image, resampling: Image.Resampling) -> Image.Image:
        left = image.width * (1 - self.shown[0]) / 2
        top = image.height * (1 - self.shown[1]) / 2
        box = left, top, image.width - left, image.height - top
        return image.resize(self.filled, resampling, box)

    def _padded(self, image: Image.Image, colour: tuple[int, ...]) -> Pixels:
        canvas = Image.new(image.mode, self.frame, colour)
        canvas.paste(
            image, ((canvas.width - image.width) // 2, (canvas.height - image.height) // 2)
        )
        return np.array(canvas)
