"""Where a photo lies in a frame, for carrying pixels, labels and points there and back."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from metafit.bundle.signature import Size
from metafit.images.decode import Pixels
from metafit.images.framing import Fit


@dataclass(frozen=True, eq=False)
class Placement:
    """A place in the frame is `zoom` times that in the photo, plus `shift`.

    Each is an x and a y, and places count from the outer corner, as do the widths and heights.
    """

    photo: NDArray[Any]
    frame: NDArray[Any]
    zoom: NDArray[Any]
    shift: NDArray[Any]

    @classmethod
    def fitting(cls, photo_size: tuple[int, int], size: Size, fit: Fit = "pad") -> Self:
        """A photo of this width and height, in the middle of a network's frame."""
        photo, frame = np.array(photo_size), np.array(size[::-1])
        zooms = frame / photo
        zoom = {"crop": zooms.max(), "stretch": zooms}.get(fit, zooms.min())
        filled = np.maximum(np.rint(photo * zoom), 1)
        return cls(photo, frame, filled / photo, (frame - filled) // 2)

    def inverse(self) -> "Placement":
        return Placement(self.frame, self.photo, 1 / self.zoom, -self.shift / self.zoom)

    def then(self, other: "Placement") -> "Placement":
        shift = self.shift * other.zoom + other.shift
        return Placement(self.photo, other.frame, self.zoom * other.zoom, shift)

    @property
    def covered(self) -> tuple[slice, slice]:
        """The frame's rows and columns that the photo fills."""
        ends = np.array([self.shift, self.shift + self.photo * self.zoom]).round(6)
        (left, top), (right, bottom) = np.clip([np.ceil(ends[0]), ends[1]], 0, self.frame).astype(
            int
        )
        return slice(top, bottom), slice(left, right)

    def picture(self, image: Image.Image, backdrop: int) -> Pixels:
        """`image` is the photo, at any resolution."""
        rows, columns = self.covered
        corners = np.array([[columns.start, rows.start], [columns.stop, rows.stop]])
        box = ((corners - self.shift) / self.zoom / self.photo).clip(0, 1) * image.size
        framed = np.full((*self.frame[::-1], 3), backdrop, np.uint8)
        if (extent := corners[1] - corners[0]).all():
            filled, (left, top, right, bottom) = tuple(extent.tolist()), box.ravel().tolist()
            scaled = image.resize(filled, Image.Resampling.LANCZOS, (left, top, right, bottom), 3)
            framed[rows, columns] = scaled
        return framed

    def labels(self, labels: Pixels) -> Pixels:
        """By nearest neighbour, and 0 where the photo is not."""
        columns, rows = (
            np.floor((np.arange(side) + 0.5 - shift) / zoom).astype(int).clip(-1, own)
            for side, shift, zoom, own in zip(
                self.frame, self.shift, self.zoom, self.photo, strict=True
            )
        )
        return np.asarray(np.pad(labels, (0, 1))[np.ix_(rows, columns)])

    def joints(self, joints: NDArray[np.float64]) -> NDArray[np.float64]:
        """Rows of x, y and confidence, where pixels' centres are whole. Missing ones stay zero."""
        moved = joints.copy()
        moved[..., :2] = joints[..., :2] * self.zoom + (self.shift + (self.zoom - 1) / 2)
        return np.where(joints[..., 2:] == 0, 0, moved)
