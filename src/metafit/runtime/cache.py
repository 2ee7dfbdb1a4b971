"""Reusing encodings, so that a photo seen before skips its encoder."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from metafit.runtime.tryon import TryOn
from metafit.runtime.values import Encoding, Photo, Trace

DEFAULT_CACHE_BYTES = 250_000_000


class EncodingCache:
    """Keeps the most recently used encodings on the model's device, keyed by photo content."""

    def __init__(self, model: TryOn, max_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        self.max_bytes = max_bytes
        self.bytes = self.hits = self.misses = 0
        self._model = model
        self._entries: OrderedDict[bytes | Photo, Encoding] = OrderedDict()
        self._lock = threading.Lock()

    def batch(self, pairs: Sequence[tuple[Photo, Photo]]) -> list[Any]:
        """`TryOn.batch`, which skips the encoder of each photo that was seen before."""
        encodings = self.encode([photo for pair in pairs for photo in pair])
        return self._model.batch(zip(encodings[::2], encodings[1::2], strict=True))

    def trace(self, person: Photo, garment: Photo) -> Trace:
        known_person, known_garment = self.encode([person, garment])
        return self._model.trace(known_person, known_garment)

    def encode(self, photos: Sequence[Photo]) -> list[Encoding]:
        keys = [photo.key or photo for photo in photos]
        # Held while encoding, so that two threads that want one photo encode it once.
        with self._lock:
            found = {key: self._entries[key] for key in keys if key in self._entries}
            missing = {key: p for key, p in zip(keys, photos, strict=True) if key not in found}
            found.update(zip(missing, self._model.encode(list(missing.values())), strict=True))
            self.misses += len(missing)
            self.hits += len(photos) - len(missing)
            for key in keys:
                if isinstance(key, bytes):
                    self._remember(key, found[key])
            while self.bytes > self.max_bytes:
                _, oldest = self._entries.popitem(last=False)
                self.bytes -= self._model.encoding_bytes(oldest.role)
        return [found[key] for key in keys]

    def _remember(self, key: bytes, encoding: Encoding) -> None:
        if key not in self._entries:
            self._entries[key] = encoding
            self.bytes += self._model.encoding_bytes(encoding.role)
        self._entries.move_to_end(key)
