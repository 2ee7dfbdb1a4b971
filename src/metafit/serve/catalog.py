"""The garments that a request may name: a folder, followed as it changes.

A garment's files are read for every request, so no answer is stale. What runs in the background
only decides which garments are offered.
"""

import hashlib
import logging
import math
import threading
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from metafit.datasets.folders import masked_stem, version_of
from metafit.errors import InputError
from metafit.images.inputs import read_photo
from metafit.machine import wall_clock
from metafit.pipelines.settings import Mode
from metafit.progress import printable
from metafit.serve.listing import Listing
from metafit.serve.models import Models
from metafit.serve.names import sort_key
from metafit.serve.refusals import Refusal

log = logging.getLogger(__name__)

LOOK_SECONDS = 2.0
_PAGE_SECONDS = 2.0  # A request for a page spends so long on garments that are yet to be checked.
_RETRY_SECONDS = 300  # A garment may have failed for want of memory or files.
_LARGEST_FILE = 256_000_000


class _Verdict(NamedTuple):
    basis: object
    """What the verdict depends on: the files' versions and the kind of model."""
    modes: tuple[Mode, ...]
    """The modes in which the garment works."""
    lapses: float
    version: str


@dataclass(frozen=True)
class Page:
    versions: dict[str, str]
    """Each garment's id, in order, with a hash of its files."""
    total: int
    more: bool
    checking: int


