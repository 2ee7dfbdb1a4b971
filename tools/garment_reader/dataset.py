"""The CC0 home photos. The data's folder holds their `train` split and, in `labels`, some masks."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from metafit.images.garment_reader import Kind
from tools.drawing.canvas import Array

KINDS = {
    **dict.fromkeys(["t-shirt", "longsleeve", "shirt", "outwear"], Kind.TOP),
    **dict.fromkeys(["pants", "shorts", "skirt"], Kind.BOTTOM),
    **dict.fromkeys(["shoes", "hat"], Kind.OTHER),
    "dress": Kind.DRESS,
}


@dataclass(frozen=True)
class Photo:
    pixels: Array
    mask: Array | None
    kind: Kind


def label_of(path: Path) -> Path:
    return path.parents[2] / "labels" / f"{path.stem}.png"


def is_held_out(path: Path) -> bool:
    """An eighth of the photos without a mask is kept for choosing thresholds."""
    return path.stem[0] in "01" and not label_of(path).exists()


def _load(path: Path) -> Photo:
    with Image.open(path) as image:
        pixels = np.asarray(image.convert("RGB"))
    scale = min(1, 400 / max(pixels.shape))
    pixels = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    mask = None
    if label_of(path).exists():
        with Image.open(label_of(path)) as label:
            mask = np.asarray(label.convert("L").resize(pixels.shape[1::-1], Image.Resampling.BOX))
    return Photo(pixels, mask, KINDS[path.parent.name])


def training_photos(data: Path) -> list[Photo]:
    paths = [path for path in sorted(data.glob("train/*/*.jpg")) if not is_held_out(path)]
    with ThreadPoolExecutor() as pool:
        return list(pool.map(_load, paths))
