"""Prepared photos kept by their files' content, for servers that see the same files again."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

from metafit.pipelines.model import Model
from metafit.pipelines.protocol import Prepared
from metafit.runtime.bounded_cache import BoundedCache


class PhotoCache(BoundedCache[Prepared[Any]]):
    """Prepares photos with a model, and keeps the most recently used."""

    def __init__(self, model: Model, max_bytes: int, seconds: float = math.inf) -> None:
        """With a time limit, a photo's encoding is dropped along with the photo."""
        forget = model.forget if seconds < math.inf else lambda _: None
        super().__init__(max_bytes, lambda photo: photo.nbytes, seconds=seconds, on_drop=forget)
        self._model = model

    def prepared(self, role: str, files: Sequence[bytes], mode: str | None = None) -> Prepared[Any]:
        """Find or prepare a photo. `files` are its own and, for a garment, any mask's."""
        key = role, mode, *(hashlib.sha256(file).digest() for file in files)
        return self.get(key) or self.put(key, self._model.prepare(role, *files, mode=mode))