class Catalog:
    """Reads garments by id, and checks in the background which of them work."""

    def __init__(self, folder: Path | None, models: Models, busy: Callable[[], object]) -> None:
        if folder and not folder.is_dir():
            raise InputError(f"--catalog {folder} is not a folder")
        self._folder, self._models, self._busy = folder, models, busy
        self._listing: Listing | None = None
        self._verdicts: dict[str, _Verdict] = {}
        self._listing_lock, self._page_lock = threading.Lock(), threading.Lock()
        self._stopping = threading.Event()
        self._follower = threading.Thread(target=self._follow, name="metafit-catalog", daemon=True)

    def start(self) -> None:
        if self._folder:
            self._follower.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._follower.is_alive():
            self._follower.join()

    def read(self, garment_id: str) -> list[bytes]:
        """Read a garment's photo and any mask. Given bytes, no error names a path of ours."""
        with self._finding(garment_id) as (listing, name):
            return list(map(_content, listing.files_of(name)))

    def offered_photo(self, garment_id: str) -> tuple[bytes, str]:
        """Read a garment's photo and version, only if these very bytes passed the check."""
        with self._finding(garment_id) as (listing, name):
            files = list(map(_content, listing.files_of(name)))
            verdict = self._check(listing, name)
        if not verdict.modes or verdict.version != _version(files):
            raise unusable(garment_id, "it is not on offer")
        return files[0], verdict.version

    def page(self, mode: Mode, search: str, after: str, offset: int, limit: int) -> Page:
        """List the garments that work in this mode and have every word of `search` in their id.

        The page ends before the first unchecked garment, so that no later page skips that one.
        """
        try:
            listing = self._current()
        except OSError as error:
            raise Refusal(503, "busy", f"the catalogue cannot be read: {error.strerror}") from None
        if listing is None:
            return Page({}, 0, False, 0)
        matching = listing.matching(search)
        first = bisect_right(matching, sort_key(after), key=sort_key)
        found, more = list[tuple[str, str]](), False
        with ExitStack() as stack:
            until = 0.0  # One request checks at a time, so that thumbnails keep a thread.
            if self._page_lock.acquire(blocking=False):
                stack.callback(self._page_lock.release)
                until = time.monotonic() + _PAGE_SECONDS
            for name in matching[first:]:
                if time.monotonic() < until:
                    self._check(listing, name)
                verdict = self._verdicts.get(name)
                if more := not verdict or (mode in verdict.modes and len(found) == offset + limit):
                    break
                found += [(name, verdict.version)] if verdict and mode in verdict.modes else []
        verdicts = list(map(self._verdicts.get, matching))
        total = sum(mode in verdict.modes for verdict in verdicts if verdict)
        return Page(dict(found[offset:]), total, more, verdicts.count(None))

    def counts(self) -> dict[str, int]:
        verdicts = list(self._verdicts.values())
        listed = len(self._listing.files) if self._listing else 0
        offered = sum(bool(verdict.modes) for verdict in verdicts)
        checking = max(0, listed - len(verdicts))
        return {"offered": offered, "unusable": len(verdicts) - offered, "checking": checking}

    @contextmanager
    def _finding(self, garment_id: str) -> Iterator[tuple[Listing, str]]:
        """Yield a garment's listing and listed id, and turn a failure to read into a refusal."""
        try:
            listing = self._current(garment_id)
            if not (listing and (name := listing.listed_id(garment_id))):
                raise FileNotFoundError
            yield listing, name
        except FileNotFoundError:
            detail = f"the catalogue has no garment {garment_id[:80]!r}"
            raise Refusal(404, "no_such_garment", detail, "garment") from None
        except (OSError, InputError) as error:
            cause = getattr(error, "strerror", None) or "its files are unclear or too large"
            raise unusable(garment_id, cause) from None

    def _current(self, garment_id: str | None = None) -> Listing | None:
        """Give a listing that is up to date, or at least so for one garment, which is quicker."""
        if self._folder is None:
            return None
        if (listing := self._listing) and listing.is_current(garment_id):
            return listing
        with self._listing_lock:
            if not (self._listing and self._listing.is_current(garment_id)):
                self._listing = Listing(self._folder, self._listing)
                for gone in self._verdicts.keys() - self._listing.files.keys():
                    self._verdicts.pop(gone, None)
                if not self._listing.files:
                    log.warning("there are no garments in %s", self._folder)
            return self._listing

    def _basis(self, listing: Listing, name: str) -> object:
        model = self._models.current.model
        with suppress(InputError, OSError):
            return (
                *map(version_of, listing.files_of(name)),
                type(model.pipeline),
                model.settings.fit,
            )
        return None

    def _is_due(self, listing: Listing, name: str) -> bool:
        known = self._verdicts.get(name)
        return (
            not known
            or known.basis != self._basis(listing, name)
            or known.lapses < time.monotonic()
        )

    def _check(self, listing: Listing, name: str) -> _Verdict:
        if not self._is_due(listing, name) and (standing := self._verdicts.get(name)):
            return standing
        basis, known, modes, causes = self._basis(listing, name), self._verdicts.get(name), [], []
        files: list[bytes] = []
        with self._models.using() as loaded:
            for mode in loaded.model.pipeline.modes:
                try:
                    files = files or list(map(_content, listing.files_of(name)))
                    _refuse_stray_mask(listing.files[name], files[0])
                    loaded.model.prepare_garment(*files, mode=mode)
                    modes.append(mode)
                except Exception as error:  # One garment must not end the checking.
                    causes.append(str(error))
        lapses = math.inf if modes else time.monotonic() + _RETRY_SECONDS
        self._verdicts[name] = verdict = _Verdict(basis, tuple(modes), lapses, _version(files))
        if not modes and not (known and known[:2] == (basis, ())):
            log.warning("not offering %s: %s", printable(listing.files[name]), printable(causes[0]))
        return verdict

    def _follow(self) -> None:
        pause = 0.0
        while not self._stopping.wait(pause):
            start = time.thread_time()
            try:
                listing = self._current()
            except OSError as error:
                log.warning("cannot read the catalogue: %s", error)
                pause = 5 * LOOK_SECONDS
                continue
            assert listing is not None
            due = deque(name for name in listing.files if self._is_due(listing, name))
            # With a very large folder, looking must not take a core.
            until = time.monotonic() + max(LOOK_SECONDS, 20 * (time.thread_time() - start))
            while due and time.monotonic() < until and not self._stopping.is_set():
                seconds = wall_clock(partial(self._check, listing, due.popleft()))()
                self._stopping.wait(2 * seconds if self._busy() else 0)  # Shoppers go first.
            pause = max(0, until - time.monotonic())


def unusable(garment_id: str, cause: object) -> Refusal:
    return Refusal(422, "garment_unusable", f"catalogue garment {garment_id}: {cause}", "garment")


def _content(path: Path) -> bytes:
    if path.stat().st_size > _LARGEST_FILE or not path.is_file():
        raise InputError(f"it is no file, or over {_LARGEST_FILE // 10**6} MB")
    return path.read_bytes()


def _version(files: list[bytes]) -> str:
    return "".join(hashlib.sha256(file).hexdigest()[:16] for file in files)


def _refuse_stray_mask(path: Path, content: bytes) -> None:
    """Refuse a file that is named like a mask and looks like one. A ski_mask may be for sale."""
    if masked_stem(path) != path.stem:
        levels = np.asarray(read_photo(content, 256).image)
        if levels[0, 0].max() < 16 and ((levels < 16) | (levels > 240)).mean() > 0.9:
            raise InputError("it is a mask, and its garment is missing")
