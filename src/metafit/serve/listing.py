"""A snapshot of the catalogue's folder, and the test of whether it is out of date."""

import os
import time
from collections import Counter
from functools import cached_property
from pathlib import Path

from metafit.datasets.folders import Finder, folded, masked_stem, photos_in, version_of
from metafit.datasets.layouts import layouts_directly_in
from metafit.datasets.pairs import without_masks
from metafit.serve.names import searcher, sort_key, words_of

_SETTLED_NS = 2 * 10**9  # Two changes closer than this may leave a folder the same time stamp.


class Listing:
    """A folder's garments by id. An id is only ever a key here, never part of a path."""

    def __init__(self, folder: Path, previous: "Listing | None" = None) -> None:
        """Read the folder. A file keeps the id that it had in the `previous` listing."""
        self._folder, self._find = folder, Finder()
        self._garments, self._masks = self._layout = _layout(folder)
        self._stamps: object = None
        self._names = self._read_names()
        named = {_spelled(path.name): path for path in without_masks(photos_in(self._garments))}
        taken = Counter(part for name in named for part in (name.stem, name.name))
        self._aliases = {name.stem: path for name, path in named.items() if taken[name.stem] == 1}
        self._aliases |= {name.name: path for name, path in named.items()}
        known: dict[Path, str] = (
            {path: name for name, path in previous.files.items()} if previous else {}
        )
        self._ids: dict[Path, str] = {}
        for name, path in named.items():
            is_kept = path in known and self._aliases.get(known[path], path) == path
            new = name.stem if taken[name.stem] == 1 else name.name
            self._ids[path] = known[path] if is_kept else new
        self.files: dict[str, Path] = {
            self._ids[p]: p for p in sorted(self._ids, key=lambda p: sort_key(self._ids[p]))
        }

    def listed_id(self, garment_id: str) -> str | None:
        """Find the listed id of a garment, given that, its file's name or an unambiguous stem."""
        path = self.files.get(garment_id) or self._aliases.get(garment_id)
        return self._ids[path] if path else None

    def matching(self, search: str) -> list[str]:
        """List, in order, the ids that have every word of `search`."""
        if not search:
            return list(self.files)
        matches = searcher(search)
        return [name for name, words in self._words.items() if matches(words)]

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

    @cached_property
    def _words(self) -> dict[str, str]:
        return {name: words_of(name) for name in self.files}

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
