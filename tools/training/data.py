"""Which drawings a step sees, as a function of the step alone."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from tools.drawing.canvas import Array

REUSE = 8
WINDOW = 1200


def drawing_numbers(rng: Generator, step: int, batch: int) -> list[int]:
    """Drawing costs as much as learning, so batches come from a window that slides slowly."""
    end = (step + 1) * batch // REUSE + 8 * batch
    return [int(number) for number in rng.integers(max(end - WINDOW, 0), end, batch)]


def stacked(arrays: Sequence[Array]) -> Tensor:
    """H × W (× C) arrays as one channels-last FP32 batch."""
    batch = torch.from_numpy(np.stack([np.atleast_3d(array) for array in arrays]))
    return batch.float().permute(0, 3, 1, 2)


def pictures(arrays: Sequence[Array]) -> Tensor:
    return stacked(arrays).div_(127.5).sub_(1)


def masks(arrays: Sequence[Array]) -> Tensor:
    return stacked(arrays).div_(255)


def regrade(rng: Generator, picture: Array) -> Array:
    """Vary the saturation, contrast and colour balance."""
    saturation = rng.uniform(0.65, 1.25)
    matrix = saturation * np.eye(3) + (1 - saturation) / 3
    gain = rng.normal(1, 0.05) * rng.normal(1, 0.012, (3, 1))
    return cv2.transform(picture, np.c_[matrix * gain, np.full(3, rng.normal(0, 6))])
