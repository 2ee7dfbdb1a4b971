"""Which pixels are cloth.

A soft shadow and grey cloth have the same colours, but cloth ends in a step and a shadow in a ramp.
Doubt goes to the cloth: a kept shadow is a blemish, a lost sleeve a wrong product.
The constants were chosen with benchmarks/masks.py.
"""

import cv2
import numpy as np

from metafit.images import planes
from metafit.images.backdrop import Contrast
from metafit.images.planes import (
    Floats,
    Region,
    averaged,
    blurred,
    closed,
    filled,
    grown,
    opened,
    reached,
)

_WIDEST_SHADOW = 28  # pixels


def cloth_by_colour(contrast: Contrast) -> tuple[Region, bool]:
    """All that differs from the backdrop, less shadows and light; and whether it casts a shadow."""
    steps = _steps(contrast.pixels)
    faint = 2.2 * contrast.noise + 0.018 * contrast.ripples
    bold = _bold_cloth(contrast, steps, [0.005 + 1 / (1 + (step / faint) ** 2) for step in steps])
    cloth, shadowed = _with_pale_cloth(contrast, bold, np.maximum(*steps) > 5 * faint + 1)
    blur = contrast.total < (0.2 if shadowed else 0.3) * planes.highest(contrast.total, 3)
    cloth &= ~(planes.outline(cloth) & blur)
    seams = closed(opened(cloth, 1, 3), 7, 1)  # between dark and pale cloth
    return filled(cloth | seams | _stripes(cloth) | _folds(cloth)), shadowed


def _bold_cloth(contrast: Contrast, steps: list[Floats], costs: list[Floats]) -> Region:
    """Find clearly visible cloth by a minimum cut. A link through flat colour costs 1."""
    noise, ripples, rim = contrast.noise, contrast.ripples, planes.rim(contrast.total.shape)
    grain = 0.5 + 2 * noise
    no_lighter = contrast.lighter < grain + 0.025 * contrast.boldest
    bare = reached(rim, no_lighter & (contrast.total < grain + 0.05 * ripples))
    foreign = _beyond(contrast.unexplained, grain + 0.04 * ripples)  # no shadow's colour
    below, beside = steps
    # Steps on both sides of a pixel, which a lone edge does not give.
    rough = np.minimum(below + beside, np.roll(below, 1, 0) + np.roll(beside, 1, 1))
    textured = _beyond(averaged(rough, 3), 2 * noise + 0.06 * ripples)

    # Of what could be either, shadows hug foreign colours, and are never far from the backdrop.
    hugging = np.minimum(averaged(foreign, 15) / 0.15, 1)
    outside = bare | (rim & (foreign < 1))
    depth = planes.distance_to(outside)
    inland = _beyond(depth, _WIDEST_SHADOW / 2) * (1 - hugging)
    evidence = 0.3 * foreign + 0.1 * textured + 0.03 * (inland - hugging) + 0.0075
    evidence -= 0.06 * _ramps(contrast.lighter, depth) * (1 - foreign)
    evidence[bare] = -0.08
    evidence -= rim * (1 - foreign)

    sure = ~grown(foreign < 1, 3, 3) | (depth > _WIDEST_SHADOW)
    brighter = contrast.lighter > averaged(contrast.lighter, 5)
    kinds = np.where(outside, 0, 1 + brighter + 2 * (foreign > 0.5))
    return planes.best_region(evidence, costs, kinds, sure, ~grown(~bare, 3, 3))


