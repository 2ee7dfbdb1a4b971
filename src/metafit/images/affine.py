"""An affine map between two pictures, such as a photo and a network's frame."""

from dataclasses import dataclass
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from metafit.bundle.signature import Size

Vector = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Affine:
    """Takes a point to `axes @ point + shift`.

    A point is x then y, in pixels from the picture's outer corner: the first pixel's centre is at
    (0.5, 0.5).
    """

    axes: NDArray[np.float64]
    shift: Vector

    @classmethod
    def scaling(cls, zoom: ArrayLike, shift: ArrayLike = 0) -> Self:
        """Make a map that turns nothing. Each argument is one number, or an x and a y."""
        return cls(np.diag(np.full(2, zoom, float)), np.full(2, shift, float))

    @property
    def zoom(self) -> Vector:
        """The scale along x and along y."""
        return np.asarray(np.hypot(*self.axes))

    def __call__(self, points: ArrayLike) -> Vector:
        return np.asarray(np.asarray(points) @ self.axes.T + self.shift)

    def inverse(self) -> "Affine":
        axes = np.linalg.inv(self.axes).astype(np.float64)
        return Affine(axes, -axes @ self.shift)

    def then(self, other: "Affine") -> "Affine":
        return Affine(other.axes @ self.axes, other(self.shift))

    def box(self, size: Size) -> tuple[int, int, int, int]:
        """Give the left, top, width and height at which an unturned picture of `size` lands."""
        left, top, width, height = (round(n) for n in (*self.shift, *self.zoom * size[::-1]))
        return left, top, width, height

    def sample(self, source: NDArray[Any], size: Size, *, extend: bool = False) -> NDArray[Any]:
        """Make a picture of `size` whose points this map takes into `source`.

        Outside `source` it is black or, with `extend`, like the nearest edge.
        """
        from_centres = self([0.5, 0.5]) - 0.5  # OpenCV counts from the first pixel's centre.
        matrix = np.column_stack([self.axes, from_centres])
        border = cv2.BORDER_REPLICATE if extend else cv2.BORDER_CONSTANT
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(source, matrix, size[::-1], flags=flags, borderMode=border)
