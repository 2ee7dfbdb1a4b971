"""A result's file name: `<person stem>__<garment stem>`, with a hash where that is not enough."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from metafit.datasets.folders import folded
from metafit.datasets.pairs import Pair, Pairs

_LONGEST = 220  # bytes; file systems stop at 255
_HASH = re.compile(r"-[0-9a-f]{12}$")


class Task(NamedTuple):
    """A pair to render, and whether another pair of the run wants its result's plain name."""

    pair: Pair
    name_is_shared: bool = False


def plain_stem(pair: Pair) -> str:
    """Join the stems of a pair's photos, and cut what is too long for a file's name."""
    stem = f"{pair.person.stem}__{pair.garment.stem}"
    whole = os.fsencode(stem)
    return stem if len(whole) <= _LONGEST else whole[:_LONGEST].decode(errors="ignore")


def with_hash(path: Path, digits: str) -> Path:
    """Add the start of a hash to a name, as in `a__shirt-3f9c01d2e4b7.png`."""
    return path.with_stem(f"{path.stem}-{digits[:12]}")


class PlainNames:
    """Counts the pairs that want a name, without listing the names of millions of pairs."""

    def __init__(self, pairs: Pairs) -> None:
        self._people, people = _numbered(pairs.people)
        self._garments, garments = _numbered(garment[0] for garment in pairs.garments)
        self._counts = np.bincount(people), np.bincount(garments)
        self._listed = None
        if pairs.listed is not None:
            self._listed = np.sort(people[pairs.listed[:, 0]] << 32 | garments[pairs.listed[:, 1]])

    def is_shared(self, pair: Pair) -> bool:
        """Tell whether another pair wants this one's plain name, or may since that was cut."""
        stem = f"{pair.person.stem}__{pair.garment.stem}"
        return plain_stem(pair) != stem or self._uses(stem) > 1

    def is_wanted(self, stem: str) -> bool:
        """Tell whether any pair's result may get this stem, with or without a hash."""
        return bool(self._uses(stem) or self._uses(_HASH.sub("", stem)))

    def _uses(self, stem: str) -> int:
        stem, total = folded(stem), 0
        for joint in re.finditer("(?=__)", stem):  # a__b + c and a + b__c have one name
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
    """Number the distinct stems, and return that table with each photo's number."""
    stems: dict[str, int] = {}
    numbers = [stems.setdefault(folded(path.stem), len(stems)) for path in photos]
    return stems, np.array(numbers, np.int64)
