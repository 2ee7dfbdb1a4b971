"""Which photos go together: from a pairs file, or every person with every garment."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from metafit.datasets.folders import Finder, folded, masked_stem, photos_in
from metafit.datasets.layouts import Layout, layouts_in
from metafit.datasets.pairs_file import read_names
from metafit.errors import InputError
from metafit.progress import printable, progress

log = logging.getLogger(__name__)

Outfit = tuple[Path, Path | None]
"""A garment and its mask."""


class Pair(NamedTuple):
    person: Path
    garment: Path
    mask: Path | None = None


@dataclass(frozen=True, eq=False)
class Pairs:
    """Pairs by the million: each is made only when it is asked for."""

    people: Sequence[Path]
    outfits: Sequence[Outfit]
    listed: NDArray[np.int32] | None = None
    """A row of two indices for each pair. Without it, every person has every outfit."""

    def __len__(self) -> int:
        return len(self.people) * len(self.outfits) if self.listed is None else len(self.listed)

    def __iter__(self) -> Iterator[Pair]:
        crossed = product(range(len(self.people)), range(len(self.outfits)))
        return (self.pair(*row) for row in (crossed if self.listed is None else self.listed))

    def pair(self, person: int, outfit: int) -> Pair:
        return Pair(self.people[person], *self.outfits[outfit])

    @property
    def photos(self) -> set[Path]:
        return {*self.people, *(path for outfit in self.outfits for path in outfit if path)}


def dataroot_pairs(dataroot: Path, pairs_file: Path) -> list[Pair]:
    """Each distinct pair that the file lists, in its order. The photos are not opened."""
    return list(listed_pairs(layouts_in(dataroot, pairs_file), pairs_file))


def listed_pairs(layouts: Sequence[Layout], pairs_file: Path) -> Pairs:
    """Of several layouts, each row takes the one that has its photos."""
    find = Finder()

    def is_stem(word: str) -> bool:
        return any(find.has_stem(folder, word) for layout in layouts for folder in layout[:2])

    people: dict[Path, int] = {}
    outfits: dict[Outfit, int] = {}

    def indices(person: str, garment: str, mask: str) -> tuple[int, int]:
        home = layouts[0] if len(layouts) == 1 else _home(layouts, find, person, garment)
        worn = find.photo(home.garments, garment)
        edge = find.photo(home.masks, mask) if mask else find.mask(home.masks, home.garments, worn)
        return (
            people.setdefault(find.photo(home.people, person), len(people)),
            outfits.setdefault((worn, edge), len(outfits)),
        )

    rows = progress(read_names(pairs_file, is_stem), "finding the photos")
    listed = np.fromiter((at for names in rows for at in indices(*names)), np.int32).reshape(-1, 2)
    _, firsts = np.unique(listed.view(np.int64), return_index=True)
    return Pairs(list(people), list(outfits), listed[np.sort(firsts)])


def _home(layouts: Sequence[Layout], find: Finder, person: str, garment: str) -> Layout:
    has_person = [at for at in layouts if os.path.lexists(find.photo(at.people, person))]
    has_both = [at for at in has_person if os.path.lexists(find.photo(at.garments, garment))]
    if len({find.photo(at.people, person) for at in has_both}) > 1:
        first, second = (layout.people.parent for layout in has_both[:2])
        raise InputError(f"{person} is in both {first} and {second}; give one as --dataroot")
    return (has_both or has_person or layouts)[0]


def crossed_pairs(person: Path, garment: Path, mask: Path | None = None) -> Pairs:
    """Every person with every garment. Each argument is one picture or a folder of them."""
    for role, path in (("person photo", person), ("garment photo", garment), ("mask", mask)):
        if path is not None and not path.exists():
            raise InputError(f"{role} {path}: No such file or directory")
    people, outfits = photos_at(person), garments_with_masks(garment, mask)
    if mask is not None and (unmasked := [path for path, found in outfits if not found]):
        if len(unmasked) == len(outfits):
            name, stem = printable(unmasked[0].name), printable(unmasked[0].stem)
            raise InputError(
                f"no mask in {mask} is named after a garment; "
                f"{name} takes {stem}.png or {stem}_mask.png"
            )
        log.info("garments with no mask in %s, so it is found: %d", mask, len(unmasked))
    return Pairs(people, outfits)


def garments_with_masks(garment: Path, mask: Path | None) -> list[Outfit]:
    """In a folder, `shirt_mask.png` beside `shirt.jpg` is no garment, but its default mask."""
    find = Finder()
    if not garment.is_dir():
        if mask is not None and mask.is_dir():
            mask = find.mask(mask, garment.parent, garment)
        return [(garment, mask)]
    if mask is not None and not mask.is_dir():
        raise InputError(f"a folder of garments needs a folder of masks, which {mask} is not")
    photos = photos_at(garment)
    garments = without_masks(photos)
    if beside := len(photos) - len(garments):
        log.info("pictures in %s taken for masks, by their names: %d", garment, beside)
    return [(path, find.mask(mask or garment, garment, path)) for path in garments]


def without_masks(photos: Sequence[Path]) -> list[Path]:
    stems = {folded(path.stem) for path in photos}
    return [p for p in photos if masked_stem(p) == p.stem or folded(masked_stem(p)) not in stems]


def photos_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if photos := photos_in(path):
        return photos
    raise InputError(f"there are no photos directly in {path}")
