"""The network that finds the cloth in a garment's photo, and says what kind of thing it shows.

tools/garment_reader has its recipe, and garment_reader.NOTICE its origins.
"""

import math
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from metafit.bundle.signature import Size
from metafit.images.affine import Affine
from metafit.images.decode import Pixels
from metafit.images.resizing import resized, within

Floats = NDArray[np.float32]

WEIGHTS = Path(__file__).with_suffix(".onnx")
NETWORK_SIZE = (256, 192)
_LOOK_CLOSER_BELOW = 0.65  # of the network's frame, for the garment's longer extent
_UNSURE_LOGIT = 2
_idle_networks: list[cv2.dnn.Net] = []  # Each holds its own inputs, so threads cannot share one.


class Kind(IntEnum):
    """What a photo shows, in the order of the network's outputs."""

    TOP = 0
    DRESS = 1
    BOTTOM = 2
    OTHER = 3  # shoes and hats
    NOTHING = 4
    WORN = 5
    TURNED = 6  # a top that is sideways or upside down
    SEVERAL = 7


# In logits: a top wins a close call, most of all against a hat, which a hood resembles.
_HEAD_STARTS = np.array([{Kind.TOP: 0.5, Kind.OTHER: -1.5}.get(kind, 0) for kind in Kind])


class Reading(NamedTuple):
    mask: Image.Image
    """Grey levels over the whole photo, at a resolution of its own: 128 or more on the cloth."""
    kind: Kind
    doubt: float
    """The area that may or may not be cloth, as a share of the mask's."""


def read_cloth(photo: Pixels, size: Size | None = None) -> Reading:
    """Read an RGB photo. `size` gives its true proportions, if it is squeezed."""
    whole = part = within(photo, max(photo.shape[:2]), size)
    logits, kind, pixels, doubled = _look(whole)
    left, top, across, down = cv2.boundingRect(_main_pieces(logits).view(np.uint8))
    span = max(down / NETWORK_SIZE[0], across / NETWORK_SIZE[1])
    if 0 < span < _LOOK_CLOSER_BELOW and kind not in (Kind.WORN, Kind.SEVERAL):
        box = np.outer([-0.12, 1.12], [across, down]) + np.array([left, top])
        corners = box * np.divide(whole.shape[1::-1], logits.shape[::-1])
        (left, top), (right, bottom) = corners.clip(0).astype(int)
        part = whole[top : bottom + 1, left : right + 1]
        logits, kind, pixels, doubled = _look(part)

    cloth = _main_pieces(logits)
    unsure = (np.abs(logits) < _UNSURE_LOGIT).view(np.uint8)
    unsure_area = cv2.morphologyEx(unsure, cv2.MORPH_OPEN, np.ones((4, 4), np.uint8)).sum()
    logits[(logits > 0) & ~cloth] = -_UNSURE_LOGIT
    logits[_unsure_holes(cloth, logits)] = _UNSURE_LOGIT
    coverage = 1 / (1 + np.exp(-logits.clip(-20, 20)))
    if len(part) >= 1.5 * len(logits):
        coverage = _snapped_to_edges(coverage, pixels, doubled)
    mask = cv2.convertScaleAbs(coverage, alpha=255)
    if part is not whole:
        to_mask = Affine.scaling(np.divide(mask.shape[::-1], part.shape[1::-1]))
        zoom = min(1, to_mask.zoom.max())
        to_part = Affine.scaling(1 / zoom, (-left, -top))
        height, width = (math.ceil(zoom * side) for side in whole.shape[:2])
        mask = to_part.then(to_mask).sample(mask, (height, width))
    doubt = float(unsure_area / cloth.sum()) if cloth.any() else 1.0
    return Reading(Image.fromarray(mask), kind, doubt)


