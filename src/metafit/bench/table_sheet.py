"""The sheet of the pairs on which a table's bundles differ most."""

import io
from collections.abc import Sequence

import numpy as np
from PIL.PngImagePlugin import PngInfo

from metafit.errors import InputError
from metafit.evaluation.quality import Shown
from metafit.images import person_pixels
from metafit.images.decode import Pixels
from metafit.images.resizing import within
from metafit.sheets import Picture, sheet

_LONGEST_SIDE = 512
_GAIN = 4


def draw_sheet(names: Sequence[str], pairs: Sequence[Shown]) -> bytes:
    """Draw a PNG with each pair's photos, every bundle's picture, and what each changes."""
    rows: list[list[Picture | str]] = []
    for pair, photo, pictures in pairs:
        first, *others = pictures
        changes = (_difference(other, first) for other in others or [photo])
        real, *made = (within(x, _LONGEST_SIDE) for x in (photo, *pictures, *changes))
        garment: Picture | str
        try:
            garment = person_pixels(pair.garment, real.shape[:2])
        except InputError:  # It was readable when it was scored.
            garment = pair.garment.name
        rows.append([pair.person.name, garment, real, *made])
    changed = [f"{name}, difference x{_GAIN}" for name in names[1:] or names]
    content, notes = io.BytesIO(), PngInfo()
    notes.add_text("Software", "metafit-bench sheet")
    sheet(rows, ["", "garment", "real photo", *names, *changed]).save(content, "PNG", pnginfo=notes)
    return content.getvalue()


def _difference(picture: Pixels, other: Pixels) -> Pixels:
    gap: Pixels = (np.abs(picture.astype(np.int16) - other) * _GAIN).clip(0, 255).astype(np.uint8)
    return gap
