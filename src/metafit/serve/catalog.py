"""The garments that a request may name: a folder, followed as it changes.

A garment's files are read for every request, so no answer is stale. What runs in the background
only decides which garments are offered.
"""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from metafit.batch.folders import Finder, folded, photos_in, version_of
from metafit.batch.layouts import layouts_directly_in
from metafit.batch.pairs import without_masks
from metafit.errors import AccuracyError, InputError
from metafit.pipelines.settings import Mode
from metafit.pipelines.tryon import TryOn
from metafit.progress import printable
from metafit.serve.models import Models
from metafit.serve.refusals import Refusal

log = logging.getLogger(__name__)

LOOK_SECONDS = 2.0
_PAGE_SECONDS = 2.0  # A request for a page spends so long on garments that are yet to be checked.
_SETTLED_NS = 2 * 10**9  # Two changes closer than this may leave a folder the same time stamp.
_LARGEST_FILE = 256_000_000


class _Verdict(NamedTuple):
    basis: object
    """The files' versions and the kind of model."""
    modes: tuple[Mode, ...]
    """In which it works."""


class _Listing:
    """A folder's garments by id. An id is only ever a key here, never part of a path."""

    def __init__(self, folder: Path) -> None:
        self._garments = self._masks = folder
        for layout in layouts_directly_in(folder)[:1] if folder.is_dir() else ():
            if layout.garments != layout.people:
                self._garments = layout.garments
                self._masks = layout.masks if layout.masks.is_dir() else layout.garments
        self._watched, self._find = {folder, self._garments, self._masks}, Finder()
        self._stamps: object = None
        self._names = self._read_names()
        # A name that is not UTF-8, as from a Windows archive, could go into no URL or JSON.
        named = {
            Path(os.fsencode(path.name).decode(errors="backslashreplace")): path
            for path in without_masks(photos_in(self._garments))
        }
        taken = Counter(part for name in named for part in (name.stem, name.name))
        ids = {
            name.stem if taken[name.stem] == 1 else name.name: path for name, path in named.items()
        }
        self.files = dict(sorted(ids.items()))

    def is_current(self) -> bool:
        now, stamps = time.time_ns(), list(map(version_of, self._watched))
        if stamps == self._stamps:
            return True
        if self._read_names() != self._names:
            return False
        if all(stamp is None or stamp[-1] < now - _SETTLED_NS for stamp in stamps):
            self._stamps = stamps
        return True

    def outfit(self, garment_id: str) -> list[Path]:
        garment = self.files[garment_id]
        return [garment, *filter(None, [self._find.mask(self._masks, self._garments, garment)])]

    def _read_names(self) -> list[set[str]]:
        return [set(os.listdir(at) if at.is_dir() else ()) for at in self._watched]  # noqa: PTH208


@dataclass(frozen=True)
class Page:
    ids: list[str]
    total: int
    more: bool
    checking: int


