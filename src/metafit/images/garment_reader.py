"""The network that finds the cloth in a garment's photo, and says what kind of thing it shows.

tools/garment_reader has its recipe, and garment_reader.NOTICE its origins.
"""

import os
import threading
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from metafit.bundle.signature import Size
from metafit.images.decode import Pixels
from metafit.images.framing import Box

Floats = NDArray[np.float32]

WEIGHTS = Path(__file__).with_suffix(".onnx")
NETWORK_SIZE = (256, 192)
_LOOK_CLOSER_BELOW = 0.65  # of the network's frame, for the garment's longer extent
_UNSURE_LOGIT = 2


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


# In logits: a top wins a close call, and a dress must be a clear one.
_HEAD_STARTS = np.array([{Kind.TOP: 1, Kind.DRESS: -1.5}.get(kind, 0) for kind in Kind])


class Reading(NamedTuple):
    mask: Image.Image
    """Grey levels over the whole photo, at a resolution of its own: 128 or more on the cloth."""
    kind: Kind
    doubt: float
    """The area that may or may not be cloth, as a share of the mask's."""


def read_cloth(image: Image.Image, size: Size | None = None) -> Reading:
    """Read an RGB photo. `size` gives its true proportions, if `image` is squeezed."""
    size = size or (image.height, image.width)
    view = Box()
    pixels, logits, kind = _look(image, view, size)
    found = Image.fromarray(_main_pieces(logits) * np.uint8(255))
    span = max(np.divide(Box.around(found).size(logits.shape[:2]), NETWORK_SIZE))
    if span < _LOOK_CLOSER_BELOW and kind not in (Kind.WORN, Kind.SEVERAL):
        view = Box.around(found, margin=0.12)
        pixels, logits, kind = _look(image, view, size)

    cloth = _main_pieces(logits)
    unsure = (np.abs(logits) < _UNSURE_LOGIT).view(np.uint8)
    unsure_area = cv2.morphologyEx(unsure, cv2.MORPH_OPEN, np.ones((4, 4), np.uint8)).sum()
    logits[(logits > 0) & ~cloth] = -_UNSURE_LOGIT
    logits[_unsure_holes(cloth, logits)] = _UNSURE_LOGIT
    mask = _grey_mask(image, view, pixels, logits)
    return Reading(mask, kind, float(unsure_area / cloth.sum()) if cloth.any() else 1.0)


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


_running = threading.Lock()  # OpenCV's networks keep their inputs and results in themselves
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_running.acquire, after_in_parent=_running.release, after_in_child=_running.release
    )


@cache
def _network() -> cv2.dnn.Net:
    # From bytes, since on Windows OpenCV cannot open every path.
    return cv2.dnn.readNetFromONNX(np.frombuffer(WEIGHTS.read_bytes(), np.uint8))


def _look(image: Image.Image, view: Box, size: Size) -> tuple[Pixels, Floats, Kind]:
    """Run the network on a part of a photo: the pixels that it saw, their logits, and the kind."""
    extent = np.array(view.size(size))
    height, width = np.maximum(np.rint(extent * min(NETWORK_SIZE / extent)), 1).astype(int).tolist()
    pixels = _resampled(image, view, (height, width))
    batch = cv2.dnn.blobFromImage(cv2.LUT(*network_input(pixels)))
    with _running:
        _network().setInput(batch)
        logits, scores = (np.array(x, np.float32) for x in _network().forward(["mask", "kind"]))
    top, left = (NETWORK_SIZE[0] - height) // 2, (NETWORK_SIZE[1] - width) // 2
    kind = Kind(int(np.argmax(scores.ravel() + _HEAD_STARTS)))
    return pixels, logits[0, 0, top : top + height, left : left + width], kind


def _resampled(image: Image.Image, view: Box, size: Size) -> Pixels:
    shrinks = view.size((image.height, image.width))[0] > size[0]
    method = Image.Resampling.BOX if shrinks else Image.Resampling.BILINEAR
    return np.asarray(image.resize(size[::-1], method, view.within(image)))


def _main_pieces(logits: Floats) -> NDArray[np.bool_]:
    """The cloth without specks, logos and tags: pieces under a fifth of the largest are dropped."""
    cloth = logits > 0
    # Unsure pixels join pieces, since a thin strap fades in places.
    count, labels = cv2.connectedComponents((logits > -_UNSURE_LOGIT).view(np.uint8))
    areas = np.bincount(labels[cloth], minlength=count)
    return np.asarray(cloth & (areas > areas.max() / 5).take(labels))


def _unsure_holes(cloth: NDArray[np.bool_], logits: Floats) -> NDArray[np.bool_]:
    """The gaps that cloth surrounds, but for those that are clearly backdrop, as by a sleeve."""
    outside = np.pad(~cloth, 1, constant_values=True).view(np.uint8)
    labels = cv2.connectedComponents(outside, connectivity=4)[1]
    within = labels[1:-1, 1:-1].astype(np.intp)
    holes = ~cloth & (within != labels[0, 0])
    votes = np.bincount(within[holes], logits[holes] + _UNSURE_LOGIT, labels.max() + 1)
    return np.asarray((votes > 0).take(within))


def _grey_mask(image: Image.Image, view: Box, pixels: Pixels, logits: Floats) -> Image.Image:
    """Turn the logits of a part of a photo into a mask of all of it."""
    in_view = view.size((image.height, image.width))
    if in_view[0] >= 1.5 * len(logits):
        doubled = _resampled(image, view, (2 * logits.shape[0], 2 * logits.shape[1]))
        coverage = _snapped_to_edges(logits, pixels, doubled)
    else:
        coverage = _sigmoid(logits)
    part = Image.fromarray(cv2.convertScaleAbs(coverage, alpha=255))
    if view == Box():
        return part
    zoom = min(1, part.height / in_view[0])
    mask = Image.new("L", (max(1, round(image.width * zoom)), max(1, round(image.height * zoom))))
    left, top, right, bottom = view.within(mask)
    across, down = part.width / (right - left), part.height / (bottom - top)
    placing = np.array(
        [[across, 0, (0.5 - left) * across - 0.5], [0, down, (0.5 - top) * down - 0.5]]
    )
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return Image.fromarray(cv2.warpAffine(np.asarray(part), placing, mask.size, flags=flags))


def _sigmoid(logits: Floats) -> Floats:
    return np.asarray(1 / (1 + np.exp(-logits.clip(-20, 20))), np.float32)


def _snapped_to_edges(logits: Floats, pixels: Pixels, doubled: Pixels) -> Floats:
    """Coverage at twice the size: a guided filter's slope, applied to the detail that was lost."""
    coverage = _sigmoid(logits)
    size = doubled.shape[1::-1]
    grey, fine = (cv2.cvtColor(x, cv2.COLOR_RGB2GRAY).astype(np.float32) for x in (pixels, doubled))
    mean, share, square, product = (
        cv2.blur(x, (5, 5)) for x in (grey, coverage, grey * grey, grey * coverage)
    )
    slope = (product - mean * share) / (square - mean * mean + 25)
    rest = coverage - slope * grey
    return np.asarray(np.maximum(cv2.resize(rest, size) + cv2.resize(slope, size) * fine, 0))
