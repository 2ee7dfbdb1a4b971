"""Where a photo lies in a frame, for carrying its pixels, labels and joints there."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from metafit.bundle.signature import Size
from metafit.images.affine import Affine
from metafit.images.decode import Pixels
from metafit.images.framing import Fit
from metafit.images.inputs import read_photo
from metafit.images.sources import ImageSource, blaming


@dataclass(frozen=True, eq=False)
class Placement:
    """A photo's size, a frame's size, and the map from the one to the other."""

    photo: Size
    frame: Size
    to_frame: Affine
    """It scales and shifts, and turns nothing."""

    @classmethod
    def fitting(cls, photo: Size, frame: Size, fit: Fit = "pad") -> Self:
        """Place a photo in the middle of a frame, with its edges on whole pixels."""
        zooms = np.divide(frame, photo)
        zoom = {"crop": zooms.max(), "stretch": zooms}.get(fit, zooms.min())
        filled = np.maximum(np.rint(np.multiply(photo, zoom)), 1)
        margins = (frame - filled) // 2
        return cls(photo, frame, Affine.scaling((filled / photo)[::-1], margins[::-1]))

    def inverse(self) -> "Placement":
        return Placement(self.frame, self.photo, self.to_frame.inverse())

    def then(self, other: "Placement") -> "Placement":
        return Placement(self.photo, other.frame, self.to_frame.then(other.to_frame))

    @property
    def covered(self) -> tuple[slice, slice]:
        """The frame's rows and columns that the photo fills."""
        first, last = self.to_frame([(0, 0), self.photo[::-1]]).round(6)
        ends = np.clip([np.ceil(first), last], 0, self.frame[::-1])
        (left, top), (right, bottom) = ends.astype(int)
        return slice(top, bottom), slice(left, right)

    def picture(self, image: Image.Image, backdrop: int) -> Pixels:
        """Draw the photo, given at any resolution, on a frame of the grey level `backdrop`."""
        rows, columns = self.covered
        corners = np.array([[columns.start, rows.start], [columns.stop, rows.stop]])
        box = (self.to_frame.inverse()(corners) / self.photo[::-1]).round(12).clip(0, 1)
        framed = np.full((*self.frame, 3), backdrop, np.uint8)
        if (extent := corners[1] - corners[0]).all():
            left, top, right, bottom = (box * image.size).ravel().tolist()
            part = left, top, right, bottom
            scaled = image.resize(extent.tolist(), Image.Resampling.LANCZOS, part, 3)
            framed[rows, columns] = np.asarray(scaled)
        return framed

    def labels(self, labels: Pixels) -> Pixels:
        """Carry labels into the frame by nearest neighbour, with 0 where the photo is not."""
        shifts, zooms = self.to_frame.shift[::-1], self.to_frame.zoom[::-1]
        rows, columns = (
            np.floor((np.arange(side) + 0.5 - shift) / zoom).astype(int).clip(-1, own)
            for side, shift, zoom, own in zip(self.frame, shifts, zooms, self.photo, strict=True)
        )
        return np.asarray(np.pad(labels, (0, 1))[np.ix_(rows, columns)])

    def joints(self, joints: NDArray[np.float64]) -> NDArray[np.float64]:
        """Carry rows of x, y and confidence into the frame. Missing joints stay all zero."""
        moved = joints.copy()
        moved[..., :2] = self.to_frame(joints[..., :2] + 0.5) - 0.5  # OpenPose's centres are whole
        return np.where(joints[..., 2:] == 0, 0, moved)


def padded(source: ImageSource, size: Size, backdrop: int) -> tuple[Pixels, Placement]:
    """Decode a photo into the middle of a grey frame, and say where it lies there."""
    with blaming("photo", source):
        read = read_photo(source, 2 * max(size))
    placement = Placement.fitting(read.size, size)
    return placement.picture(read.image, backdrop), placement
