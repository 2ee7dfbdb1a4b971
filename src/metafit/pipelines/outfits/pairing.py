"""The generator's inputs that depend on both people and on the mode."""

import math
from collections.abc import Mapping

import cv2
import numpy as np

from metafit.images.decode import Pixels
from metafit.pipelines.outfits.patches import (
    CANVAS,
    LEFT_ARM,
    LEGS,
    PATCH,
    RIGHT_ARM,
    TORSO,
    eroded,
    paste,
)
from metafit.pipelines.outfits.wearer import Wearer
from metafit.pipelines.settings import Mode

_HIPS = [8, 11]
_BLANK = np.zeros((PATCH, PATCH, 4), np.uint8)


def garment_inputs(person: Wearer, donor: Wearer, mode: Mode) -> dict[str, Pixels]:
    with_top = person if mode == "lower" else donor
    with_bottom = person if mode == "upper" else donor
    if mode == "lower":
        upper = trunk = person.inside(eroded(person.clothes.top, 8))
    else:
        upper, trunk = paste(donor.top_patches, person.quads, 8 if mode == "upper" else 5)

    in_a_dress = with_top.clothes.kind == "dress"
    if in_a_dress:
        lower, waist = np.zeros_like(upper), None
    elif mode == "upper":
        lower, waist = person.inside(eroded(person.clothes.bottom, 8)), _waist_under(trunk, person)
    else:
        lower, _ = paste(donor.bottom_patches, person.quads, 5)
        waist = min(_rows(lower if mode == "full" else person.clothes.bottom), default=None)

    bottom = {} if in_a_dress else with_bottom.bottom_patches
    below_waist = np.arange(CANVAS) >= (CANVAS if waist is None else waist)
    kind = 2 if in_a_dress else int(with_bottom.clothes.kind != "trousers")
    return {
        "parts_pixels": _parts(with_top.top_patches, bottom, mode),
        "kind_pixels": np.full((1, 1, 1), kind, np.uint8),
        "waist_pixels": np.uint8(255) * below_waist.reshape(CANVAS, 1, 1),
        "upper_pixels": upper,
        "lower_pixels": lower,
        "given_layout_pixels": np.full((CANVAS, CANVAS, 1), 255, np.uint8),
    }


def _waist_under(trunk: Pixels, person: Wearer) -> int | None:
    """Find the row where the person's own trousers or skirt start to show below a new top."""
    rows, hips = _rows(person.clothes.bottom)[:1], person.joints[_HIPS]
    if (hips[:, 2] > 0.05).all():
        rows.append(int(hips[:, 1].mean() - 0.75 * math.dist(*hips[:, :2])))
    return max([min(rows), *_rows(trunk)[-1:]]) if rows else None


def _rows(picture: Pixels) -> list[int]:
    """List the rows that are not all black."""
    return list(np.flatnonzero(picture.reshape(CANVAS, -1).any(1)))


def _parts(top: Mapping[int, Pixels], bottom: Mapping[int, Pixels], mode: Mode) -> Pixels:
    tops = [top.get(part, _BLANK) for part in range(10)]
    bottoms = {part: bottom.get(part, _BLANK) for part in (TORSO, *LEGS)}
    for part in () if mode == "full" else (TORSO, *LEGS[::2]):
        bottoms[part] = bottoms[part] * (tops[part][..., 3:] == 0)
    for bare, dressed in ((LEFT_ARM, RIGHT_ARM), (RIGHT_ARM, LEFT_ARM)):
        if tops[dressed][..., 3].any() and not tops[bare][..., 3].any():
            tops[bare] = tops[dressed][:, ::-1].copy()
    planes = [plane for patch in (*tops, *bottoms.values()) for plane in cv2.split(patch)[:3]]
    return np.asarray(cv2.merge(planes), np.uint8)
