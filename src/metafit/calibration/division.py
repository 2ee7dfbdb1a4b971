"""Dividing a user's pairs into those that calibrate and those that judge the result."""

import hashlib
import logging
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

from metafit.backends import Precision
from metafit.bundle.measures import Arrays
from metafit.datasets.pairs import Pair
from metafit.errors import InputError
from metafit.evaluation.samples import Photos
from metafit.files import sha256

log = logging.getLogger(__name__)

FEWEST_PAIRS = 8
MOST_CALIBRATING = 32
MOST_HELD_OUT = 64


@dataclass(frozen=True)
class Division:
    calibrating: list[Arrays]
    held_out: dict[Pair, Arrays]
    calibrating_sha256: str
    """A hash of the files, since their pixels differ between versions of a decoder."""


def divide_photos(photos: Photos, precision: Precision) -> Division:
    """Split the pairs into calibrating and held-out ones, using no photo twice."""
    if not (pairs := photos.pairs):
        raise InputError(
            f"{precision} is calibrated on your photos: give a few dozen, as --person DIR and "
            "--garment DIR, or as --dataroot DIR and --pairs FILE"
        )
    pixels = dict(islice(photos.usable(_unrelated(pairs)), MOST_CALIBRATING + MOST_HELD_OUT))
    chosen = list(pixels)
    if len(chosen) < FEWEST_PAIRS:
        raise InputError(
            f"{precision} needs at least {FEWEST_PAIRS} pairs with no photo in common, and found "
            f"{len(chosen)}; list a few dozen different people and garments"
        )
    split = min(len(chosen) // 2, MOST_CALIBRATING)
    log.info(
        "of %d pairs, %d calibrate and %d are held out", len(pairs), split, len(chosen) - split
    )
    return Division(
        [pixels[pair] for pair in chosen[:split]],
        {pair: pixels[pair] for pair in chosen[split:]},
        _digest(chosen[:split]),
    )


def _unrelated(pairs: Sequence[Pair]) -> Iterator[Pair]:
    """Draw pairs that share no photo, in a seeded random order: lists tend to be sorted."""
    identity = cache(_identity)
    used: set[str] = set()
    for pair in random.Random(0).sample(sorted(pairs, key=str), len(pairs)):
        if identity(pair.person) not in used and identity(pair.garment) not in used:
            used |= {identity(pair.person), identity(pair.garment)}
            yield pair


def _digest(pairs: Sequence[Pair]) -> str:
    lines = (" ".join(sha256(path) for path in pair[:3] if path) for pair in pairs)
    return hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()


def _identity(photo: Path) -> str:
    """Identify a photo by its content, or by its path if it cannot be read."""
    with suppress(OSError):
        if photo.is_file():
            return sha256(photo)
    return str(photo)