def network_input(pixels: Pixels) -> tuple[Pixels, Floats]:
    """Centre a photo in the network's frame, and give the table that maps its levels to inputs.

    Levels near an even backdrop's colour are stretched, so that white cloth shows on white.
    """
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    backdrop = np.median(border, axis=0)
    spread = 1.5 + 1.5 * np.median(np.abs(border - backdrop))
    levels = np.arange(256)[:, None]
    stretched = np.arcsinh((levels - backdrop) / spread) / np.arcsinh(128 / spread)
    table = (0.9 * (levels / 128 - 1) + 1.3 * stretched).astype(np.float32)
    rows, columns = np.subtract(NETWORK_SIZE, pixels.shape[:2]).tolist()
    margins = rows // 2, rows - rows // 2, columns // 2, columns - columns // 2
    framed = cv2.copyMakeBorder(pixels, *margins, cv2.BORDER_CONSTANT, value=backdrop.tolist())
    return np.asarray(framed), table[None]


def _look(photo: Pixels) -> tuple[Floats, Kind, Pixels, Pixels]:
    """Run the network: the logits and the kind, then the photo at their size and at twice that."""
    zoom = min(np.divide(NETWORK_SIZE, photo.shape[:2]))
    height, width = (max(1, round(zoom * side)) for side in photo.shape[:2])
    doubled = resized(photo, (2 * height, 2 * width))
    pixels = resized(doubled if zoom < 0.5 else photo, (height, width))
    try:
        network = _idle_networks.pop()
    except IndexError:  # From bytes, since on Windows OpenCV cannot open every path.
        network = cv2.dnn.readNetFromONNX(np.frombuffer(WEIGHTS.read_bytes(), np.uint8))
    network.setInput(cv2.dnn.blobFromImage(cv2.LUT(*network_input(pixels))))
    logits, scores = (np.array(x, np.float32) for x in network.forward(["mask", "kind"]))
    _idle_networks.append(network)
    top, left = (NETWORK_SIZE[0] - height) // 2, (NETWORK_SIZE[1] - width) // 2
    kind = Kind(int(np.argmax(scores.ravel() + _HEAD_STARTS)))
    return logits[0, 0, top : top + height, left : left + width], kind, pixels, doubled


def _main_pieces(logits: Floats) -> NDArray[np.bool_]:
    """The cloth without specks, logos and tags: pieces under a fifth of the largest are dropped."""
    cloth = logits > 0
    count, labels = cv2.connectedComponents(cloth.view(np.uint8))
    areas = np.bincount(labels[cloth], minlength=count)
    return np.asarray(cloth & (areas > areas.max() / 5).take(labels))


def _unsure_holes(cloth: NDArray[np.bool_], logits: Floats) -> NDArray[np.bool_]:
    """The gaps that cloth surrounds, but for those that are clearly backdrop, as by a sleeve."""
    outside = np.pad(~cloth, 1, constant_values=True).view(np.uint8)
    labels = cv2.connectedComponents(outside, connectivity=4)[1]
    gaps = labels[1:-1, 1:-1].astype(np.intp)
    holes = ~cloth & (gaps != labels[0, 0])
    votes = np.bincount(gaps[holes], logits[holes] + _UNSURE_LOGIT, labels.max() + 1)
    return np.asarray((votes > 0).take(gaps))


def _snapped_to_edges(coverage: Floats, pixels: Pixels, doubled: Pixels) -> Floats:
    """Coverage at twice the size: a guided filter's slope, applied to the detail that was lost."""
    size = doubled.shape[1::-1]
    grey, fine = (cv2.cvtColor(x, cv2.COLOR_RGB2GRAY).astype(np.float32) for x in (pixels, doubled))
    mean, share, square, product = (
        cv2.blur(x, (5, 5)) for x in (grey, coverage, grey * grey, grey * coverage)
    )
    slope = (product - mean * share) / (square - mean * mean + 25)
    rest = coverage - slope * grey
    return np.asarray(np.maximum(cv2.resize(rest, size) + cv2.resize(slope, size) * fine, 0))
