"""What a silhouette's shape says about whether it is a garment's."""

import cv2
import numpy as np
from numpy.typing import NDArray

from metafit.images.planes import Floats, Region, length, opened


def runs_off_the_frame(garment: Region) -> bool:
    """Whether the region fills a corner or a whole side, as a floor, table or scene does."""
    sides = garment[1], garment[-2], garment[:, 1], garment[:, -2]
    reach = min(garment.shape) // 6
    corners = [garment[::down, ::across] for down in (1, -1) for across in (1, -1)]
    cornered = any(view[1, 1:reach].all() and view[1:reach, 1].all() for view in corners)
    return bool(
        cornered or any(side[1:-1].all() for side in sides) or np.concatenate(sides).mean() > 0.5
    )


def is_a_panel(garment: Region) -> bool:
    """Whether the region is a whole photo between plain margins, as in a screenshot."""
    height, width = garment.any(axis=1).mean(), garment.any(axis=0).mean()
    large = height * width > 0.6 or max(height, width) == 1
    return bool(large and garment.mean() > 0.97 * height * width)


def is_small(region: Region) -> bool:
    """Whether the region is small enough to be a print on cloth that left no trace."""
    span = max(np.divide(region[_box(region)].shape, region.shape))
    return bool(span < 0.55 or region.mean() < 0.05)


def is_a_top(garment: Region) -> bool:
    """Whether the region is upright, with shoulders and a solid body."""
    box = garment[_box(garment)]
    height, width = box.shape
    if min(height, width) < max(20, 0.4 * max(height, width)):
        return False
    body = box[height * 3 // 10 : height * 3 // 4]
    widths = body.mean(axis=1)
    return bool(
        body[:, width * 2 // 5 : width * 3 // 5].mean() > 0.95
        and box[height // 4].mean() > 0.8 * np.median(widths)
        and widths[-1] > 0.6 * np.median(widths)  # a heart tapers
        and box.mean() < 0.92
        and symmetry(garment) > 0.7
        and symmetry(garment.T) < 0.97  # a badge looks the same upside down
    )


def is_see_through(pixels: Floats, region: Region) -> bool:
    """Whether the backdrop's colour shows inside the region, as between a print's strokes."""
    contrast = length(pixels - np.median(pixels[~region], axis=0))
    bare = contrast[_box(region)] < 0.05 * np.percentile(contrast[region], 75)
    height, width = bare.shape
    chest = bare[height // 4 : height * 3 // 4, width * 2 // 5 : width * 3 // 5]
    return bool(opened(chest, 3, 3).mean() > 0.1)


def symmetry(region: Region) -> float:
    """The share of the region that its mirror image, left to right, covers."""
    box = region[_box(region)]
    return float((box & box[:, ::-1]).sum() / box.sum())


def _box(region: Region) -> tuple[slice, slice]:
    left, top, width, height = cv2.boundingRect(region.astype(np.uint8))
    return slice(top, top + height), slice(left, left + width)


def is_a_rail(region: Region) -> bool:
    """Whether the region runs off both sides under several hooks, as clothes on a rail do."""
    if min(region[:, 1].mean(), region[:, -2].mean()) < 0.25:
        return False
    rows = region[region.any(axis=1)]
    starts = np.diff(rows[: len(rows) // 4].view(np.int8), axis=1, prepend=0) == 1
    return bool(np.percentile(starts.sum(axis=1), 75) >= 3)


def like_skin(pixels: Floats) -> Region:
    """Find the pixels of any skin tone, which include brown hair, wood and tan cloth."""
    red, green, blue = np.moveaxis(pixels, -1, 0)
    return np.asarray((red > 1.12 * green) & (red < 1.9 * green) & (green > blue) & (red > 50))


def is_a_person(pixels: Floats, figure: Region) -> bool:
    """Whether three of four signs show a person: a hood, tan cloth or a tight crop gives one."""
    rows = np.flatnonzero(figure.any(axis=1))
    if _signs_of_a_person(pixels, figure, rows) >= 3:
        return True
    slim = len(rows) > 2.5 * np.percentile(figure[rows].sum(axis=1), 75)  # perhaps full-length
    return bool(
        slim and _signs_of_a_person(pixels, figure, rows[: len(rows) * 2 // 5], cut_off=True) == 4
    )


def _signs_of_a_person(
    pixels: Floats, figure: Region, rows: NDArray[np.intp], cut_off: bool = False
) -> int:
    pixels, body = pixels[rows], figure[rows]
    tenth = max(1, len(body) // 10)
    head, chest = slice(tenth // 2, 2 * tenth), slice(3 * tenth, 6 * tenth)
    widths = body.sum(axis=1)
    spans = body.shape[1] - body.argmax(axis=1) - body[:, ::-1].argmax(axis=1)
    head_width = np.median(widths[head]) / spans.max()
    if head_width < 0.2 or np.median(widths[head] / spans[head]) < 0.8:  # a hook, or straps
        return 0

    face, cloth = pixels[head][body[head]], pixels[chest][body[chest]]
    if not len(cloth):
        return 0
    unlike_the_cloth = length(np.median(face, axis=0) - np.median(cloth, axis=0)) > 20
    cut_off = cut_off or figure[-2].sum() > 0.3 * widths.max()
    return int(sum([head_width < 0.7, like_skin(face).mean() > 0.2, unlike_the_cloth, cut_off]))
