"""The pipeline of PF-AFN and its relatives."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

import numpy as np
from PIL import Image

from metafit.bundle import Bundle
from metafit.errors import InputError
from metafit.images import ImageSource, photo_pixels
from metafit.images.affine import Affine
from metafit.images.decode import Pixels
from metafit.images.garment_reader import Kind, Reading, read_cloth
from metafit.images.inputs import read_garment, read_photo
from metafit.images.placement import Placement
from metafit.images.sources import blaming
from metafit.pipelines.protocol import Pipeline, Prepared
from metafit.pipelines.settings import Mode, Settings
from metafit.pipelines.tops.composite import composite
from metafit.pipelines.tops.customer import find_customer, refuse_wearer, shows_anyone
from metafit.pipelines.tops.garment import Cloth, cloth_of, place_garment
from metafit.pipelines.tops.layers import NEEDED, Layers, layers_of
from metafit.pipelines.tops.person import Scene, already_framed, frame_person
from metafit.pipelines.tops.pose import Floats, PoseNetworks, Search
from metafit.runtime.backend import Tensors
from metafit.runtime.encodings import Feed
from metafit.sheets import flow_picture, image_of, tensor_picture

log = logging.getLogger(__name__)

_LEAST_WORKING_SIDE = 1024
_GARMENT_SIDE = 1400
_CLOTHES = Kind.TOP, Kind.DRESS, Kind.BOTTOM
_NEARLY = 0.95  # A JPEG decodes much faster at half size, and a camera's is then just short.

Record = Scene | Cloth | None
"""None where the result is the network's own small picture."""


@dataclass(frozen=True, eq=False)
class Trace:
    """A try-on with its intermediate results.

    Those are float32, C × H × W, at the network's size: pictures in [-1, 1], and masks in [0, 1].
    """

    tryon: Floats
    flow: Floats
    """Where each pixel reads the garment: x, then y, in the network's convention of corners."""
    warped_garment: Floats
    warped_mask: Floats
    blend_mask: Floats
    picture: Pixels
    """The finished picture, H × W × 3."""
    frame: tuple[int, int, int, int]
    """The left, top, width and height of the network's view, in `picture`."""
    _inputs: tuple[Pixels, Pixels] = field(repr=False)

    def stage_pictures(self) -> dict[str, Image.Image]:
        """Draw the framed person, the garment's mask, and what the network made of them."""
        tensors = map(tensor_picture, (self.warped_garment, self.blend_mask))
        pictures = *map(image_of, self._inputs), *tensors, flow_picture(self.flow)
        return dict(zip(TopPipeline.stage_names, pictures, strict=True))


