"""Pictures as HTTP bodies."""

import base64
import io

from PIL import Image

from metafit.images.inputs import read_photo
from metafit.images.sources import blaming
from metafit.serve.refusals import bad_field

MEDIA_TYPES = {"png": "image/png", "jpeg": "image/jpeg", "webp": "image/webp"}

_THUMBNAIL = (384, 288)


def choose_format(named: str | None, accept: str) -> str:
    """Pick the named format, or else PNG, unless Accept lists only JPEG or WebP."""
    if named:
        chosen = "jpeg" if named.lower() == "jpg" else named.lower()
        if chosen not in MEDIA_TYPES:
            raise bad_field(f"format must be one of {', '.join(MEDIA_TYPES)}")
        return chosen
    return next((name for name, media_type in MEDIA_TYPES.items() if media_type in accept), "png")


def encode(picture: Image.Image, image_format: str) -> bytes:
    body = io.BytesIO()
    picture.save(body, image_format, compress_level=1, quality=92)
    return body.getvalue()


def data_url(picture: Image.Image, image_format: str) -> str:
    body = base64.b64encode(encode(picture, image_format)).decode()
    return f"data:{MEDIA_TYPES[image_format]};base64,{body}"


def thumbnail(garment: bytes) -> bytes:
    with blaming("garment photo", garment):
        picture = read_photo(garment, 3 * _THUMBNAIL[0] // 2).in_proportion()
    picture.thumbnail(_THUMBNAIL[::-1])
    return encode(picture, "jpeg")
