"""A user's pairs as a network's pixels: those that calibrate, and those that judge the result."""

import hashlib
import logging
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from metafit.backends import Precision
from metafit.bundle.measures import Arrays
from metafit.datasets.pairs import Pair, dataroot_pairs
from metafit.errors import InputError
from metafit.files import sha256
from metafit.pipelines.protocol import Pipeline

log = logging.getLogger(__name__)

FEWEST_PAIRS = 8
MOST_CALIBRATING = 32
MOST_HELD_OUT = 64

_HOPELESS = 20  # unusable pairs from the very first: the folder is at fault, and not a photo


@dataclass(frozen=True)
class Photos:
    """A user's pairs, framed as running the bundle will frame them."""

    pairs: Sequence[Pair]
    pipeline: Pipeline[Any]

    def __post_init__(self) -> None:
        if self.pairs and self.pipeline.is_heavy:
            raise InputError("PASTA-GAN++ is compared on its probe alone; leave --dataroot out")

    def pixels(self, pair: Pair) -> Arrays:
        photos = (
            self.pipeline.prepare(role, getattr(pair, role), pair.mask, self.pipeline.modes[0])
            for role in self.pipeline.signature.photos
        )
        return {name: pixels for photo in photos for name, pixels in photo.tensors.items()}

    def usable(self, pairs: Iterable[Pair] | None = None) -> Iterator[tuple[Pair, Arrays]]:
        """Each of these or of all, with its pixels. One that cannot be used is left out aloud."""
        errors: list[str] = []
        count = 0
        for count, pair in enumerate(self.pairs if pairs is None else pairs, 1):
            try:
                yield pair, self.pixels(pair)
            except InputError as error:
                errors.append(str(error))
                if len(errors) == count == _HOPELESS:
                    break
                log.warning("leaving out a pair: %s", error)
        if errors and len(errors) == count:
            raise InputError(f"none of the {count} pairs tried can be used: {errors[0]}")


@dataclass(frozen=True)
class Division:
    calibrating: list[Arrays]
    held_out: dict[Pair, Arrays]
    calibrating_sha256: str
    """Of the files and not their pixels, which differ between versions of a decoder."""


def given_pairs(dataroot: Path | None, pairs_file: Path | None) -> list[Pair]:
    if dataroot is None and pairs_file is None:
        return []
    if dataroot is None or pairs_file is None:
        raise InputError("--dataroot and --pairs go together")
    return dataroot_pairs(dataroot, pairs_file)


def divide_photos(photos: Photos, precision: Precision) -> Division:
    """No photo is used twice, so the held-out pairs are unseen and each is evidence of its own."""
    if not (pairs := photos.pairs):
        raise InputError(
            f"{precision} is calibrated on your photos: give --dataroot DIR and --pairs FILE, "
            "with a few dozen pairs"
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
    """Drawn at random, since lists tend to be sorted by kind; the same ones in every build."""
    identity = cache(_identity)
    used: set[str] = set()
    for pair in random.Random(0).sample(sorted(pairs, key=str), len(pairs)):
        if identity(pair.person) not in used and identity(pair.garment) not in used:
            used |= {identity(pair.person), identity(pair.garment)}
            yield pair


def _digest(pairs: Sequence[Pair]) -> str:
    lines = (" ".join(sha256(path) for path in pair if path) for pair in pairs)
    return hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()


def _identity(photo: Path) -> str:
    """A copy under another name is the same photo. Decoding will say what is wrong with a path."""
    with suppress(OSError):
        if photo.is_file():
            return sha256(photo)
    return str(photo)
