"""PASTA-GAN++'s pipeline: what it prepares, what it refuses, and what it gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from metafit.bundle import Bundle
from metafit.errors import AccuracyError, InputError
from metafit.images import ImageSource
from metafit.images.decode import Pixels
from metafit.images.inputs import ReadPhoto, read_photo
from metafit.images.sources import blaming
from metafit.pipelines.annotations.labels import coloured
from metafit.pipelines.faults import FAULTS
from metafit.pipelines.outfits.figures import (
    BACKDROP,
    Annotated,
    Figure,
    FigureFinder,
    annotation_files,
    content_key,
    given_figure,
    read_annotations,
)
from metafit.pipelines.outfits.pairing import garment_inputs
from metafit.pipelines.outfits.patches import TORSO
from metafit.pipelines.outfits.wearer import DRESS, MARGIN, TROUSERS, Wearer
from metafit.pipelines.protocol import Pipeline, Prepared
from metafit.pipelines.settings import Mode, Settings
from metafit.runtime.backend import Tensors
from metafit.runtime.encodings import Feed
from metafit.sheets import image_of

_READ_SIDE = 2048
_LEAST_CLOTH = 200  # pixels; a few stray labels are no garment
_FACE = 13
_LEAST_FACE, _LEAST_FACE_LIKENESS = 100, 0.9  # pixels, and their correlation
_LABEL_OF_CLASS = np.array([0, 5, 9, 12, 6, 10, 14], np.uint8)  # for a layout's colours
_NO_ANNOTATIONS = (
    "this bundle cannot find joints and labels; build it with --pose body_pose_model.pth "
    "--parser inference.pth or, outside a server, give --annotations DIR"
)


@dataclass(frozen=True, eq=False)
class OutfitTrace:
    """A change of outfit with its intermediate results, which are uint8 and 512 × 320."""

    tryon: NDArray[np.float32]
    """The generator's own output: float32, 3 × 512 × 320, about [-1, 1]."""
    picture: Pixels
    photo: Pixels
    """The person's photo, as it was framed."""
    skeleton: Pixels
    upper: Pixels
    """The top, as it was pasted onto the person's pose. `lower` is the trousers or skirt."""
    lower: Pixels
    layout: Pixels
    """0 other, 1 top, 2 trousers, 3 skirt, 4 dress, 5 neck, 6 arms and legs."""

    @property
    def frame(self) -> tuple[int, int, int, int]:
        """The left, top, width and height of the network's view, which is all of `picture`."""
        return 0, 0, self.picture.shape[1], self.picture.shape[0]

    def stage_pictures(self) -> dict[str, Image.Image]:
        """Draw the network's inputs, and the layout of clothes that it chose."""
        inputs = map(image_of, (self.photo, self.skeleton, self.upper, self.lower))
        pictures = *inputs, coloured(_LABEL_OF_CLASS[self.layout])
        return dict(zip(OutfitPipeline.stage_names, pictures, strict=True))


@dataclass(frozen=True, eq=False)
class Worn:
    """What is kept of a photo, the customer's or the garment's."""

    wearer: Wearer
    content: bytes
    mode: Mode
    nbytes = 2_200_000  # the frame, its labels, two masks and fifteen patches