def _with_pale_cloth(contrast: Contrast, bold: Region, sharp: Region) -> tuple[Region, bool]:
    """Add what adjoins the bold cloth, if it ends sharply or the garment casts no shadow."""
    cloth = bold | _stripes(bold)
    coloured = abs(contrast.lighter) > 2 + 2 * contrast.noise + 0.03 * contrast.boldest
    rest = opened(coloured & ~cloth, 3, 3)
    labels, areas = planes.pieces(rest)
    border = rest & grown(~coloured & ~cloth, 3, 3)
    votes = np.bincount(labels[border], grown(sharp, 3, 3)[border] - 0.7, len(areas))
    pale = (votes > 0).take(labels)

    # A shadow follows much of the outline. A striped top's shoulders and hem may both be pale.
    banded = closed(cloth, 31, 1)
    around = grown(banded, 7, 7) & ~grown(banded, 3, 3)
    least = 0.5 if banded.sum() > 1.15 * bold.sum() else 0.3
    shade = around & coloured & (contrast.lighter < 0) & ~pale
    shadowed = bool(shade.sum() > least * around.sum())
    if not shadowed:  # what runs off the frame is the studio's light
        pale |= rest & ~reached(planes.rim(rest.shape), rest)
    return filled(reached(cloth, cloth | (grown(pale, 3, 3) & coloured))), shadowed


def _beyond(values: Floats, tolerance: Floats | float) -> Floats:
    """0 up to the tolerance, rising to 1 at twice that."""
    return np.clip(values / tolerance - 1, 0, 1)


def _ramps(lighter: Floats, depth: Floats) -> Region:
    """Shade that deepens steadily on the way in from the backdrop. Cloth's own lightens."""
    fine, coarse = blurred(lighter, 1), blurred(lighter, 2)
    steady = planes.slope(fine - coarse) < 0.35 * planes.slope(coarse)  # blur flattens a step
    inwards = planes.gradient(blurred(depth, 2))
    deepening = (planes.gradient(coarse) * inwards).sum(axis=0) < -1
    ramps: Region = steady & deepening & (lighter < 0) & (depth < 20)
    return ramps


def _steps(pixels: Floats) -> list[Floats]:
    """The step to the next pixel down and across, less the slope that goes on to either side."""
    # JPEG keeps light sharper than colour.
    sharp = cv2.transform(pixels, (np.eye(3) + np.array([0.299, 0.587, 0.114])) / 2)
    links = []
    for axis in (0, 1):
        changes = np.roll(sharp, -1, axis) - sharp
        changes.swapaxes(0, axis)[-1] = 0
        before, after = np.roll(changes, 2, axis), np.roll(changes, -2, axis)
        slope = np.minimum(np.maximum(np.minimum(before, after), 0), np.maximum(before, after))
        # A soft edge is steeper in its middle than to either side.
        links.append(np.maximum(planes.length(changes - slope) - planes.length(slope) / 2, 0))
    return links


def _stripes(cloth: Region) -> Region:
    """Gaps among bands that lie in a row. Across a sleeve and its gap there are fewer edges."""
    found = np.zeros_like(cloth)
    for bands, gaps, least_edges, widest in ((cloth, found, 4, 21), (cloth.T, found.T, 7, 13)):
        bands = opened(np.ascontiguousarray(bands), 1, 3)
        edges = np.diff(bands, axis=0, prepend=False).view(np.uint8)
        several = cv2.boxFilter(edges, -1, (1, 2 * widest + 11), normalize=False) >= least_edges
        between = closed(bands, widest, 1) & ~bands
        gaps |= opened(between & several, 1, 5)
    return found


