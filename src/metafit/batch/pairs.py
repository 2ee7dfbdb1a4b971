"""Which photos go together: from a pairs file, or every person with every garment."""

import logging
import os
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

from metafit.batch.pairs_file import read_names
from metafit.errors import InputError
from metafit.images import PHOTO_SUFFIXES

logger = logging.getLogger(__name__)


class Pair(NamedTuple):
    person: Path
    garment: Path
    mask: Path | None = None


def dataroot_pairs(dataroot: Path, pairs_file: Path) -> list[Pair]:
    """Each distinct pair that the file lists, in its order. The photos are not opened.

    Names are looked up in test_img/, test_clothes/ and, if it is there, test_edge/.
    """
    people, garments, edges = (dataroot / f"test_{kind}" for kind in ("img", "clothes", "edge"))
    for folder in (people, garments):
        if not folder.is_dir():
            raise InputError(
                f"there is no folder {folder}; "
                "a dataroot holds test_img/, test_clothes/ and, optionally, test_edge/"
            )
    masks = _MaskFolder(edges, garments)
    locate, find_mask = cache(Path.joinpath), cache(masks.find)  # one Path a photo, not a line
    pairs = (
        Pair(
            locate(people, person),
            locate(garments, garment),
            locate(edges, mask) if mask else find_mask(locate(garments, garment)),
        )
        for person, garment, mask in read_names(pairs_file)
    )
    return list(dict.fromkeys(pairs))


def crossed_pairs(person: Path, garment: Path, mask: Path | None = None) -> list[Pair]:
    """Every person with every garment. Each argument is one picture or a folder of them."""
    for role, path in (("person photo", person), ("garment photo", garment), ("mask", mask)):
        if path is not None and not path.exists():
            raise InputError(f"{role} {path}: No such file or directory")
    people, outfits = _photos(person), garments_with_masks(garment, mask)
    if mask is not None and (unmasked := [path for path, found in outfits if not found]):
        if len(unmasked) == len(outfits):
            raise InputError(
                f"no mask in {mask} is named after a garment; "
                f"{unmasked[0].name} takes {unmasked[0].stem}.png or {unmasked[0].stem}_mask.png"
            )
        logger.info("garments with no mask in %s, so it is found: %d", mask, len(unmasked))
    return [Pair(path, *outfit) for path in people for outfit in outfits]


def garments_with_masks(garment: Path, mask: Path | None) -> list[tuple[Path, Path | None]]:
    """In a folder, `shirt_mask.png` beside `shirt.jpg` is no garment, but its default mask."""
    if not garment.is_dir():
        if mask is not None and mask.is_dir():
            mask = _MaskFolder(mask, garment.parent).find(garment)
        return [(garment, mask)]
    if mask is not None and not mask.is_dir():
        raise InputError(f"a folder of garments needs a folder of masks, which {mask} is not")
    photos, masks = _photos(garment), _MaskFolder(mask or garment, garment)
    mask_stems = {f"{path.stem}_mask" for path in photos}
    garments = [path for path in photos if path.stem not in mask_stems]
    if beside := len(photos) - len(garments):
        logger.info("pictures in %s taken for masks, by their names: %d", garment, beside)
    return [(path, masks.find(path)) for path in garments]


def _photos(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if photos := _listed(path):
        return photos
    raise InputError(f"there are no photos directly in {path}")


def _listed(folder: Path) -> list[Path]:
    """Hidden files are left out: macOS keeps a `._NAME.jpg` of metadata beside each photo."""
    return sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() in PHOTO_SUFFIXES
        and not path.name.startswith(".")
        and not path.is_dir()
    )


class _MaskFolder:
    """Masks that are named after the garments in another folder, in any picture format."""

    def __init__(self, masks: Path, garments: Path) -> None:
        self._masks = masks
        self._garments = garments
        self._by_stem: dict[Path, dict[str, list[Path]]] = {}

    def find(self, garment: Path) -> Path | None:
        name = Path(os.path.relpath(garment, self._garments))
        if ".." in name.parts:
            return None
        stems = self._index(self._masks / name.parent)
        candidates = stems.get(name.stem, []) + stems.get(f"{name.stem}_mask", [])
        same_name = self._masks / name
        if same_name in candidates and not (garment.exists() and same_name.samefile(garment)):
            return same_name
        # a.png is the mask of the garment a.png if there is one, and not of a.jpg as well.
        candidates = [
            mask
            for mask in candidates
            if mask.stem != name.stem or not garment.with_name(mask.name).exists()
        ]
        if len(candidates) > 1:
            raise InputError(
                f"both {candidates[0]} and {candidates[1]} could be the mask of {garment}; keep one"
            )
        return candidates[0] if candidates else None

    def _index(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._by_stem:
            self._by_stem[folder] = defaultdict(list)
            for path in _listed(folder) if folder.is_dir() else []:
                self._by_stem[folder][path.stem].append(path)
        return self._by_stem[folder]
