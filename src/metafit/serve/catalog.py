"""The garments that a request may name."""

import functools
import os
from collections import Counter
from pathlib import Path

from metafit.batch.layouts import layouts_directly_in
from metafit.batch.pairs import garments_with_masks
from metafit.errors import InputError
from metafit.pipelines.tryon import TryOn
from metafit.runtime.photos import Photo

_DECODED_GARMENTS = 256  # 50 MB at 256 × 192


class Catalog:
    """Listed once, at start-up. An id is only ever a key here, never part of a path."""

    def __init__(self, model: TryOn, folder: Path | None) -> None:
        self._model = model
        self._files = _listing(folder) if folder else {}
        self.photo = functools.lru_cache(_DECODED_GARMENTS)(self._decode)

    @property
    def ids(self) -> list[str]:
        return list(self._files)

    def __contains__(self, garment_id: str) -> bool:
        return garment_id in self._files

    def _decode(self, garment_id: str) -> Photo:
        garment, mask = self._files[garment_id]
        try:
            # As bytes, so that a complaint names no path of the server's.
            return self._model.prepare_garment(garment.read_bytes(), mask and mask.read_bytes())
        except OSError as error:
            raise InputError(f"catalogue garment {garment_id}: {error.strerror}") from error
        except InputError as error:
            raise InputError(f"catalogue garment {garment_id}: {error}") from error


def _listing(folder: Path) -> dict[str, tuple[Path, Path | None]]:
    if not folder.is_dir():
        raise InputError(f"--catalog {folder} is not a folder")
    garments, masks = folder, None
    for layout in layouts_directly_in(folder)[:1]:
        if layout.garments != layout.people:
            garments, masks = layout.garments, layout.masks if layout.masks.is_dir() else None
    files = garments_with_masks(garments, masks)
    # A name that is not UTF-8, as from a Windows archive, could go into no URL or JSON.
    named = {
        Path(os.fsencode(pair[0].name).decode(errors="backslashreplace")): pair for pair in files
    }
    taken = Counter(part for name in named for part in (name.stem, name.name))
    return {name.stem if taken[name.stem] == 1 else name.name: pair for name, pair in named.items()}
