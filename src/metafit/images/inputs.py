"""The network's inputs, from photos."""

from contextlib import ExitStack

from PIL import Image

from metafit.errors import InputError
from metafit.images import colour
from metafit.images.decode import Pixels, decode
from metafit.images.framing import Fit, Framing
from metafit.images.masks import given_mask, own_mask
from metafit.images.sources import ImageSource, blaming

_MASK_DETAIL = 1024


def person_pixels(source: ImageSource, size: tuple[int, int], fit: Fit = "pad") -> Pixels:
    """The upright photo as H×W×3 sRGB, where `size` is (H, W)."""
    with ExitStack() as in_use, blaming("person photo", source):
        person = decode(source, _detail(size), in_use)
        photo = colour.srgb(person)
    return Framing.of(person.size, size[::-1], fit).photo(photo)


def garment_pixels(
    source: ImageSource, mask: ImageSource | None, size: tuple[int, int], fit: Fit = "pad"
) -> tuple[Pixels, Pixels]:
    """The photo as H×W×3 sRGB and its mask as H×W×1 of 0 and 255, found if none is given."""
    with ExitStack() as in_use:
        with blaming("garment photo", source):
            garment = decode(source, _detail(size), in_use)
            photo = colour.srgb(garment)
            if mask is None:
                grey = own_mask(garment, photo)
        if mask is not None:
            with blaming("mask", mask):
                grey = given_mask(decode(mask, _detail(size), in_use), garment, photo)

    if fit == "pad" and garment.size != size[::-1]:
        framing = Framing.of_garment(garment.size, size[::-1], grey)
    else:
        framing = Framing.of(garment.size, size[::-1], fit)
    silhouette = framing.mask(grey)
    if not silhouette.any():
        with blaming("garment photo", source):
            raise InputError(f"nothing of the garment is left at this size with fit={fit}")
    return framing.photo(photo), silhouette


def garment_mask(source: ImageSource) -> Image.Image:
    """An "L" image of the upright photo's size: 255 on the garment and 0 elsewhere.

    It is the photo's alpha channel if that cuts something out, else the garment's silhouette
    against a plain backdrop. Raises InputError if there is neither.
    """
    with ExitStack() as in_use, blaming("garment photo", source):
        garment = decode(source, _MASK_DETAIL, in_use)
        grey = own_mask(garment, colour.srgb(garment))
    return grey.resize(garment.size, Image.Resampling.BILINEAR).point([0] * 128 + [255] * 128)


def _detail(size: tuple[int, int]) -> int:
    """From twice the final size up, the cheap first shrinking leaves no visible trace."""
    return 2 * max(size)
