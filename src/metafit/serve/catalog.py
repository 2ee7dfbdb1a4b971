"""The garments that a request may name."""

import functools
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from PIL import Image

from metafit.batch.layouts import layouts_directly_in
from metafit.batch.pairs import garments_with_masks
from metafit.errors import InputError
from metafit.images import garment_pixels
from metafit.pipelines.tryon import TryOn
from metafit.serve.pictures import encode

Result = TypeVar("Result")

_SMALL_GARMENTS, _LARGE_GARMENTS = 256, 16  # 50 MB at 256 × 192; 150 MB in full detail


class Catalog:
    """Listed once, at start-up. An id is only ever a key here, never part of a path."""

    def __init__(self, model: TryOn, folder: Path | None) -> None:
        self._model = model
        self._files = _listing(folder) if folder else {}
        kept = _LARGE_GARMENTS if model.fit == "auto" else _SMALL_GARMENTS
        self.photo = functools.lru_cache(kept)(functools.partial(self._read, model.prepare_garment))
        self.thumbnail = functools.lru_cache(4 * _SMALL_GARMENTS)(
            functools.partial(self._read, self._thumbnail)
        )

    @property
    def ids(self) -> list[str]:
        return list(self._files)

    def __contains__(self, garment_id: str) -> bool:
        return garment_id in self._files

    def _thumbnail(self, garment: bytes, mask: bytes | None) -> bytes:
        """A JPEG. It is not placed as `auto` would, which stretches it."""
        pixels, _ = garment_pixels(garment, mask, self._model.size, self._model.fit)
        return encode(Image.fromarray(pixels), "jpeg")

    def _read(self, use: Callable[[bytes, bytes | None], Result], garment_id: str) -> Result:
        garment, mask = self._files[garment_id]
        try:
            # As bytes, so that a complaint names no path of the server's.
            return use(garment.read_bytes(), mask.read_bytes() if mask else None)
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
