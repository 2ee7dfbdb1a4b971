"""Inputs to compare on, and PyTorch's answer for them."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

from metafit.batch.pairs import Pair, dataroot_pairs
from metafit.bundle import Bundle
from metafit.errors import CheckpointError, InputError
from metafit.export.trace import INPUT_CHANNELS
from metafit.images import garment_pixels, person_pixels
from metafit.models.checkpoint import load_checkpoint
from metafit.models.network import TryOnNetwork

log = logging.getLogger(__name__)

Arrays = dict[str, NDArray[Any]]

_HOPELESS = 20  # unusable pairs from the very first: the folder is at fault, and not a photo


def network_inputs(pixels: Arrays) -> tuple[torch.Tensor, ...]:
    """One pair's pixels as the float `person`, `garment` and `mask` that a network takes."""
    person, garment, mask = (
        torch.tensor(pixels[f"{name}_pixels"]).permute(2, 0, 1)[None].contiguous()
        for name in ("person", "garment", "mask")
    )
    return person / 127.5 - 1, garment / 127.5 - 1, (mask >= 128).float()


def graph_inputs(pixels: Arrays) -> dict[str, torch.Tensor]:
    return dict(zip(INPUT_CHANNELS, network_inputs(pixels), strict=True))


def network_behind(bundle: Bundle, checkpoint: Sequence[Path], option: str) -> TryOnNetwork:
    """Load the checkpoint that `option` named, provided that `bundle` was built from it."""
    loaded = load_checkpoint(*checkpoint, corners=bundle.manifest.corners)
    if loaded.sha256 != bundle.manifest.checkpoint_sha256:
        raise CheckpointError(
            f"{bundle.folder} was built from another checkpoint; give that one with {option}"
        )
    return loaded.network


def reference(network: TryOnNetwork, pixels: Arrays) -> Arrays:
    with torch.inference_mode():
        return {name: value[0].numpy() for name, value in network(*network_inputs(pixels)).items()}


def listed_pairs(dataroot: Path | None, pairs_file: Path | None) -> list[Pair]:
    if dataroot is None and pairs_file is None:
        return []
    if dataroot is None or pairs_file is None:
        raise InputError("--dataroot and --pairs go together")
    return dataroot_pairs(dataroot, pairs_file)


def pair_pixels(pair: Pair, size: tuple[int, int]) -> Arrays:
    garment, mask = garment_pixels(pair.garment, pair.mask, size)
    person = person_pixels(pair.person, size)
    return {"person_pixels": person, "garment_pixels": garment, "mask_pixels": mask}


def usable_pairs(pairs: Iterable[Pair], size: tuple[int, int]) -> Iterator[tuple[Pair, Arrays]]:
    """Each pair with its pixels. One whose photos cannot be used is left out aloud."""
    errors: list[str] = []
    count = 0
    for count, pair in enumerate(pairs, 1):
        try:
            yield pair, pair_pixels(pair, size)
        except InputError as error:
            errors.append(str(error))
            if len(errors) == count == _HOPELESS:
                break
            log.warning("leaving out a pair: %s", error)
    if errors and len(errors) == count:
        raise InputError(f"none of the {count} pairs tried can be used: {errors[0]}")


def probe_pixels(size: tuple[int, int]) -> Arrays:
    """A drawn figure and a striped shirt.

    A bundle gets shipped, so it holds nobody's photo; and on noise a trained flow is unstable.
    """
    person = Image.new("RGB", (192, 256), (226, 222, 216))
    draw = ImageDraw.Draw(person)
    skin = (204, 152, 124)
    draw.rectangle((62, 196, 132, 256), (52, 66, 104))
    draw.line([(56, 84), (38, 150), (46, 214)], skin, 16, "curve")
    draw.line([(138, 84), (158, 146), (140, 204)], skin, 16, "curve")
    draw.rectangle((87, 50, 107, 76), skin)
    draw.ellipse((76, 4, 118, 52), (64, 44, 34))
    draw.ellipse((80, 14, 114, 60), skin)
    shoulders = [(84, 66), (97, 76), (110, 66), (144, 78), (156, 114), (136, 120)]
    draw.polygon([*shoulders, (134, 200), (60, 200), (58, 120), (38, 114), (50, 78)], (70, 130, 96))

    mask = Image.new("L", person.size)
    collar = [(74, 28), (96, 44), (118, 28), (156, 42), (184, 96), (152, 110), (146, 96)]
    body = [(148, 230), (44, 230), (46, 96), (40, 110), (8, 96), (36, 42)]
    ImageDraw.Draw(mask).polygon(collar + body, 255)
    stripes = Image.new("RGB", person.size, (186, 58, 62))
    for top in range(0, 256, 32):
        ImageDraw.Draw(stripes).rectangle((0, top, 192, top + 11), (236, 216, 196))
    garment = Image.composite(stripes, Image.new("RGB", person.size, "white"), mask)

    def fitted(picture: Image.Image) -> NDArray[np.uint8]:
        soft = picture.filter(ImageFilter.GaussianBlur(0.8))
        return np.array(soft.resize(size[::-1], Image.Resampling.BILINEAR))

    return {
        "person_pixels": fitted(person),
        "garment_pixels": fitted(garment),
        "mask_pixels": np.uint8(255) * (fitted(mask)[..., np.newaxis] >= 128),
    }
