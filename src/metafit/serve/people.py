"""Shoppers' photos, kept in memory so that one upload serves many garments."""

import re
import secrets
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from metafit.pipelines.protocol import Prepared
from metafit.pipelines.tryon import TryOn
from metafit.runtime.bounded_cache import BoundedCache
from metafit.serve.refusals import Refusal, bad_field

_ID = re.compile(r"[A-Za-z0-9_-]{32,64}")
_MOST_DELETED_IDS = 50_000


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
        # A client that chose the id may delete it while the photo is still on its way.
        self._deleted = BoundedCache[bool](_MOST_DELETED_IDS, int, seconds=max(seconds, 600))

    def add(self, person: Person, person_id: str | None = None) -> str:
        """Keep a photo under a new id: the given one, or a random one."""
        person_id = person_id or secrets.token_urlsafe(24)
        if not _ID.fullmatch(person_id):
            raise bad_field("id must be 32 to 64 random letters, digits, - or _")
        if self._deleted.get(person_id) or self.get(person_id):
            raise Refusal(409, "id_used", "this id is in use or was deleted; choose a new one")
        if person.nbytes > self.max_bytes:
            raise Refusal(413, "upload_too_large", "this photo is too large to keep", "person")
        self.put(person_id, person)
        return person_id

    def delete(self, person_id: str) -> None:
        """Drop the photo with this id, and refuse any that comes for it later."""
        if _ID.fullmatch(person_id):
            self._deleted.put(person_id, True)
        self.drop(person_id)

    def __getitem__(self, person_id: str) -> Person:
        if person := self.get(person_id):
            return person
        detail = "there is no such person, or the id has lapsed; upload the photo again"
        raise Refusal(404, "no_such_person", detail, "person")