def _folds(cloth: Region) -> Region:
    """Slits up the middle. A top has none, so they are folds that catch the light."""
    columns = np.flatnonzero(opened(cloth, 9, 1).any(axis=0))
    middle = np.zeros(cloth.shape[1], np.bool_)
    middle[columns[len(columns) * 7 // 20 : len(columns) * 13 // 20]] = True
    return opened(closed(cloth, 1, len(columns) // 8 | 1) & ~cloth & middle, 21, 1)


def faint_edges(contrast: Contrast, cloth: Region) -> Region:
    """Steps too small for one pixel to show, once they are averaged along their length."""
    fine, coarse = (planes.slope(blurred(contrast.lighter, sigma)) for sigma in (1.5, 5))
    steps = fine - 1.2 * coarse  # more blur flattens a step, but hardly a shadow
    noise = np.median(fine[::3, ::3][~cloth[::3, ::3]])
    edges = steps > max(2 * noise, 0.4)
    labels, areas = planes.pieces(grown(edges, 3, 3))
    long: Region = edges & (areas > 120).take(labels)  # noise makes short ones
    return long


def within_edges(cloth: Region, edges: Region) -> Region:
    """Add what faint edges enclose. Where one side has none, mirror the other's outline."""
    walls = cloth | closed(edges, 9, 1) | closed(edges, 1, 9)
    whole = planes.enclosed(walls)
    unedged = planes.outline(whole) & ~grown(edges, 5, 5)
    if unedged.sum() > 0.1 * planes.outline(whole).sum():
        _, top, _, height = cv2.boundingRect(walls.view(np.uint8))
        body = walls[top + height // 2 : top + height]
        # Twice the column about which the body is mirrored.
        twice = int(np.median(body.shape[1] + body.argmax(1) - body[:, ::-1].argmax(1)))
        span = walls[:, max(0, twice - body.shape[1]) : twice]
        span |= span[:, ::-1].copy()
        # Shoulders catch the most light, and run straight from the collar to the sleeves.
        walls[top : top + height // 4 + 1] = planes.hull(walls[top : top + height // 4 + 1])
        whole = planes.enclosed(walls)
    return filled(cloth | opened(~grown(~whole, 3, 3), 5, 5))  # an edge spreads past the cloth


def pale_shoulders(contrast: Contrast, garment: Region) -> Region:
    """Bays in one shoulder where the other has cloth, unless they hold the bare backdrop."""
    left, top, width, height = cv2.boundingRect(garment.view(np.uint8))
    box = np.s_[top : top + height // 3 + 1, left : left + width]
    bays = np.zeros_like(garment)
    bays[box] = (garment[box][:, ::-1] & planes.hull(garment[box])) & ~garment[box]
    return reached(opened(bays & (contrast.total > 3 * contrast.noise), 5, 5), bays)


def sleeve_gaps(contrast: Contrast, garment: Region, shadowed: bool) -> Region:
    """Tall, slim patches of backdrop, shaded or not, between a long sleeve and the body."""
    pixels = contrast.pixels
    sample = np.flatnonzero(garment)[::7]
    colour = np.median(pixels.reshape(-1, 3)[sample], axis=0)
    weights = np.full((1, 3), 1 / 3)
    shade = (cv2.transform(pixels, weights) / (colour.mean() + 1)).clip(0.7, 1)
    from_cloth = planes.length(pixels - cv2.merge([shade * level for level in colour]))
    # White may be a print, and the masks that the network was trained on keep white gaps too.
    unlike_cloth = (from_cloth > 4 * contrast.noise + 3) & (cv2.transform(pixels, weights) < 250)
    gaps = np.zeros_like(garment)
    left, top, width, height = cv2.boundingRect(garment.view(np.uint8))
    middle = left + width / 2
    for distance in (contrast.total, contrast.unexplained)[: 1 + shadowed]:
        alike = distance < 0.25 * np.percentile(distance.take(sample), 60)
        patches = opened(garment & unlike_cloth & alike, 13, 1)  # taller than a stripe is thick
        patches &= closed(opened(garment & ~patches, 1, 5), 1, 31)
        _, labels, boxes, _ = cv2.connectedComponentsWithStats(patches.view(np.uint8))
        x, y, wide, tall, _ = boxes.T
        long = (tall > 0.15 * height) & (np.arange(len(boxes)) > 0)
        # In the middle, it is the cloth itself that has the backdrop's colour.
        if not (long & (np.maximum(x - middle, middle - x - wide) < 0.12 * width)).any():
            gaps |= (long & (tall > 2 * wide) & (y > top + 0.2 * height)).take(labels)
    return gaps
