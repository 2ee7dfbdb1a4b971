"""Reading a person's photo, or a garment's photo and mask, into a network's input pixels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from PIL import Image

from metafit.bundle.signature import Input, Size
from metafit.errors import InputError
from metafit.images import colour
from metafit.images.budget import budget
from metafit.images.decode import Decoded, Pixels, decode
from metafit.images.framing import Fit
from metafit.images.masks import given_mask, own_mask
from metafit.images.placement import Placement
from metafit.images.sources import ImageSource, blaming

_MASK_DETAIL = 1024


@dataclass(frozen=True, eq=False)
class ReadPhoto:
    """An upright sRGB photo, perhaps shrunk, with its original size and EXIF orientation."""

    pixels: Pixels
    size: Size
    orientation: int

    @cached_property
    def image(self) -> Image.Image:
        return Image.fromarray(self.pixels)


def _photo(decoded: Decoded, longest: int | None = None) -> ReadPhoto:
    return ReadPhoto(colour.srgb(decoded, longest), decoded.size, decoded.orientation)


def _with_own_mask(decoded: Decoded) -> tuple[ReadPhoto, Image.Image]:
    photo = _photo(decoded)
    return photo, own_mask(decoded, photo.pixels)


def photo_pixels(
    inputs: Sequence[Input], source: ImageSource, mask: ImageSource | None = None, fit: Fit = "pad"
) -> dict[str, Pixels]:
    """Read the network's inputs that come from one photo, by name: a picture, perhaps a mask."""
    if len(inputs) == 1:
        return {inputs[0].pixels: person_pixels(source, inputs[0].size, fit)}
    picture, silhouette = garment_pixels(source, mask, inputs[0].size, fit)
    return {x.pixels: silhouette if x.kind == "mask" else picture for x in inputs}


def person_pixels(source: ImageSource, size: Size, fit: Fit = "pad") -> Pixels:
    """Read a person's photo as an upright sRGB array: uint8, height × width × 3.

    `source` is a path, bytes, an open binary file, a PIL image, or a uint8 array or tensor.
    `size` is the result's (height, width). A photo of another shape is shown whole with
    `fit="pad"`, trimmed with "crop" and distorted with "stretch".
    Raises InputError, with the cause, if the photo cannot be read.
    """
    with blaming("person photo", source):
        person = decode(source, _detail(size), _photo)
        return Placement.fitting(person.size, size, fit).picture(person.image)


def garment_pixels(
    source: ImageSource, mask: ImageSource | None, size: Size, fit: Fit = "pad"
) -> tuple[Pixels, Pixels]:
    """Read a garment's photo and mask as uint8 arrays, fitted alike to `size`, (height, width).

    Returns the photo as height × width × 3 sRGB, and the mask as height × width × 1: 255 on the
    garment and 0 elsewhere. `source`, `mask` and `fit` take what `person_pixels` takes. If `mask`
    is None, it is found as `garment_mask` finds it. Padding first crops wide margins.
    Raises InputError, with the cause, if the photo or the mask cannot be used.
    """
    garment, grey = read_garment(source, mask, _detail(size))
    with blaming("garment photo", source):
        if fit in ("auto", "pad") and garment.size != size:
            placement = Placement.of_garment(garment.size, size, grey)
        else:
            placement = Placement.fitting(garment.size, size, fit)
        silhouette = placement.mask(grey)
        if not silhouette.any():
            raise InputError(
                f"nothing of the garment is left at this size with fit={fit}", "no_garment"
            )
        return placement.picture(garment.image), silhouette


def read_photo(source: ImageSource, least: int, most: int | None = None) -> ReadPhoto:
    """Read a photo with `least` pixels or more on its longer side, if it has so many.

    With `most`, that side has exactly so many, unless the original is smaller.
    """
    return decode(source, least, partial(_photo, longest=most), longest=True)


def read_garment(
    source: ImageSource, mask: ImageSource | None, detail: int, *, longest: bool = False
) -> tuple[ReadPhoto, Image.Image]:
    """Read a garment's photo and its grey mask, each at a resolution of its own."""
    with blaming("garment photo", source):
        if mask is None:
            return decode(source, detail, _with_own_mask, longest=longest)
        garment = decode(source, detail, _photo, longest=longest)
    with blaming("mask", mask):
        photo = garment.pixels, garment.size, garment.orientation
        return garment, decode(mask, detail, lambda read: given_mask(read, *photo), longest=longest)


def garment_mask(source: ImageSource) -> Image.Image:
    """Find the top in a product photo, and return its mask: 255 on it and 0 elsewhere.

    `source` is a path, bytes, an open binary file, a PIL image, or a uint8 array or tensor. The
    result is an "L" image of the upright photo's size. It is the alpha channel if that cuts
    out the garment, else the cloth that a small built-in network finds.
    Raises InputError unless the photo shows one upright top alone. Its `code` is "not_a_top" for a
    dress, a bottom, shoes or a hat, "garment_is_worn" for a person, and otherwise "no_garment".
    """
    with blaming("garment photo", source):
        garment, grey = decode(source, _MASK_DETAIL, _with_own_mask)
        with budget.share(3 * math.prod(garment.size)):
            return grey.resize(garment.size[::-1], Image.Resampling.BILINEAR).point(
                [0] * 128 + [255] * 128
            )


def _detail(size: Size) -> int:
    """Return the side to decode at: from twice the final size, cheap shrinking leaves no trace."""
    return 2 * max(size)


def padded(source: ImageSource, size: Size, backdrop: int) -> tuple[Pixels, Placement]:
    """Decode a photo into the middle of a grey frame, and say where it lies there."""
    with blaming("photo", source):
        read = read_photo(source, 2 * max(size))
    placement = Placement.fitting(read.size, size)
    return placement.picture(read.image, backdrop), placement
