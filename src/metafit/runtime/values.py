"""What `TryOn` hands out."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from metafit.runtime.backend import Tensors, on_gpu

Role = Literal["person", "garment"]


@dataclass(frozen=True, eq=False)
class Photo:
    """A person or a garment, decoded and fitted to the network's size."""

    role: Role
    tensors: Tensors = field(repr=False)

    @cached_property
    def key(self) -> bytes | None:
        """A hash of the content; None for a device array, which is not read back for this."""
        digest = hashlib.sha256(self.role.encode())
        for array in self.tensors.values():
            if on_gpu(array):
                return None
            digest.update(array.tobytes())
        return digest.digest()


@dataclass(frozen=True, eq=False)
class Encoding:
    """A photo after its encoder, kept on the device of the model that made it."""

    role: Role
    tensors: Tensors = field(repr=False)
    owner: object = field(repr=False)


@dataclass(frozen=True, eq=False)
class Trace:
    """Every stage's result: float32, C × H × W, pictures in [-1, 1] and masks in [0, 1]."""

    tryon: NDArray[np.float32]
    flow: NDArray[np.float32]
    """Where each pixel reads the garment: x and y from -1 (first pixel) to 1 (last)."""
    warped_garment: NDArray[np.float32]
    warped_mask: NDArray[np.float32]
    blend_mask: NDArray[np.float32]
    picture: NDArray[np.uint8]
    """`tryon` as H × W × 3 pixels."""
