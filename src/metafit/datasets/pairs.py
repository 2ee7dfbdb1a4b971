"""Which photos go together: from a pairs file, or every person with every garment."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from metafit.datasets.folders import Finder, folded, masked_stem, photos_in
from metafit.datasets.layouts import Layout, layouts_in, named_layout
from metafit.datasets.pairs_file import read_names
from metafit.errors import InputError
from metafit.pipelines.settings import Mode
from metafit.progress import counted, printable, progress

log = logging.getLogger(__name__)

MaskedGarment = tuple[Path, Path | None]
"""The paths of a garment's photo and of its mask, if it has one."""
ListedGarment = tuple[Path, Path | None, Mode | None]

_CATEGORIES: dict[Mode, str] = {
    "upper": "upper|tops?",
    "lower": "lower|bottoms?|trousers|pants|skirts?",
    "full": "full|dress(es)?|overall|one.?pieces?",
}


class Pair(NamedTuple):
    """The paths of the photos for one try-on."""

    person: Path
    garment: Path
    mask: Path | None = None
    mode: Mode | None = None
    """What the pairs file or the data set says that the garment covers."""


@dataclass(frozen=True, eq=False)
class Pairs:
    """A run's pairs. There may be millions, so each is made only when it is asked for."""

    people: Sequence[Path]
    garments: Sequence[MaskedGarment | ListedGarment]
    listed: NDArray[np.int32] | None = None
    """A row of two indices for each pair. Without it, every person has every garment."""
    folders: Sequence[Path] = ()
    """The folders that the names in a pairs file are relative to."""

    def __len__(self) -> int:
        return len(self.people) * len(self.garments) if self.listed is None else len(self.listed)

    def __iter__(self) -> Iterator[Pair]:
        crossed = product(range(len(self.people)), range(len(self.garments)))
        return (self.pair(*row) for row in (crossed if self.listed is None else self.listed))

    def pair(self, person: int, garment: int) -> Pair:
        """Make the pair with these indices into `people` and `garments`."""
        return Pair(self.people[person], *self.garments[garment])

    def name(self, path: Path) -> str:
        """Name a file as a pairs file would, without the folders above the photos."""
        names = [path.relative_to(top) for top in self.folders if path.is_relative_to(top)]
        inside = [name.as_posix() for name in names if ".." not in name.parts]
        return min(inside, key=len, default=path.name)

    @property
    def photos(self) -> set[Path]:
        """Every person, garment and mask."""
        return {*self.people, *(path for garment in self.garments for path in garment[:2] if path)}


def given_pairs(
    dataroot: Path | None = None,
    pairs_file: Path | None = None,
    person: Path | None = None,
    garment: Path | None = None,
    mask: Path | None = None,
    *,
    modes: Sequence[Mode] = ("upper",),
) -> list[Pair]:
    """List the pairs to calibrate or measure on, from the options that `metafit-run` takes too.

    Without a pairs file, people and garments are paired off in order, so that each photo is used.
    Garments that are listed as something outside `modes` are left out.
    """
    if not (dataroot or pairs_file or person or garment or mask):
        return []
    if dataroot and pairs_file and not (person or garment or mask):
        pairs = dataroot_pairs(dataroot, pairs_file)
    elif dataroot or not (person and garment):
        raise InputError("give either --dataroot and --pairs, or --person and --garment")
    elif pairs_file:
        pairs = list(listed_pairs([named_layout(person, garment, mask)], pairs_file))
    else:
        crossed = crossed_pairs(person, garment, mask)
        people, garments = len(crossed.people), len(crossed.garments)
        return [crossed.pair(at % people, at % garments) for at in range(max(people, garments))]

    suited = [pair for pair in pairs if pair.mode in (None, *modes)]
    what = "listed as trousers, skirts or dresses, and this network tries on only tops"
    if not suited:
        raise InputError(f"the garments of {pairs_file} are {what}", "not_a_top")
    if others := len(pairs) - len(suited):
        log.warning("leaving out %s whose garments are %s", counted(others, "pair"), what)
    return suited if len(modes) > 1 else list(dict.fromkeys(p._replace(mode=None) for p in suited))


def dataroot_pairs(dataroot: Path, pairs_file: Path) -> list[Pair]:
    """List the distinct pairs in a data set's pairs file, in order. The photos are not opened."""
    return list(listed_pairs(layouts_in(dataroot, pairs_file), pairs_file))


