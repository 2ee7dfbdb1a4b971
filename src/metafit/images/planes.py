"""Filters, shapes and the minimum cut, on H×W arrays. None of it knows what a garment is."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Region = NDArray[np.bool_]


def length(colours: Floats) -> Floats:
    """The length of colour differences, scaled so that a step of one grey level is 1."""
    squares: Floats = np.square(colours) @ np.full(3, 1 / 3, np.float32)
    return np.sqrt(squares)


def blurred(levels: Floats, sigma: float) -> Floats:
    return np.asarray(cv2.GaussianBlur(levels, (0, 0), sigma))


def averaged(levels: Floats, side: int) -> Floats:
    return np.asarray(cv2.blur(levels, (side, side)))


def gradient(levels: Floats) -> Floats:
    """2×H×W: the change for each pixel across and down."""
    return np.array([cv2.Sobel(levels, -1, x, 1 - x, ksize=1, scale=0.5) for x in (1, 0)])


def slope(levels: Floats) -> Floats:
    across, down = gradient(levels)
    return np.asarray(cv2.magnitude(across, down))


def highest(levels: Floats, side: int) -> Floats:
    return np.asarray(cv2.dilate(levels, np.ones((side, side), np.uint8)))


def grown(region: Region, height: int, width: int) -> Region:
    return cv2.dilate(region.view(np.uint8), np.ones((height, width), np.uint8)).view(np.bool_)


def opened(region: Region, height: int, width: int) -> Region:
    return grown(~grown(~region, height, width), height, width)


def closed(region: Region, height: int, width: int) -> Region:
    """Close the region's gaps, except those between it and the frame."""
    padded = np.zeros(np.add(region.shape, (2 * height, 2 * width)), np.bool_)
    padded[height:-height, width:-width] = region
    return ~opened(~padded, height, width)[height:-height, width:-width]


def distance_to(region: Region) -> Floats:
    return np.asarray(cv2.distanceTransform((~region).view(np.uint8), cv2.DIST_L2, 3))


def pieces(region: Region) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Each pixel's label, 0 outside the region, and each label's area, 0 for label 0."""
    labels = cv2.connectedComponents(region.view(np.uint8), connectivity=4)[1].astype(np.intp)
    return labels, np.bincount(labels[region], minlength=1)


def reached(start: Region, through: Region) -> Region:
    labels, areas = pieces(through)
    hit = np.zeros(len(areas), np.bool_)
    hit[labels[start & through]] = True
    return hit.take(labels)


def rim(shape: tuple[int, ...], width: int = 1) -> Region:
    frame = np.ones(shape[:2], np.bool_)
    frame[width:-width, width:-width] = False
    return frame


def filled(region: Region) -> Region:
    return ~reached(rim(region.shape), ~region)


def outline(region: Region) -> Region:
    return region & grown(~region, 3, 3)


def hull(region: Region) -> Region:
    convex = region.astype(np.uint8)
    cv2.fillConvexPoly(convex, cv2.convexHull(cv2.findNonZero(convex)), 1)
    return convex.view(np.bool_)


def enclosed(walls: Region) -> Region:
    """Find what has a wall on all four sides, however far away."""
    inside = np.ones_like(walls)
    for axis in (0, 1):
        inside &= np.logical_or.accumulate(walls, axis)
        inside &= np.flip(np.logical_or.accumulate(np.flip(walls, axis), axis), axis)
    return inside


def best_region(
    evidence: Floats, costs: list[Floats], kinds: NDArray[np.int_], inside: Region, outside: Region
) -> Region:
    """The region with the most evidence, less the costs of the links down and across that it cuts.

    For speed, the pixels of one kind in a 2×2 block go together, and so do all that are
    surely `inside` or `outside`.
    """
    from scipy import sparse  # slow to import, and only finding a mask needs it
    from scipy.sparse import csgraph

    height, width = evidence.shape
    blocks = np.add.outer(np.arange(height) // 2 * (width // 2 + 1), np.arange(width) // 2)
    cells = 2 + kinds + (kinds.max() + 1) * blocks
    cells[outside], cells[inside] = 1, 0
    used = np.bincount(cells.ravel()) > 0
    used[:2] = True
    cells, count = (used.cumsum() - 1).take(cells), used.sum()
    totals, each = np.bincount(cells.ravel(), evidence.ravel(), count)[2:], np.arange(2, count)
    links = [(np.where(totals > 0, 0, each), np.where(totals > 0, each, 1), abs(totals))]
    for one, other, cost in (
        (cells[:-1], cells[1:], costs[0][:-1]),
        (cells[:, :-1], cells[:, 1:], costs[1][:, :-1]),
    ):
        apart = one != other
        one, other, cost = one[apart], other[apart], cost[apart]
        links += [(one, other, cost), (other, one, cost)]
    starts, ends, room = (np.concatenate(part) for part in zip(*links, strict=True))
    whole = np.array([room * 200 + 0.5, starts, ends], np.int32)  # the solver takes nothing else
    graph = sparse.csr_array((whole[0], (whole[1], whole[2])), shape=(count, count))
    spare = graph - csgraph.maximum_flow(graph, 0, 1).flow
    kept: Region = np.zeros(count, np.bool_)
    kept[csgraph.breadth_first_order(spare > 0, 0, return_predecessors=False)] = True
    return np.asarray(kept.take(cells))
