"""Conversion of every pixel format and colour space to 8-bit sRGB, or to a mask's grey levels."""

from contextlib import suppress

import numpy as np
from PIL import Image, ImageCms

from metafit.errors import InputError
from metafit.images.decode import Decoded, Pixels
from metafit.images.profiles import profile_space, through_profile
from metafit.images.resizing import within
from metafit.images.spaces import SRGB, converted, named_space
from metafit.images.turns import turned_pixels, turned_size


def srgb(decoded: Decoded, longest: int | None = None) -> Pixels:
    """Return the upright photo as RGB, on white wherever it is transparent.

    With `longest`, its longer side gets that many pixels, or as many as the original has if that is
    fewer. This comes before turning and converting it, which then have less to do.
    """
    image = _eight_bit(decoded.image)
    if image.mode in ("L", "RGB", "CMYK", "LAB"):
        if image.has_transparency_data:
            image = image.convert(f"{image.mode}A")
    elif image.mode not in ("LA", "RGBA"):
        image = image.convert("LA" if image.mode == "1" else "RGBA")
    image = decoded.reduced(image)

    opacity = image.getchannel("A") if image.mode in ("LA", "RGBA") else None
    if opacity is not None:
        if np.asarray(opacity).max() < 16:
            raise InputError("it is wholly transparent, or nearly so")
        image = image.convert(image.mode[:-1])
    space, profile = named_space(decoded.image), decoded.image.info.get("icc_profile")
    profile = b"" if space or isinstance(profile, str) else bytes(profile or b"")  # str: PNG text
    if profile and image.mode == "RGB":
        space = profile_space(profile)
    if profile and not space:
        # Viewers, too, ignore a profile that is broken or is for another colour space.
        with suppress(ImageCms.PyCMSError):
            image = through_profile(image, profile)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if opacity is not None:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), opacity)

    pixels = np.asarray(image)
    if longest:
        pixels = within(pixels, longest, turned_size(decoded.size, decoded.turn))
    return converted(turned_pixels(pixels, decoded.turn), space or SRGB)


def alpha(decoded: Decoded) -> Image.Image | None:
    """The upright alpha channel, if the picture has any kind of transparency."""
    image = decoded.image
    if not image.has_transparency_data:
        return None
    if image.mode not in ("LA", "RGBA"):
        image = _eight_bit(image).convert("RGBA")
    return decoded.upright(_brightened(image.getchannel("A")))


def grey_levels(decoded: Decoded) -> Image.Image:
    """A mask's upright grey levels, with no colour management: they are labels, not light."""
    image = _eight_bit(decoded.image)
    if image.mode in ("P", "LAB"):
        image = image.convert("RGBA")
    return decoded.upright(_brightened(image.convert("L")))


def _brightened(grey: Image.Image) -> Image.Image:
    """Stretch a dim mask's levels: if none reaches 128, the brightest becomes white."""
    if np.asarray(grey).max() >= 128:  # much quicker than a histogram
        return grey
    used = [level for level, count in enumerate(grey.histogram()) if count]
    if used[-1] <= 3:  # 0/1, perhaps with JPEG's ripple
        return grey.point([0] + [255] * 255)
    one_colour = used[-1] >= 24 or used[:-1] == [0]  # with soft edges or without; pure blue is 29
    if one_colour:
        return grey.point([min(255, 256 * level // used[-1]) for level in range(256)])
    return grey


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise InputError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode == "La":
        return image.convert("LA")
    if not image.mode.startswith("I"):
        return image
    levels = np.asarray(image)  # Pillow's own conversion clips at 255 rather than scaling
    shift = 8 if levels.max() > 255 else 0  # else 8-bit levels, kept in wide integers
    grey = Image.fromarray((levels.clip(0, 65535) >> shift).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(levels != image.info["transparency"]))
    return grey