def listed_pairs(layouts: Sequence[Layout], pairs_file: Path) -> Pairs:
    """Read a pairs file. Each row's photos are looked for in every one of `layouts`."""
    find = Finder()

    def is_stem(word: str) -> bool:
        return any(find.has_stem(folder, word) for layout in layouts for folder in layout[:2])

    people: dict[Path, int] = {}
    garments: dict[ListedGarment, int] = {}
    mode_of, categories = cache(_mode), {layout: layout.category for layout in layouts}

    def indices(person: str, garment: str, mask: str, category: str) -> tuple[int, int]:
        home = layouts[0] if len(layouts) == 1 else _home(layouts, find, person, garment)
        worn = find.photo(home.garments, garment)
        edge = find.photo(home.masks, mask) if mask else find.mask(home.masks, home.garments, worn)
        mode = mode_of(category) or mode_of(categories[home])
        return (
            people.setdefault(find.photo(home.people, person), len(people)),
            garments.setdefault((worn, edge, mode), len(garments)),
        )

    is_authors_list = layouts[0].is_dataroot or pairs_file.name == "test_pairs.txt"
    garment_first = is_authors_list if layouts[0].annotations else None
    rows = progress(read_names(pairs_file, is_stem, garment_first), "finding the photos")
    listed = np.fromiter((at for names in rows for at in indices(*names)), np.int32).reshape(-1, 2)
    _, firsts = np.unique(listed.view(np.int64), return_index=True)
    folders = [folder for layout in layouts for folder in layout[:3]]
    return Pairs(list(people), list(garments), listed[np.sort(firsts)], folders)


def _mode(category: str) -> Mode | None:
    """Read a category such as `lower_body` or `Dresses`. Other words, and numbers, say nothing."""
    word = re.sub(r"[ _-]?body$", "", category.lower())
    return next((mode for mode, words in _CATEGORIES.items() if re.fullmatch(words, word)), None)


def _home(layouts: Sequence[Layout], find: Finder, person: str, garment: str) -> Layout:
    has_person = [at for at in layouts if os.path.lexists(find.photo(at.people, person))]
    has_both = [at for at in has_person if os.path.lexists(find.photo(at.garments, garment))]
    if len({find.photo(at.people, person) for at in has_both}) > 1:
        first, second = (layout.people.parent for layout in has_both[:2])
        raise InputError(f"{person} is in both {first} and {second}; give one as --dataroot")
    return (has_both or has_person or layouts)[0]


def crossed_pairs(person: Path, garment: Path, mask: Path | None = None) -> Pairs:
    """Pair every person with every garment. Each argument is one picture or a folder of them."""
    for role, path in (("person photo", person), ("garment photo", garment), ("mask", mask)):
        if path is not None and not path.exists():
            raise InputError(f"{role} {path}: No such file or directory")
    people, garments = photos_at(person), garments_with_masks(garment, mask)
    if mask is not None and (unmasked := [path for path, found in garments if not found]):
        if len(unmasked) == len(garments):
            name, stem = printable(unmasked[0].name), printable(unmasked[0].stem)
            raise InputError(
                f"no mask in {mask} is named after a garment; "
                f"{name} takes {stem}.png or {stem}_mask.png"
            )
        log.info(
            "%s has no mask for %s; using the silhouette", mask, counted(len(unmasked), "garment")
        )
    return Pairs(people, garments)


def garments_with_masks(garment: Path, mask: Path | None) -> list[MaskedGarment]:
    """List the garments with their masks. By default, `shirt.jpg` takes `shirt_mask.png`."""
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
        log.info("found %s by name among the photos in %s", counted(beside, "mask"), garment)
    return [(path, find.mask(mask or garment, garment, path)) for path in garments]


def without_masks(photos: Sequence[Path]) -> list[Path]:
    """Leave out the pictures that are named as the mask of another."""
    stems = {folded(path.stem) for path in photos}
    return [p for p in photos if masked_stem(p) == p.stem or folded(masked_stem(p)) not in stems]


def photos_at(path: Path) -> list[Path]:
    """List the photos directly in a folder, or the one photo that `path` is."""
    if not path.is_dir():
        return [path]
    if photos := photos_in(path):
        return photos
    raise InputError(f"there are no photos directly in {path}")
