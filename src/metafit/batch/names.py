"""A result's file name: `<person stem>__<garment stem>`, with a tag where that is not enough."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from metafit.datasets.folders import folded
from metafit.datasets.pairs import Pair, Pairs

_LONGEST = 220  # bytes; file systems stop at 255
_TAG = re.compile(r"-[0-9a-f]{12}$")


def plain_stem(pair: Pair) -> str:
    stem = f"{pair.person.stem}__{pair.garment.stem}"
    whole = os.fsencode(stem)
    return stem if len(whole) <= _LONGEST else whole[:_LONGEST].decode(errors="ignore")


def tagged_stems(pair: Pair) -> Iterator[str]:
    """Names to try in turn. They come from the paths, and not from the order of the pairs."""
    start = os.fsencode(plain_stem(pair)).decode(errors="ignore")
    paths = b"\0".join(os.fsencode(path.absolute()) for path in pair if path)
    for attempt in count():
        yield f"{start}-{hashlib.sha256(paths + bytes(attempt)).hexdigest()[:12]}"


def untagged(stem: str) -> str:
    return _TAG.sub("", stem)


def family(stem: str) -> str:
    """Equal for a plain stem and for what is left of its tagged ones."""
    return folded(os.fsencode(stem).decode(errors="ignore"))


class PlainNames:
    """How many pairs want a name, without a list of all the names."""

    def __init__(self, pairs: Pairs) -> None:
        self._people, people = _numbered(pairs.people)
        self._garments, garments = _numbered(garment for garment, _ in pairs.outfits)
        self._counts = np.bincount(people), np.bincount(garments)
        self._listed = None
        if pairs.listed is not None:
            self._listed = np.sort(people[pairs.listed[:, 0]] << 32 | garments[pairs.listed[:, 1]])

    def is_free_for(self, pair: Pair) -> bool:
        stem = f"{pair.person.stem}__{pair.garment.stem}"
        return plain_stem(pair) == stem and self.uses(stem) == 1

    def uses(self, stem: str) -> int:
        stem, total = folded(stem), 0
        for joint in re.finditer("(?=__)", stem):  # a__b with c is named as a with b__c is
            person = self._people.get(stem[: joint.start()])
            garment = self._garments.get(stem[joint.start() + 2 :])
            if person is None or garment is None:
                continue
            if self._listed is None:
                total += self._counts[0][person] * self._counts[1][garment]
            else:
                key = person << 32 | garment
                total += int(self._listed.searchsorted(key + 1) - self._listed.searchsorted(key))
        return int(total)


def _numbered(photos: Iterable[Path]) -> tuple[dict[str, int], NDArray[np.int64]]:
    """A number for each stem, and each photo's."""
    stems: dict[str, int] = {}
    numbers = [stems.setdefault(folded(path.stem), len(stems)) for path in photos]
    return stems, np.array(numbers, np.int64)
