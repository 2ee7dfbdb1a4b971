"""Every pixel format and colour space → 8-bit sRGB, or grey levels for a mask."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image, ImageCms

from metafit.errors import InputError
from metafit.images.decode import Decoded


def srgb(decoded: Decoded) -> Image.Image:
    """The upright photo as RGB, on white wherever it is transparent."""
    image = _eight_bit(decoded.image)
    if image.mode not in ("L", "RGB", "CMYK", "LAB"):
        image = image.convert("LA" if image.mode in ("1", "LA") else "RGBA")
    elif image.has_transparency_data:
        image = image.convert(f"{image.mode}A")
    image = decoded.upright(image)

    opacity = image.getchannel("A") if image.mode in ("LA", "RGBA") else None
    if opacity is not None:
        image = image.convert(image.mode[:-1])
    if profile := decoded.image.info.get("icc_profile"):
        # Viewers, too, ignore a profile that is broken or is for another colour space.
        with suppress(ImageCms.PyCMSError):
            standard = ImageCms.createProfile("sRGB")
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(profile), standard, outputMode="RGB")
                or image
            )
    image = image.convert("RGB")
    if opacity is None:
        return image
    return Image.composite(image, Image.new("RGB", image.size, "white"), opacity)


def alpha(decoded: Decoded) -> Image.Image | None:
    """The upright alpha channel, if the picture has any kind of transparency."""
    image = decoded.image
    if not image.has_transparency_data:
        return None
    if image.mode not in ("LA", "RGBA"):
        image = image.convert("RGBA")
    return decoded.upright(image.getchannel("A"))


def grey_levels(decoded: Decoded) -> Image.Image:
    """A mask's upright grey levels, with no colour management: they are labels, not light."""
    image = decoded.image
    if image.mode.startswith("I") and np.asarray(image).max() <= 255:
        image = image.convert("L")  # 0/1 or 0/255, kept in wide integers
    image = _eight_bit(image)
    if image.mode in ("P", "LAB"):
        image = image.convert("RGBA")
    grey = image.convert("L")
    used = [level for level, count in enumerate(grey.histogram()) if count]
    # 0/1, perhaps with JPEG's ripple, or one dark colour on black.
    if used[-1] <= 3 or (len(used) == 2 and used[0] == 0 and used[1] < 128):
        grey = grey.point([0] + [255] * 255)
    elif 24 <= used[-1] < 128:  # a colour with soft edges; pure blue is 29
        grey = grey.point(lambda level: 255 * (2 * level >= used[-1]))
    return decoded.upright(grey)


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise InputError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow's own conversion clips at 255 rather than scaling
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    return image
