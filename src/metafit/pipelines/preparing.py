"""From a user's photo to a network's pixels, and to what the finished picture will need."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from metafit.bundle.signature import Input, Signature
from metafit.errors import InputError
from metafit.images import Fit, ImageSource, photo_pixels
from metafit.images.decode import Pixels
from metafit.images.framing import Framing
from metafit.images.inputs import read_garment, read_photo
from metafit.images.silhouette import find_silhouette
from metafit.images.sources import blaming
from metafit.pipelines.annotators import ANNOTATORS
from metafit.pipelines.placing import cloth_of, find_person, frame_person, place_garment, resized
from metafit.pipelines.pose import PoseFinder
from metafit.pipelines.settings import DEFAULT_MAX_SIDE, WARPING
from metafit.runtime.photos import Photo

_LEAST_WORKING_SIDE = 1024
_GARMENT_SIDE = 1400
_NEARLY = 0.95  # A JPEG decodes much faster at half size, and a camera's is then just short.


@dataclass(frozen=True)
class Preparer:
    signature: Signature
    fit: Fit = "auto"
    finder: PoseFinder | None = None
    """Without one, `auto` pads."""
    max_side: int = DEFAULT_MAX_SIDE
    job: str = WARPING

    def __call__(self, role: str, source: ImageSource, mask: ImageSource | None = None) -> Photo:
        inputs = self.signature.photos[role]
        if annotator := ANNOTATORS.get(self.job):
            framed, _ = annotator.framed(self.signature, source)
            return Photo(role, annotator.inputs(self.signature, framed))
        if self.fit != "auto" or self.finder is None:
            return Photo(role, photo_pixels(inputs, source, mask, self.fit))
        if role == "person":
            with blaming("person photo", source):
                return self._person(self.finder, inputs, source)
        return self._garment(self.finder, inputs, source, mask)

    def _person(self, finder: PoseFinder, inputs: Sequence[Input], source: ImageSource) -> Photo:
        [x], side = inputs, max(self.max_side, _LEAST_WORKING_SIDE)
        read = read_photo(source, round(_NEARLY * side))
        if read.size == x.size:
            return Photo("person", {x.pixels: np.array(read.image)})
        photo = within(np.asarray(read.image), read.size, side)
        if (body := find_person(photo, finder)) is None:
            try:
                find_silhouette(read.image, read.size)
                advice = "it looks like a product's photo, so are the two photos swapped?"
            except InputError:
                advice = "stand facing the camera, with your chin, shoulders and hips in view"
            raise InputError(f"nobody was found in it; {advice}", "no_person")
        scene = frame_person(photo, body, x.size)
        return Photo("person", {x.pixels: scene.framed}, scene)

    def _garment(
        self,
        finder: PoseFinder,
        inputs: Sequence[Input],
        source: ImageSource,
        mask: ImageSource | None,
    ) -> Photo:
        size = inputs[0].size
        read, grey = read_garment(source, mask, _GARMENT_SIDE, longest=True)
        with blaming("garment photo", source):
            photo = np.asarray(read.in_proportion())
            if read.size == size:
                garment, silhouette = (
                    photo.copy(),
                    Framing.of(read.size, read.size, "pad").mask(grey),
                )
                cloth = cloth_of(garment, silhouette[..., 0], garment, silhouette[..., 0])
            elif mask is None and (finder.find(photo) or finder.below_necks(photo)):
                raise InputError(
                    "it shows a person; give a photo of the garment alone, or its mask. "
                    "Are the two photos swapped?",
                    "garment_is_worn",
                )
            else:
                garment, silhouette, cloth = place_garment(photo, np.asarray(grey), size)
        pixels = {x.pixels: silhouette if x.kind == "mask" else garment for x in inputs}
        return Photo("garment", pixels, cloth)


def within(pixels: Pixels, own_size: tuple[int, int], side: int) -> Pixels:
    """At the photo's own height and width, or smaller so that neither is over `side`."""
    height, width = (max(1, round(n * min(1, side / max(own_size)))) for n in own_size)
    return pixels if pixels.shape[:2] == (height, width) else resized(pixels, (height, width))