class TopPipeline(Pipeline[Record]):
    """Frames the person and the top, and lays the network's result back into the photo."""

    helper_jobs = PoseNetworks._fields
    stage_names = ("frame", "mask", "warped_garment", "blend_mask", "flow")
    unchanged_roles = ("person",)

    @classmethod
    def settled(cls, settings: Settings, bundle: Bundle) -> Settings:
        if settings.fit == "auto" and not cls.helpers_used(settings, bundle):
            log.warning(
                "this bundle has no pose networks, so it pads photos and gives the network's small "
                "picture; build it with them, or ask for the fit pad"
            )
            settings = replace(settings, fit="pad")
        if settings.old_clothes == "keep" and settings.fit != "auto":
            raise InputError("keeping the old clothes needs the fit auto, and the pose networks")
        usual = bundle.network.old_clothes if settings.fit == "auto" else "remove"
        return super().settled(replace(settings, old_clothes=settings.old_clothes or usual), bundle)

    @classmethod
    def helpers_used(cls, settings: Settings, bundle: Bundle) -> tuple[str, ...]:
        jobs = tuple(job for job in cls.helper_jobs if job in bundle.manifest.networks)
        return jobs if settings.fit == "auto" and {"detector", "landmarks"} <= {*jobs} else ()

    @cached_property
    def finder(self) -> PoseNetworks | None:
        runs = {job: helper.run for job, helper in self.helpers.items()}
        return PoseNetworks(**runs) if runs else None

    def prepare(
        self, role: str, source: ImageSource, mask: ImageSource | None, mode: Mode
    ) -> Prepared[Record]:
        if self.finder is None:
            inputs = self.signature.photos[role]
            return Prepared(photo_pixels(inputs, source, mask, self.settings.fit), role, None)
        if role == "person":
            with blaming("person photo", source):
                return self._person(self.finder, source)
        return self._garment(self.finder, source, mask)

    def feeds(self, photos: Sequence[Prepared[Record]]) -> Sequence[Feed]:
        if photos[0].record and not photos[1].record:
            raise InputError("this garment was prepared with another fit than the person")
        return photos

    def wanted(self, photos: Sequence[Prepared[Record]]) -> Sequence[str]:
        return NEEDED if photos[0].record else ["picture"]

    def finish(self, photos: Sequence[Prepared[Record]], made: Tensors) -> Pixels:
        scene, cloth = (photo.record for photo in photos)
        if isinstance(scene, Scene) and isinstance(cloth, Cloth):
            return composite(scene.photo, scene.to_photo, cloth, self.layers(scene, cloth, made))
        picture: Pixels = made["picture"]
        return picture

    def layers(self, scene: Scene, cloth: Cloth, made: Tensors) -> Layers:
        """Decide what goes over the person's photo, or raise InputError if nothing would."""
        return layers_of(scene, cloth, made, self.corners, self.settings.old_clothes or "remove")

    def trace(self, photos: Sequence[Prepared[Record]], made: Tensors, picture: Pixels) -> Trace:
        frame = (0, 0, picture.shape[1], picture.shape[0])
        if isinstance(scene := photos[0].record, Scene):
            shrinking = Affine.scaling(max(picture.shape) / max(scene.photo.shape))
            frame = scene.to_photo.then(shrinking).box(self.signature.size)
        names = "tryon", "flow", "warped_garment", "warped_mask", "blend_mask"
        inputs = made["person_pixels"], made["mask_pixels"]
        return Trace(**{n: made[n] for n in names}, picture=picture, frame=frame, _inputs=inputs)

    def before(self, person: Prepared[Record]) -> Pixels:
        return person.record.photo if isinstance(person.record, Scene) else super().before(person)

    def _person(self, finder: PoseNetworks, source: ImageSource) -> Prepared[Record]:
        [x] = self.signature.photos["person"]
        side = max(self.settings.max_side, _LEAST_WORKING_SIDE)
        read = read_photo(source, round(_NEARLY * side), side)
        photo = read.pixels
        if read.size == x.size and shows_anyone(Search(finder, photo)):
            scene = already_framed(photo := photo.copy())
            keeps = self.settings.old_clothes == "keep"
            return Prepared({x.pixels: photo}, "person", scene if keeps else None)
        search, reading = Search(finder, photo), cache(partial(read_cloth, photo))
        body = (
            None if read.size == x.size else find_customer(search, lambda: _is_product(reading()))
        )
        if body is None:
            if reading().kind in _CLOTHES:
                advice = "it looks like a product's photo, so are the two photos swapped?"
            else:
                advice = "stand facing the camera, with your chin, shoulders and hips in view"
            raise InputError(f"nobody was found in it; {advice}", "no_person")
        scene = frame_person(photo, body, x.size)
        return Prepared({x.pixels: scene.framed}, "person", scene)

    def _garment(
        self, finder: PoseNetworks, source: ImageSource, mask: ImageSource | None
    ) -> Prepared[Record]:
        inputs, size = self.signature.photos["garment"], self.signature.size
        try:
            read, grey = read_garment(source, mask, _GARMENT_SIDE, longest=True)
        except InputError as error:
            if mask is None and error.code in ("no_garment", "not_a_top"):
                with blaming("garment photo", source):
                    photo = read_photo(source, _GARMENT_SIDE).pixels
                    refuse_wearer(Search(finder, photo))
            raise
        with blaming("garment photo", source):
            photo = read.pixels
            if mask is None:
                refuse_wearer(Search(finder, photo))
            if read.size == size:
                garment, silhouette = photo.copy(), Placement.fitting(size, size, "pad").mask(grey)
                cloth = cloth_of(garment, silhouette[..., 0], garment, silhouette[..., 0])
            else:
                garment, silhouette, cloth = place_garment(photo, np.asarray(grey), size)
        pixels = {x.pixels: silhouette if x.kind == "mask" else garment for x in inputs}
        return Prepared(pixels, "garment", cloth)


def _is_product(reading: Reading) -> bool:
    """Tell a garment's photo from one of a distant person, whose clothes the reader also finds."""
    is_large = np.mean(np.asarray(reading.mask) >= 128) > 0.15
    return bool(reading.kind in _CLOTHES and reading.doubt < 0.02 and is_large)
