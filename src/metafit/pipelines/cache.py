"""Reusing work, so that a photo seen before skips its encoder, or its decoding too."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from metafit.pipelines.settings import Mode
from metafit.pipelines.tryon import TryOn, with_originals
from metafit.runtime import forks
from metafit.runtime.photos import Encoding, Photo

DEFAULT_CACHE_BYTES = 250_000_000


class EncodingCache:
    """Keeps the most recently used encodings on the model's device, keyed by photo content.

    A thread waits only for a photo that another is encoding just then.
    """

    def __init__(self, model: TryOn, max_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        self.max_bytes = max_bytes
        self.bytes = self.hits = self.misses = 0
        self._model = model
        self._entries: OrderedDict[bytes, Encoding] = OrderedDict()
        self._being_encoded: set[bytes | Photo] = set()
        self._changed = threading.Condition(forks.watch(self))

    def batch(self, pairs: Sequence[tuple[Photo, Photo]]) -> list[Any]:
        """`TryOn.batch`, which skips the encoder of each photo that was seen before."""
        return [finish() for finish in self.dress(pairs)]

    def dress(self, pairs: Sequence[tuple[Photo, Photo]]) -> list[Callable[[], Any]]:
        """The same, as far as the network goes. Each function finishes one picture."""
        finishers = []
        for at in range(0, len(pairs), self._model.max_batch):
            chunk, first = pairs[at : at + self._model.max_batch], at if len(pairs) > 1 else None
            with self._looked_up([photo for pair in chunk for photo in pair]) as (sides, made):
                known = list(zip(sides[::2], sides[1::2], strict=True))
                finishers += self._model.dress(chunk, known, encodings=made, first=first)
        return finishers

    def trace(self, person: Photo, garment: Photo) -> Any:
        with self._looked_up([person, garment]) as (sides, made):
            return self._model.traced((person, garment), (sides[0], sides[1]), encodings=made)

    def encode(self, photos: Sequence[Photo]) -> list[Encoding]:
        with self._looked_up(photos) as (sides, made):
            new = [side for side in sides if isinstance(side, Photo)]
            made.update(zip(new, self._model.session.encode(new), strict=True))
        return with_originals((made[s] if isinstance(s, Photo) else s for s in sides), photos)

    def forget(self, photo: Photo) -> None:
        """Drop all that is remembered of it."""
        self._model.method.forget(photo)
        with self._changed:
            if self._entries.pop(photo.key or b"", None):
                self.bytes -= self._model.session.network.encoding_bytes(photo.role)

    def forked(self) -> None:
        self._being_encoded.clear()

    @contextmanager
    def _looked_up(
        self, photos: Sequence[Photo]
    ) -> Iterator[tuple[list[Photo | Encoding], dict[Photo, Encoding]]]:
        """Each photo's encoding, or else one photo of that content; and a place for new encodings.

        Those are remembered if the block succeeds.
        """
        given, photos = photos, [p for p in photos if self._model.session.has_encoder(p.role)]
        keys = [photo.key or photo for photo in photos]
        with self._changed:
            # All are claimed at once, so two threads never wait for each other.
            self._changed.wait_for(lambda: self._being_encoded.isdisjoint(keys))
            found = {k: self._entries[k] for k in self._entries.keys() & keys}
            missing = {k: photo for k, photo in zip(keys, photos, strict=True) if k not in found}
            self._being_encoded.update(missing)
        made: dict[Photo, Encoding] = {}
        try:
            known: dict[Any, Any] = {**found, **missing}
            sides = dict(zip(photos, map(known.__getitem__, keys), strict=True))
            yield [sides.get(photo, photo) for photo in given], made
            known |= {key: made[photo] for key, photo in missing.items()}
            with self._changed:
                self.misses += len(missing)
                self.hits += len(photos) - len(missing)
                self._remember({key: known[key] for key in keys if isinstance(key, bytes)})
        finally:
            with self._changed:
                self._being_encoded.difference_update(missing)
                self._changed.notify_all()

    def _remember(self, encodings: dict[bytes, Encoding]) -> None:
        for key, encoding in encodings.items():
            if key not in self._entries:
                self._entries[key] = encoding
                self.bytes += self._model.session.network.encoding_bytes(encoding.role)
            self._entries.move_to_end(key)
        while self.bytes > self.max_bytes:
            _, oldest = self._entries.popitem(last=False)
            self.bytes -= self._model.session.network.encoding_bytes(oldest.role)


class PhotoCache:
    """Keeps the most recently used prepared photos, keyed by their files' content."""

    def __init__(self, model: TryOn, max_bytes: int = 150_000_000) -> None:
        self._model, self._max_bytes, self._bytes = model, max_bytes, 0
        self._entries: OrderedDict[object, Photo] = OrderedDict()
        self._lock = forks.watch(self)

    def person(self, file: bytes) -> Photo:
        return self._photo(("person", *digests(file)), lambda: self._model.prepare_person(file))

    def garment(self, *files: bytes, mode: Mode | None = None) -> Photo:
        """`files` are its photo's, and any mask's."""
        return self._photo(
            (mode, *digests(*files)), lambda: self._model.prepare_garment(*files, mode=mode)
        )

    def forked(self) -> None:
        """A fork waits for the lock, so the child finds all in order."""

    def _photo(self, key: object, prepare: Callable[[], Photo]) -> Photo:
        photo = self._entries.get(key) or prepare()
        with self._lock:
            if key not in self._entries:
                self._entries[key] = photo
                self._bytes += photo.nbytes
            self._entries.move_to_end(key)
            while self._bytes > self._max_bytes:
                self._bytes -= self._entries.popitem(last=False)[1].nbytes
        return photo


def digests(*files: bytes) -> tuple[str, ...]:
    return tuple(hashlib.sha256(file).hexdigest() for file in files)
