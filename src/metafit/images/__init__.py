"""Photos as people have them → the pixels that the network takes."""

from metafit.images.decode import PHOTO_SUFFIXES, PIXEL_LIMIT
from metafit.images.framing import Fit
from metafit.images.inputs import garment_mask, garment_pixels, person_pixels, photo_pixels
from metafit.images.sources import ImageSource

__all__ = [
    "PHOTO_SUFFIXES",
    "PIXEL_LIMIT",
    "Fit",
    "ImageSource",
    "garment_mask",
    "garment_pixels",
    "person_pixels",
    "photo_pixels",
]
