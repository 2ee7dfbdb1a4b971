"""What has become of the photos that a folder's results were made from."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from functools import cache, cached_property
from itertools import chain
from pathlib import Path

from metafit.batch.stamps import Source, Stamp, content_of
from metafit.datasets.folders import folded, photos_in

Place = tuple[str, str]
"""A `Source` without its content."""

_FOLDER_LIST = ".photo-folders"


class Sources:
    """Folders are known by the way to them from the results, so a project may move as a whole."""

    def __init__(self, results: Path, photos: Collection[Path]) -> None:
        self.content = cache(content_of)
        self._photos = photos
        self._decoded: set[Source] = set()
        self._is_outdated = cache(self._judge)
        self._stems_in = cache(lambda folder: {folded(path.stem) for path in photos_in(folder)})

        results = results.resolve()
        ways = {folder: _way(results, folder) for folder in {path.parent for path in photos}}
        self._ids = {folder: _id(way) for folder, way in ways.items()}
        known = _remembered(results / _FOLDER_LIST, set(ways.values()))
        self._folders = {_id(way): results / way for way in known}
        self._folders |= {number: folder for folder, number in self._ids.items()}

    def place(self, photo: Path) -> Place:
        return self._ids[photo.parent], photo.name

    def identities(self, photo: Path) -> tuple[Place, str]:
        """Each `identity` that stands for this photo."""
        return self.place(photo), self.content(photo)

    def identity(self, source: Source) -> Place | str:
        """A photo is known by its place or, once it has left that, by its content."""
        return (source.folder, source.name) if self._path(source) else source.content

    def vouch_for(self, stamp: Stamp) -> None:
        """Its photos were so during this run, whatever they were before or are by its end."""
        self._decoded.update(stamp.sources)

    def have_outdated(self, stamp: Stamp) -> bool:
        """Whether a photo was edited, renamed or replaced. One that was only removed was not."""
        return any(
            source not in self._decoded and self._is_outdated(source, at < 2)
            for at, source in enumerate(stamp.sources)
        )

    def _judge(self, source: Source, names_the_result: bool) -> bool:
        if path := self._path(source):
            return self.content(path) not in ("", source.content)
        if not names_the_result:
            return False
        stem, folder = Path(source.name).stem, self._folders.get(source.folder)
        if folder and folded(stem) in self._stems_in(folder):
            return True
        return stem not in self._stems_by_content.get(source.content, {stem})

    def _path(self, source: Source) -> Path | None:
        folder = self._folders.get(source.folder)
        return folder / source.name if folder and os.path.lexists(folder / source.name) else None

    @cached_property
    def _stems_by_content(self) -> dict[str, set[str]]:
        """Reads every known photo, so it waits until one is missed."""
        stems = defaultdict(set)
        for path in chain(self._photos, *map(photos_in, self._folders.values())):
            stems[self.content(path)].add(path.stem)
        return stems


def _way(start: Path, folder: Path) -> str:
    folder = Path(os.path.realpath(folder))
    return Path(
        os.path.relpath(folder, start) if folder.drive == start.drive else folder
    ).as_posix()


def _id(way: str) -> str:
    return hashlib.sha256(os.fsencode(way)).hexdigest()[:16]


def _remembered(file: Path, ways: set[str]) -> set[str]:
    """Those of earlier runs, once `ways` are added. Appending lets runs share the folder."""
    known = set()
    for line in file.read_bytes().splitlines() if file.exists() else []:
        with suppress(ValueError):  # cut short by a crash
            known.add(str(json.loads(line)))
    if new := ways - known:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a") as lines:
            lines.write("".join(f"\n{json.dumps(way)}" for way in sorted(new)))
    return known
