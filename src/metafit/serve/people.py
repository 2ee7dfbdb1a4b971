"""Shoppers' photos, kept in memory so that one upload serves many garments."""

import secrets
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from metafit.pipelines.protocol import Prepared
from metafit.pipelines.tryon import TryOn
from metafit.runtime.bounded_cache import BoundedCache
from metafit.serve.refusals import Refusal


@dataclass(eq=False)
class Person:
    file: bytes = field(repr=False)
    """Kept so that the photo can be prepared again after a reload."""
    prepared: WeakKeyDictionary[TryOn, Prepared[Any]] = field(default_factory=WeakKeyDictionary)

    def photo(self, model: TryOn) -> Prepared[Any]:
        if model not in self.prepared:
            self.prepared[model] = model.prepare_person(self.file)
        return self.prepared[model]

    def forget(self) -> None:
        """Drop the encoding, which contains the photo, from every model that made one."""
        for model, photo in self.prepared.copy().items():
            model.forget(photo)

    @property
    def nbytes(self) -> int:
        return len(self.file) + sum(photo.nbytes for photo in self.prepared.values())


class People(BoundedCache[Person]):
    """Photos under random ids, for a limited time."""

    def __init__(self, seconds: float, max_bytes: int) -> None:
        super().__init__(
            max_bytes, lambda each: each.nbytes, seconds=seconds, on_drop=Person.forget
        )

    def add(self, person: Person) -> str:
        if person.nbytes > self.max_bytes:
            raise Refusal(413, "upload_too_large", "this photo is too large to keep", "person")
        self.put(person_id := secrets.token_urlsafe(24), person)
        return person_id

    def __getitem__(self, person_id: str) -> Person:
        if person := self.get(person_id):
            return person
        detail = "there is no such person, or the id has lapsed; upload the photo again"
        raise Refusal(404, "no_such_person", detail, "person")
