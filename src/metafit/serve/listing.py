"""A snapshot of the catalogue's folder, and the test of whether it is out of date."""

import os
import time
from collections import Counter
from pathlib import Path

from metafit.datasets.folders import Finder, folded, masked_stem, photos_in, version_of
from metafit.datasets.layouts import layouts_directly_in
from metafit.datasets.pairs import without_masks

_SETTLED_NS = 2 * 10**9  # Two changes closer than this may leave a folder the same time stamp.


class Listing:
    """A folder's garments by id. An id is only ever a key here, never part of a path."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._find = folder, Finder()
        self._garments, self._masks = self._layout = _layout(folder)
        self._stamps: object = None
        self._names = self._read_names()
        named = {_spelled(path.name): path for path in without_masks(photos_in(self._garments))}
        taken = Counter(part for name in named for part in (name.stem, name.name))
        ids = (name.stem if taken[name.stem] == 1 else name.name for name in named)
        self.files = dict(sorted(zip(ids, named.values(), strict=True)))

    def is_current(self, garment_id: str | None = None) -> bool:
        """Tell whether the folder is unchanged, or at least the files of this garment."""
        now, stamps = time.time_ns(), list(map(version_of, (self._folder, *self._layout)))
        if stamps == self._stamps:
            return True
        if _layout(self._folder) != self._layout:
            return False
        pairs = zip(self._read_names(), self._names, strict=True)
        changed = [_spelled(name) for new, old in pairs for name in new ^ old if name[0] != "."]
        if not changed and all(not stamp or stamp[-1] < now - _SETTLED_NS for stamp in stamps):
            self._stamps = stamps
        if garment_id is None:
            return not changed
        return not any(folded(garment_id).startswith(folded(masked_stem(name))) for name in changed)

    def files_of(self, garment_id: str) -> list[Path]:
        garment = self.files[garment_id]
        return [garment, *filter(None, [self._find.mask(self._masks, self._garments, garment)])]

    def _read_names(self) -> list[set[str]]:
        folders = dict.fromkeys(self._layout)
        return [set(os.listdir(at) if at.is_dir() else ()) for at in folders]  # noqa: PTH208


def _layout(folder: Path) -> tuple[Path, Path]:
    """Find the folders of garments and masks. A dataroot may lack its folder of people."""
    known = [
        (at.garments, at.masks) for at in layouts_directly_in(folder) if at.garments != at.people
    ]
    for garments, masks in [*known, (folder / "test_clothes", folder / "test_edge")]:
        if garments.is_dir():
            return garments, masks if masks.is_dir() else garments
    return folder, folder


def _spelled(name: str) -> Path:
    """Escape a name that is not UTF-8, as from a Windows archive, for URLs and JSON."""
    return Path(os.fsencode(name).decode(errors="backslashreplace"))
