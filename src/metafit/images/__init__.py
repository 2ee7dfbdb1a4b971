"""Reading photos and masks, and fitting them to a network's input size."""

from metafit.images.decode import PHOTO_SUFFIXES
from metafit.images.framing import Fit
from metafit.images.inputs import garment_mask, garment_pixels, person_pixels, photo_pixels
from metafit.images.sources import ImageSource

__all__ = [
    "PHOTO_SUFFIXES",
    "Fit",
    "ImageSource",
    "garment_mask",
    "garment_pixels",
    "person_pixels",
    "photo_pixels",
]
