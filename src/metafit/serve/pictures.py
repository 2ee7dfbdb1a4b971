"""Pictures as HTTP bodies."""

import base64

from metafit.errors import InputError
from metafit.images.encode import format_named, picture_bytes
from metafit.images.inputs import read_photo
from metafit.images.sources import blaming
from metafit.serve.refusals import bad_field
from metafit.sheets import Picture

MEDIA_TYPES = {"png": "image/png", "jpeg": "image/jpeg", "webp": "image/webp"}

_THUMBNAIL = (384, 288)


def choose_format(named: str | None, accept: str) -> str:
    """Pick the named format, or else PNG, unless Accept lists only JPEG or WebP."""
    if named:
        try:
            return format_named(named)
        except InputError as error:
            raise bad_field(str(error)) from None
    return next((name for name, media_type in MEDIA_TYPES.items() if media_type in accept), "png")


def encode(picture: Picture, image_format: str, quality: int = 92) -> bytes:
    return picture_bytes(picture, image_format, quality=quality)


def data_url(picture: Picture, image_format: str) -> str:
    body = base64.b64encode(encode(picture, image_format)).decode()
    return f"data:{MEDIA_TYPES[image_format]};base64,{body}"


def thumbnail(garment: bytes) -> bytes:
    with blaming("garment photo", garment):
        picture = read_photo(garment, 3 * _THUMBNAIL[0] // 2).image
    picture.thumbnail(_THUMBNAIL[::-1])
    return encode(picture, "jpeg")
