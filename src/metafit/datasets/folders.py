"""Finding photos and masks by name, however a system or a typist has spelled it."""

import os
import re
import unicodedata
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path

from metafit.errors import InputError
from metafit.images import PHOTO_SUFFIXES
from metafit.progress import printable

_MASK_ENDING = re.compile(r"[ _.-]+mask$", re.IGNORECASE)


def folded(name: str) -> str:
    """Normalise a name's case, accents and spaces, so that names that look alike are equal."""
    name = name.replace("\xa0", " ")
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name).casefold())


def photos_in(folder: Path) -> list[Path]:
    """List a folder's photos, without hidden files such as macOS's `._NAME.jpg`."""
    paths = (folder / name for name in _names_in(folder) if not name.startswith("."))
    return [path for path in paths if path.suffix.lower() in PHOTO_SUFFIXES and not path.is_dir()]


def version_of(path: Path) -> tuple[int, ...] | None:
    """Return a value that changes whenever a file or folder is written to or replaced."""
    with suppress(OSError):
        if path.is_file() or path.is_dir():  # A pipe changes by being read.
            status = path.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


def masked_stem(path: Path) -> str:
    """Return the stem without a mask's ending: `shirt` for `shirt_mask.png` or `shirt.jpg`."""
    return _MASK_ENDING.sub("", path.stem)


class Finder:
    """Finds photos and masks by name. It lists each folder only once."""

    def __init__(self) -> None:
        self.photo = cache(self._photo)
        self.mask = cache(self._mask)
        self._spellings = cache(_spellings)
        self._by_stem = cache(_by_stem)

    def has_stem(self, folder: Path, stem: str) -> bool:
        """Tell whether a photo in `folder` has this stem."""
        return folded(stem) in self._by_stem(folder)

    def _photo(self, folder: Path, name: str) -> Path:
        """Find a file even if its case or accents differ. Failing that, return it as written."""
        path = folder
        for part in Path(name.replace("\\", "/")).parts:
            if not os.path.lexists(path / part):
                alike = self._spellings(path).get(folded(part), [])
                composed = unicodedata.normalize("NFC", part)
                alike = [n for n in alike if unicodedata.normalize("NFC", n) == composed] or alike
                part = alike[0] if len(alike) == 1 else part
            path /= part
        return path

    def _mask(self, masks: Path, garments: Path, garment: Path) -> Path | None:
        """Find the picture in `masks` whose name fits `garment` as well as any other garment."""
        name = Path(os.path.relpath(garment, garments))
        if ".." in name.parts:
            return None
        stem, folder = folded(garment.stem), self.photo(masks, str(name.parent))
        rivals = [p for p in self._by_stem(garment.parent).get(stem, []) if folded(p.stem) == stem]
        claims = {
            mask: _closeness(mask, garment)
            for mask in self._by_stem(folder).get(stem, [])
            if all(_closeness(mask, rival) <= _closeness(mask, garment) for rival in rivals)
            and not (mask.name == garment.name and folder.resolve() == garment.parent.resolve())
        }
        best = [mask for mask, claim in claims.items() if claim == max(claims.values())]
        if len(best) > 1:
            raise InputError(
                printable(f"both {best[0]} and {best[1]} could be the mask of {garment}; keep one")
            )
        return best[0] if best else None


def _closeness(mask: Path, garment: Path) -> tuple[bool, bool]:
    return garment.stem in (mask.stem, masked_stem(mask)), folded(mask.name) == folded(garment.name)


def _names_in(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []


def _spellings(folder: Path) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name in _names_in(folder):
        names[folded(name)].append(name)
    return names


def _by_stem(folder: Path) -> dict[str, list[Path]]:
    """Index a folder's photos by stem, and masks by their garment's stem too."""
    photos = defaultdict(list)
    for path in photos_in(folder):
        for stem in {folded(path.stem), folded(masked_stem(path))}:
            photos[stem].append(path)
    return photos
