"""A user's pairs of photos as a network's pixels."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from metafit.bundle.measures import Arrays
from metafit.datasets.pairs import Pair
from metafit.errors import InputError
from metafit.pipelines.protocol import Pipeline

log = logging.getLogger(__name__)

_HOPELESS = 20  # unusable pairs from the very first: the folder is at fault, and not a photo


@dataclass(frozen=True)
class Photos:
    """A user's pairs, framed as running the bundle will frame them."""

    pairs: Sequence[Pair]
    pipeline: Pipeline[Any]
    _unusable: set[Pair] = field(default_factory=set)

    def __post_init__(self) -> None:
        if self.pairs and self.pipeline.is_heavy:
            raise InputError("PASTA-GAN++ is compared on its probe alone; leave the photos out")

    def pixels(self, pair: Pair) -> Arrays:
        photos = (
            self.pipeline.prepare(role, getattr(pair, role), pair.mask, self.pipeline.modes[0])
            for role in self.pipeline.signature.photos
        )
        return {name: pixels for photo in photos for name, pixels in photo.tensors.items()}

    def usable(self, pairs: Iterable[Pair] | None = None) -> Iterator[tuple[Pair, Arrays]]:
        """Yield each of `pairs`, by default all, with its pixels. Log and skip unusable ones."""
        errors: list[str] = []
        count = 0
        for count, pair in enumerate(self.pairs if pairs is None else pairs, 1):
            try:
                yield pair, self.pixels(pair)
            except InputError as error:
                errors.append(str(error))
                if len(errors) == count == _HOPELESS:
                    break
                if pair not in self._unusable:
                    log.warning("leaving out a pair: %s", error)
                self._unusable.add(pair)
        if errors and len(errors) == count:
            raise InputError(f"none of the {count} pairs tried can be used: {errors[0]}")
