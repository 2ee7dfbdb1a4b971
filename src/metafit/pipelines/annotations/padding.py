"""Padding a photo to a network's frame."""

from metafit.bundle.signature import Size
from metafit.images import ImageSource
from metafit.images.decode import Pixels
from metafit.images.inputs import read_photo
from metafit.images.placement import Placement
from metafit.images.sources import blaming


def padded(source: ImageSource, size: Size, backdrop: int) -> tuple[Pixels, Placement]:
    """Decode a photo into the middle of a grey frame, and say where it lies there."""
    with blaming("photo", source):
        read = read_photo(source, 2 * max(size))
    placement = Placement.fitting(read.size, size)
    return placement.picture(read.image, backdrop), placement
