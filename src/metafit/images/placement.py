"""Where a photo lies in a frame, for carrying its pixels, labels and joints there."""

from dataclasses import dataclass
from typing import Self, get_args

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from metafit.bundle.signature import Size
from metafit.errors import InputError
from metafit.images.affine import Affine
from metafit.images.decode import Pixels
from metafit.images.framing import Box, Fit

_LEAST_SPAN = 0.7  # of the frame; a smaller garment is warped badly
_MARGIN = 0.035  # as in the photos that the network was trained on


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
        if fit not in get_args(Fit):
            raise InputError(f"fit must be one of {', '.join(get_args(Fit))}, not {fit!r}")
        zooms = np.divide(frame, photo)
        zoom = {"crop": zooms.max(), "stretch": zooms}.get(fit, zooms.min())
        filled = np.maximum(np.rint(np.multiply(photo, zoom)), 1)
        margins = (frame - filled) // 2
        return cls(photo, frame, Affine.scaling((filled / photo)[::-1], margins[::-1]))

    @classmethod
    def of_garment(cls, photo: Size, frame: Size, mask: Image.Image) -> Self:
        """Pad a garment's photo, cropping its margins first if they would leave it small."""
        whole, near = cls.fitting(photo, frame), Box.around(mask, _MARGIN)
        if (whole.to_frame.zoom[::-1] * Box.around(mask).size(photo) / frame).max() >= _LEAST_SPAN:
            return whole
        zoom = np.divide(frame, near.size(photo)).min()
        middle = np.add(near[:2], near[2:]) / 2 * photo[::-1]
        return cls(photo, frame, Affine.scaling(zoom, np.divide(frame[::-1], 2) - zoom * middle))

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

    def picture(self, image: Image.Image, backdrop: int | None = None) -> Pixels:
        """Draw the photo, given at any resolution, on the grey `backdrop` or its edges' colour."""
        scaled = self._scaled(image, Image.Resampling.LANCZOS)
        edges = scaled[:, [0, -1]] if scaled.shape[1] < self.frame[1] else scaled[[0, -1]]
        colour = np.median(edges, axis=(0, 1)) if backdrop is None else backdrop
        framed = np.full((*self.frame, 3), colour, np.uint8)
        framed[self.covered] = scaled
        return framed

    def mask(self, grey: Image.Image) -> Pixels:
        """Draw a mask as H × W × 1: 255 where its level is 128 or more, and 0 elsewhere."""
        framed = np.zeros(self.frame, np.uint8)
        framed[self.covered] = 255 * (self._scaled(grey, Image.Resampling.BILINEAR) >= 128)
        return framed[..., np.newaxis]

    def _scaled(self, image: Image.Image, resampling: Image.Resampling) -> Pixels:
        rows, columns = self.covered
        corners = np.array([[columns.start, rows.start], [columns.stop, rows.stop]])
        box = (self.to_frame.inverse()(corners) / self.photo[::-1]).round(12).clip(0, 1)
        left, top, right, bottom = (box * image.size).ravel().tolist()
        extent = np.maximum(corners[1] - corners[0], 1).tolist()  # One pixel fills no rows too.
        return np.asarray(image.resize(extent, resampling, (left, top, right, bottom), 3))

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