class OutfitPipeline(Pipeline[Worn]):
    """Annotates two people, and pastes one's clothes onto the other for the generator."""

    helper_jobs = ("joints", "labels")
    modes = ("full", "upper", "lower")
    stage_names = ("frame", "skeleton", "upper", "lower", "layout")
    is_heavy = True

    @classmethod
    def settled(cls, settings: Settings, bundle: Bundle) -> Settings:
        if settings.annotations and not settings.annotations.is_dir():
            raise InputError(f"the annotations {settings.annotations} are not a folder")
        if settings.old_clothes == "keep":
            raise InputError(
                "PASTA-GAN++ paints the whole person, so it cannot keep the old clothes"
            )
        return replace(settings, mode=cls.checked_mode(settings.mode))

    @classmethod
    def helpers_used(cls, settings: Settings, bundle: Bundle) -> tuple[str, ...]:
        return () if settings.annotations else super().helpers_used(settings, bundle)

    @classmethod
    def require_file_support(cls, settings: Settings, bundle: Bundle) -> None:
        if not (settings.annotations or cls.helpers_used(settings, bundle)):
            raise InputError(_NO_ANNOTATIONS)

    @classmethod
    def side_files(cls, settings: Settings, photo: Path) -> tuple[Path, ...]:
        return annotation_files(settings.annotations, photo) if settings.annotations else ()

    @cached_property
    def finder(self) -> FigureFinder | None:
        return (
            FigureFinder(*map(self.helpers.__getitem__, self.helper_jobs)) if self.helpers else None
        )

    def prepare(
        self, role: str, source: ImageSource | Annotated, mask: ImageSource | None, mode: Mode
    ) -> Prepared[Worn]:
        if mask is not None:
            raise InputError(
                "PASTA-GAN++ takes the garment on a person, and no mask", "bad_mask", "mask"
            )
        photo = source.photo if isinstance(source, Annotated) else source
        with blaming(f"{role} photo", photo):
            read = read_photo(photo, _READ_SIDE)
            figure = self._figure(source, read, content := content_key(read))
            framed = figure.placement.picture(read.image, BACKDROP)
            wearer = Wearer(framed, figure.joints, _without_specks(figure.labels), figure.sleeves)
            try:
                if TORSO not in wearer.quads:
                    raise InputError(FAULTS["torso_cut_off"], "torso_cut_off")
                tensors = _person(wearer) if role == "person" else _donor(wearer, mode)
            except InputError:
                if role == "person" and self.finder:  # Nobody could ask to forget it later.
                    self.finder.known.drop(content)
                raise
        return Prepared(tensors, role, Worn(wearer, content, mode))

    def feeds(self, photos: Sequence[Prepared[Worn]]) -> Sequence[Feed]:
        person, donor = (photo.record for photo in photos)
        if donor.mode == "lower" and person.wearer.clothes.kind == "dress":
            raise InputError(
                "the person wears a dress, so there is no lower half to change; use the mode full",
                "person_in_dress",
                "person",
            )
        inputs = garment_inputs(person.wearer, donor.wearer, donor.mode)
        for half in _halves(donor.wearer, donor.mode):
            if np.count_nonzero(inputs[f"{half}_pixels"]) / 3 < _LEAST_CLOTH:
                raise InputError(
                    "none of the garment lands on this person; both must face the camera, "
                    "from head to foot",
                    "garment_not_placed",
                )
        return photos[0], Feed(inputs)

    def check(self, photos: Sequence[Prepared[Worn]], picture: Callable[[], Pixels]) -> None:
        """Require the face to come back almost as it was, as it does with the released weights."""
        wearer = photos[0].record.wearer
        before, after = (each[wearer.labels == _FACE].mean(1) for each in (wearer.photo, picture()))
        if len(before) < _LEAST_FACE or before.std() <= 1:
            return
        likeness = np.corrcoef(before, after)[0, 1] if after.std() else 0
        if likeness < _LEAST_FACE_LIKENESS:
            raise AccuracyError(
                f"the result's face is unlike the photo's (correlation {likeness:.2f}, where the "
                "released weights give 0.97 or more), so these weights are wrong or were misread",
                "face_changed",
            )

    def trace(
        self, photos: Sequence[Prepared[Worn]], made: Tensors, picture: Pixels
    ) -> OutfitTrace:
        on_canvas = [made[f"{name}_pixels"] for name in ("skeleton", "upper", "lower")]
        cropped = (each[:, MARGIN:-MARGIN] for each in (*on_canvas, made["layout"][..., 0]))
        return OutfitTrace(made["tryon"], picture, self.before(photos[0]), *cropped)

    def before(self, person: Prepared[Worn]) -> Pixels:
        return person.record.wearer.photo

    def forget(self, photo: Prepared[Worn]) -> None:
        if self.finder:
            self.finder.known.drop(photo.record.content)

    def _figure(self, source: ImageSource | Annotated, read: ReadPhoto, content: bytes) -> Figure:
        if not isinstance(source, Annotated) and self.settings.annotations:
            source = read_annotations(self.settings.annotations, source, read.size)
        if isinstance(source, Annotated):
            return given_figure(source, read.size, self.settings.fit)
        if self.finder is None:
            raise InputError(_NO_ANNOTATIONS, "bad_annotations")
        return self.finder(read, content, self.settings.fit)


def _without_specks(labels: Pixels) -> Pixels:
    """Relabel specks of trousers in a dress, which by the authors' rules would make it a top."""
    trousers = labels == TROUSERS
    if np.count_nonzero(trousers) < _LEAST_CLOTH <= np.count_nonzero(labels == DRESS):
        return np.where(trousers, np.uint8(DRESS), labels)
    return labels


def _person(wearer: Wearer) -> Tensors:
    if wearer.skin is None:
        raise InputError("no face or neck shows in it, to take the skin's colour from", "no_face")
    return {
        "kept_pixels": wearer.kept,
        "skin_pixels": wearer.skin,
        "skeleton_pixels": wearer.skeleton,
    }


def _donor(wearer: Wearer, mode: Mode) -> Tensors:
    """Check the garment's wearer. Their tensors depend on the person too, so there are none yet."""
    if mode == "lower" and wearer.clothes.kind == "dress":
        raise InputError(
            "it shows a dress, which has no lower half; use the mode full", "not_in_photo"
        )
    for half in _halves(wearer, mode):
        mask = wearer.clothes.top if half == "upper" else wearer.clothes.bottom
        if np.count_nonzero(mask) < _LEAST_CLOTH:
            garment = "top" if half == "upper" else "trousers or skirt"
            raise InputError(f"it shows no {garment}, which the mode {mode} needs", "not_in_photo")
    return {}


def _halves(donor: Wearer, mode: Mode) -> list[str]:
    """List the halves of the outfit that come from the garment's wearer."""
    if mode != "full":
        return [mode]
    return ["upper"] if donor.clothes.kind == "dress" else ["upper", "lower"]
