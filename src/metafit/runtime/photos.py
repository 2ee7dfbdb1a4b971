"""A photo on its way through a network."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

from metafit.runtime.backend import Tensors, on_gpu


@dataclass(frozen=True, eq=False)
class Photo:
    """Decoded, and fitted to the network's size."""

    role: str
    """Which of the signature's photos it is."""
    tensors: Tensors = field(repr=False)
    original: Any = field(default=None, repr=False)
    """What its pipeline keeps of the photo at full size, for finishing a result."""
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

    @property
    def nbytes(self) -> int:
        kept = [*self.tensors.values(), *filter(None, [self.original])]
        return sum(int(each.nbytes) for each in kept)


@dataclass(frozen=True, eq=False)
class Encoding:
    """A photo after its encoder, kept on the device of the model that made it."""

    role: str
    tensors: Tensors = field(repr=False)
    owner: object = field(repr=False)
    original: Any = field(default=None, repr=False)


Prepared = Photo | Encoding
Pair = tuple[Prepared, Prepared]
"""A person and a garment."""