class Catalog:
    def __init__(self, folder: Path | None, models: Models, busy: Callable[[], object]) -> None:
        if folder and not folder.is_dir():
            raise InputError(f"--catalog {folder} is not a folder")
        self._folder, self._models, self._busy = folder, models, busy
        self._listing: _Listing | None = None
        self._verdicts: dict[str, _Verdict] = {}
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._follower = threading.Thread(target=self._follow, name="metafit-catalog", daemon=True)

    def start(self) -> None:
        if self._folder:
            self._follower.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._follower.is_alive():
            self._follower.join()

    def read(self, garment_id: str) -> list[bytes]:
        """Its photo and any mask. As bytes, so that a complaint names no path of the server's."""
        try:
            listing = self._current()
            if listing and garment_id in listing.files:
                return list(map(_content, listing.outfit(garment_id)))
        except FileNotFoundError:
            pass
        except (OSError, InputError) as error:
            cause = getattr(error, "strerror", None) or "its files are unclear or too large"
            raise unusable(garment_id, cause) from None
        detail = f"the catalogue has no garment {garment_id[:80]!r}"
        raise Refusal(404, "no_such_garment", detail, "garment")

    def page(self, mode: Mode, search: str, after: str, offset: int, limit: int) -> Page:
        """Of the garments that work in this mode, and have every word of `search` in their id."""
        listing, words = self._current(), folded(search).split()
        if listing is None:
            return Page([], 0, False, 0)
        matching = [name for name in listing.files if all(word in folded(name) for word in words)]
        until, ids, total, checking = time.monotonic() + _PAGE_SECONDS, list[str](), 0, 0
        for name in matching:
            verdict = self._verdicts.get(name)
            if name > after and len(ids) <= offset + limit:
                verdict = self._verdict(listing, name, may_check=time.monotonic() < until)
            checking += verdict is None
            if verdict and mode in verdict.modes:
                total += 1
                ids += [name] if name > after else []
        return Page(ids[offset : offset + limit], total, len(ids) > offset + limit, checking)

    def counts(self) -> dict[str, int]:
        verdicts, listed = (
            list(self._verdicts.values()),
            len(self._listing.files) if self._listing else 0,
        )
        offered = sum(bool(verdict.modes) for verdict in verdicts)
        return {
            "offered": offered,
            "unusable": len(verdicts) - offered,
            "checking": max(0, listed - len(verdicts)),
        }

    def _current(self) -> _Listing | None:
        if self._folder is None:
            return None
        with self._lock:
            if not (self._listing and self._listing.is_current()):
                self._listing = _Listing(self._folder)
                for gone in self._verdicts.keys() - self._listing.files.keys():
                    self._verdicts.pop(gone, None)
            return self._listing

    def _verdict(self, listing: _Listing, name: str, *, may_check: bool = True) -> _Verdict | None:
        """None if its files have changed since the last."""
        with self._models.using() as loaded:
            model, known = loaded.model, self._verdicts.get(name)
            try:
                outfit, causes = listing.outfit(name), []
            except InputError as error:
                outfit, causes = [], [str(error)]
            basis = *map(version_of, outfit), model.bundle.job, model.fit
            if known and known.basis == basis:
                return known
            if not may_check:
                return None
            modes = tuple(
                mode for mode in model.modes if outfit and _works(model, outfit, mode, causes)
            )
        self._verdicts[name] = verdict = _Verdict(basis, modes)
        if not modes:
            log.warning("not offering %s: %s", printable(listing.files[name]), printable(causes[0]))
        return verdict

    def _follow(self) -> None:
        pause = 0.0
        while not self._stopping.wait(pause):
            start = time.thread_time()
            try:
                unchecked = self._look()
                # With a very large folder, looking must not take a core.
                pause = max(LOOK_SECONDS, 20 * (time.thread_time() - start))
                pause = 0 if self._check(unchecked, time.monotonic() + pause) else pause
            except OSError as error:
                log.warning("cannot read the catalogue: %s", error)
                pause = 5 * LOOK_SECONDS

    def _look(self) -> list[str]:
        listing = self._current()
        assert listing is not None
        stale = [
            name for name in listing.files if not self._verdict(listing, name, may_check=False)
        ]
        for name in stale:
            self._verdicts.pop(name, None)
        return stale

    def _check(self, names: list[str], until: float) -> bool:
        """Whether some are left. Shoppers go first, but for no more than a second each time."""
        listing = self._listing
        for name in names:
            for _ in range(20):
                self._stopping.wait(0.05 if self._busy() else 0)
            if self._stopping.is_set() or time.monotonic() > until:
                return True
            if listing and name in listing.files:
                self._verdict(listing, name)
        return False


def unusable(garment_id: str, cause: object) -> Refusal:
    return Refusal(422, "garment_unusable", f"catalogue garment {garment_id}: {cause}", "garment")


def _works(model: TryOn, outfit: list[Path], mode: Mode, causes: list[str]) -> bool:
    try:
        model.prepare_garment(*map(_content, outfit), mode=mode)
    except (InputError, AccuracyError, OSError) as error:
        causes.append(str(error))
        return False
    return True


def _content(path: Path) -> bytes:
    if path.stat().st_size > _LARGEST_FILE or not path.is_file():
        raise InputError(f"it is no file, or over {_LARGEST_FILE // 10**6} MB")
    return path.read_bytes()
