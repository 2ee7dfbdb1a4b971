"""A folder of results that many runs write to.

A picture is replaced only by a newer one of the same pair. Any other that is in the way or out
of date is renamed, and none is deleted.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import chain, count, product
from pathlib import Path
from typing import get_args

from metafit import __version__
from metafit.batch.names import family, plain_stem, tagged_stems, untagged
from metafit.batch.outputs import Outputs, pictures_in
from metafit.batch.render import Job, Outcome
from metafit.batch.sources import Sources
from metafit.batch.stamps import Stamp, digest, read_stamp, restamp
from metafit.bundle import MANIFEST_FILE, Bundle
from metafit.datasets.pairs import Pair
from metafit.images import Fit
from metafit.pipelines.outfits.annotations import annotation_files
from metafit.pipelines.settings import OUTFIT, Settings, modes_of
from metafit.progress import progress

log = logging.getLogger(__name__)

SHEET = Stamp("sheet")

_FIRST_RELEASE = "0.1.0"


class Results:
    def __init__(self, outputs: Outputs, bundle: Bundle, settings: Settings) -> None:
        self._outputs, self._folder, self._bundle = outputs, outputs.output, bundle
        self._annotations, self._mode = settings.annotations, settings.mode
        self._other_modes = set(modes_of(bundle)) - {settings.mode}
        self._recipe = f"{__version__} {bundle.fingerprint} {settings.fit}"
        if bundle.job == OUTFIT:
            self._recipe += f" {settings.mode}"
        elif settings.fit == "auto":
            self._recipe += f" {settings.max_side}"
        self._sources = Sources(self._folder, outputs.pairs.photos)
        self._masks = defaultdict(set)
        for garment, mask in outputs.pairs.outfits:
            self._masks[garment].add(mask)
        self._tags: dict[Pair, Path] = {}
        self._displaced = self._set_aside = 0
        self._changed = False

        # A tag says nothing once the photos have moved, so these are looked up by their stamps.
        self._families: dict[str, list[Path]] = defaultdict(list)
        self._unclaimed: dict[Hashable, dict[Path, Stamp]] = defaultdict(dict)
        for path in progress(
            pictures_in(self._folder, [outputs.suffix]), "looking at earlier results"
        ):
            if (stem := untagged(path.stem)) != path.stem and (stamp := read_stamp(path)):
                self._families[family(stem)].append(path)
                self._unclaimed[family(stem), self._key(stamp)][path] = stamp

    def claim(self, pair: Pair) -> Job:
        """Settle where the pair's result belongs, and bring any earlier one there."""
        plain = self._named(plain_stem(pair))
        own = self._earlier_result(pair, plain)
        unshared = self._outputs.names.is_free_for(pair)
        if unshared and (own == plain or self._make_way(plain, pair, own)):
            picture = plain
        else:
            picture = self._tagged_name(pair, None if own == plain else own)
            self._tags[pair] = picture
        if own and own != picture:
            own.rename(picture)
        stages = self._outputs.stage_files(
            self._outputs.stages and self._outputs.stages / picture.stem
        )
        places = tuple(self._sources.place(photo) for photo in pair if photo)
        folder = self._annotations
        notes = (file for photo in pair[:2] if folder for file in annotation_files(folder, photo))
        recipe = " ".join([self._recipe, *map(self._sources.content, notes)])
        return Job(pair, picture, stages, recipe, places, is_new=not own)

    def picture(self, pair: Pair) -> Path:
        """Of a pair that has been claimed."""
        return self._tags.get(pair) or self._named(plain_stem(pair))

    def keep(self, job: Job) -> bool:
        """Whether its files are whole and up to date."""
        found = {path: read_stamp(path, if_whole=True) for path in job.files}
        if not (earlier := found[job.picture]):
            return False
        wanted = job.stamp(self._contents(job.pair))
        self._changed |= earlier.digest != wanted.digest
        recipes = (job.recipe.replace(f" {self._mode}", f" {mode}") for mode in self._other_modes)
        if earlier.digest in (digest(recipe, self._contents(job.pair)) for recipe in recipes):
            self.set_aside(job.picture)  # It is no older than the new one, only another.
        if not all(stamp and stamp.digest == wanted.digest for stamp in found.values()):
            return False
        if earlier != wanted and job.picture.suffix != ".png":
            return False  # A new stamp would mean a second lossy encoding.
        for path, stamp in found.items():
            if stamp != wanted:  # its photos have moved
                restamp(path, wanted)
        return True

    def record(self, outcome: Outcome) -> None:
        job = outcome.job
        if outcome.error is None:
            self._sources.vouch_for(job.stamp(outcome.contents))
            tagged = job.is_new and job.pair in self._tags
            self._displaced += tagged and self._outputs.names.is_free_for(job.pair)
            return
        stamps = {path: stamp for path in job.files if (stamp := read_stamp(path))}
        if stamps and not job.is_new and all(contents := self._contents(job.pair)):
            for path, stamp in stamps.items():
                if stamp.digest != digest(job.recipe, contents):
                    self.set_aside(path)

    def sweep(self) -> None:
        """Set aside what no longer shows the photos that it is named after."""
        stages = self._outputs.stages
        staged = map(self._outputs.stage_files, stages.glob("*/")) if stages else iter([])
        files, sheets = chain(pictures_in(self._folder), chain.from_iterable(staged)), []
        for path in progress(files, "checking the results"):
            if (stamp := read_stamp(path)) == SHEET:
                sheets.append(path)
            elif stamp and self._sources.have_outdated(stamp):
                self.set_aside(path)
        for path in sheets if self._changed else []:
            if not self._outputs.is_page(path):
                self.set_aside(path)

    def set_aside(self, path: Path) -> None:
        if self._outputs.is_input(path):
            return
        path.rename(stale_name(path))
        self._set_aside += 1
        self._changed = True

    def log_surprises(self) -> None:
        if self._displaced:
            log.warning("results tagged, as other photos' have their names: %d", self._displaced)
        if self._set_aside:
            log.warning("earlier pictures renamed *.stale: %d", self._set_aside)

    def _earlier_result(self, pair: Pair, plain: Path) -> Path | None:
        name, stamp = family(plain.stem), read_stamp(plain)
        if not stamp and name not in self._families:
            return None
        keys = self._keys(pair)
        shelves = [self._unclaimed.get((name, key), {}) for key in keys]
        found = {path: each for shelf in shelves for path, each in shelf.items()}
        if stamp and self._key(stamp) in keys:
            found[plain] = stamp
        own = next((path for path, each in found.items() if self._has_mask(each, pair.mask)), None)
        if not own and len(found) == len(self._masks[pair.garment]) == 1:
            [own] = found  # another mask is an edit, unless the masks are being compared
        for shelf in shelves:
            if own in shelf:
                del shelf[own]
        return own

    def _key(self, stamp: Stamp) -> Hashable:
        return tuple(map(self._sources.identity, stamp.sources[:2])) or stamp.digest

    def _keys(self, pair: Pair) -> list[Hashable]:
        """Each `_key` that a result of this pair may have."""
        first_release = [
            digest(f"{_FIRST_RELEASE} {self._bundle.fingerprint} {fit}", self._contents(pair))
            for fit in get_args(Fit)
        ]
        return [*product(*map(self._sources.identities, pair[:2])), *first_release]

    def _has_mask(self, stamp: Stamp, mask: Path | None) -> bool:
        if not stamp.sources:  # its digest has matched
            return True
        if mask is None or len(stamp.sources) == 2:
            return mask is None and len(stamp.sources) == 2
        return self._sources.identity(stamp.sources[2]) in self._sources.identities(mask)

    def _make_way(self, plain: Path, pair: Pair, own: Path | None) -> bool:
        """Free the plain name, unless it is another pair's or another still has a right to it."""
        rivals = [plain, *(self._families[family(plain.stem)] if own else [])]
        for path in rivals:
            if path == own or not os.path.lexists(path):
                continue
            stamp = read_stamp(path)
            if stamp and stamp.sources:
                if not self._sources.have_outdated(stamp):
                    return False
            elif own or (stamp and not self._touched_since(path, pair)):
                return False
        if os.path.lexists(plain):
            self.set_aside(plain)
        return True

    def _touched_since(self, picture: Path, pair: Pair) -> bool:
        """The first release's stamp names no photos. If it is not this pair's, and nothing here
        has changed since it was written, it is another's."""
        files = [
            path for path in (*pair, self._bundle.folder / MANIFEST_FILE) if path and path.exists()
        ]
        return any(path.stat().st_ctime_ns >= picture.stat().st_mtime_ns for path in files)

    def _tagged_name(self, pair: Pair, own: Path | None) -> Path:
        """The one that it has, or else a free one."""
        if own and untagged(own.stem) == untagged(next(tagged_stems(pair))):
            return own
        names: Iterator[Path] = (
            self._named(stem) for stem in tagged_stems(pair) if not self._outputs.names.uses(stem)
        )
        path = next(name for name in names if not ((s := read_stamp(name)) and s.sources))
        if os.path.lexists(path):
            self.set_aside(path)
        return path

    def _named(self, stem: str) -> Path:
        return self._folder / f"{stem}{self._outputs.suffix}"

    def _contents(self, pair: Pair) -> list[str]:
        return [self._sources.content(photo) for photo in pair if photo]


def stale_name(path: Path) -> Path:
    """A free one, under which a file is kept that is in the way."""
    endings = (f".{number}.stale" if number > 1 else ".stale" for number in count(1))
    names = (path.with_name(path.name + ending) for ending in endings)
    return next(name for name in names if not os.path.lexists(name))
