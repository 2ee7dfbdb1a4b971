"""What `TryOn` hands out."""

import hashlib
from dataclasses import dataclass, field, fields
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
    _key: bytes | None = field(default=None, init=False, repr=False)

    @property  # Up to Python 3.11, `cached_property` has one lock for all photos and threads.
    def key(self) -> bytes | None:
        """A hash of the content; None for a device array, which is not read back for this."""
        if self._key is None and not any(map(on_gpu, self.tensors.values())):
            digest = hashlib.sha256(self.role.encode())
            for array in self.tensors.values():
                digest.update(array.tobytes())
            object.__setattr__(self, "_key", digest.digest())
        return self._key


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
    """Where each pixel reads the garment: x, then y.

    -1 and 1 are the centres of the first and the last pixel, or their outer edges if the
    manifest's `corners` is "unaligned".
    """
    warped_garment: NDArray[np.float32]
    warped_mask: NDArray[np.float32]
    blend_mask: NDArray[np.float32]
    picture: NDArray[np.uint8]
    """`tryon` as H × W × 3 pixels."""


TRACED = tuple(result.name for result in fields(Trace))
