"""Shoppers' photos, kept in memory so that one upload serves many garments."""

import asyncio
import secrets
import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from metafit.pipelines.tryon import TryOn
from metafit.runtime.photos import Photo
from metafit.serve.refusals import Refusal


@dataclass(eq=False)
class Person:
    file: bytes = field(repr=False)
    """Kept for the model that a reload may bring."""
    prepared: tuple[weakref.ref[TryOn], Photo] | None = None

    def photo(self, model: TryOn) -> Photo:
        prepared = self.prepared
        if prepared is None or prepared[0]() is not model:
            self.prepared = prepared = weakref.ref(model), model.prepare_person(self.file)
        return prepared[1]


class People:
    """For the event loop's thread alone. Over the budget, the least recently used go first."""

    def __init__(self, seconds: float, max_bytes: int, forget: Callable[[Person], None]) -> None:
        self._seconds, self._max_bytes, self._forget = seconds, max_bytes, forget
        self._held: OrderedDict[str, tuple[Person, int, asyncio.TimerHandle]] = OrderedDict()
        self.bytes = 0

    def add(self, person: Person, photo: Photo) -> str:
        if (size := len(person.file) + photo.nbytes) > self._max_bytes:
            raise Refusal(413, "upload_too_large", "this photo is too large to keep", "person")
        person_id = secrets.token_urlsafe(24)
        timer = asyncio.get_running_loop().call_later(self._seconds, self.delete, person_id)
        self._held[person_id] = person, size, timer
        self.bytes += size
        while self.bytes > self._max_bytes:
            self.delete(next(iter(self._held)))
        return person_id

    def __contains__(self, person_id: object) -> bool:
        return person_id in self._held

    def __getitem__(self, person_id: str) -> Person:
        if person_id not in self._held:
            detail = "there is no such person, or the id has lapsed; upload the photo again"
            raise Refusal(404, "no_such_person", detail, "person")
        self._held.move_to_end(person_id)
        return self._held[person_id][0]

    def delete(self, person_id: str) -> None:
        if held := self._held.pop(person_id, None):
            person, size, timer = held
            timer.cancel()
            self.bytes -= size
            self._forget(person)
