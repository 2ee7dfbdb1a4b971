"""How `TryOn` dresses with PASTA-GAN++: what it prepares, what it refuses, and what it gives."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metafit.errors import InputError
from metafit.images.decode import Pixels
from metafit.images.inputs import read_photo
from metafit.images.sources import blaming
from metafit.pipelines.annotators import BodyParser, JointFinder
from metafit.pipelines.outfits.annotations import (
    BACKDROP,
    Annotated,
    FigureFinder,
    content_key,
    given_figure,
    read_annotations,
)
from metafit.pipelines.outfits.pairing import garment_inputs
from metafit.pipelines.outfits.patches import TORSO
from metafit.pipelines.outfits.wearer import DRESS, MARGIN, SIZE, TROUSERS, Wearer
from metafit.pipelines.placing import FAULTS
from metafit.pipelines.settings import Mode, Settings
from metafit.runtime.backend import Tensors
from metafit.runtime.photos import Pair, Photo
from metafit.runtime.session import Session

log = logging.getLogger(__name__)

_READ_SIDE = 2048
_LEAST_CLOTH = 200  # pixels; a few stray labels are no garment
_FACE, _LEAST_FACE_LIKENESS = 13, 0.9


@dataclass(frozen=True, eq=False)
class OutfitTrace:
    """uint8 pictures of 512 × 320, but for `tryon`."""

    tryon: NDArray[np.float32]
    """3 × 512 × 320, about [-1, 1]."""
    picture: Pixels
    photo: Pixels
    """The person's, as it was framed."""
    skeleton: Pixels
    upper: Pixels
    """Like the next, a garment as it was pasted onto the person's pose."""
    lower: Pixels
    layout: Pixels
    """0 other, 1 top, 2 trousers, 3 skirt, 4 dress, 5 neck, 6 arms and legs."""
    frame: tuple[int, int, int, int] = (0, 0, *SIZE[::-1])


@dataclass(frozen=True, eq=False)
class _Worn:
    """What is kept of a photo."""

    wearer: Wearer
    content: bytes
    mode: Mode
    nbytes = 2_200_000  # the frame, its labels, two masks and fifteen patches


class Outfits:
    traced = ("tryon", "picture", "layout")
    keeps_photos = True

    def __init__(self, settings: Settings, *helpers: Session) -> None:
        self._settings, self._face_checked = settings, False
        self.finder = (
            FigureFinder(JointFinder(helpers[0]), BodyParser(helpers[1])) if helpers else None
        )

    def prepare(self, role: str, source: Any, mask: Any, mode: Mode) -> Photo:
        if mask is not None:
            raise InputError(
                "PASTA-GAN++ takes the garment on a person, and no mask", "bad_mask", "mask"
            )
        given = source if isinstance(source, Annotated) else None
        with blaming(f"{role} photo", source := given.photo if given else source):
            read, fit = read_photo(source, _READ_SIDE), self._settings.fit
            if not given and self._settings.annotations:
                given = read_annotations(self._settings.annotations, source, read.size[::-1])
            content = content_key(read)
            if given:
                figure = given_figure(given, read.size[::-1], fit)
            elif self.finder:
                figure = self.finder(read, content, fit)
            else:
                raise InputError(NO_ANNOTATIONS, "bad_annotations")
            framed = figure.placement.picture(read.image, BACKDROP)
            wearer = Wearer(framed, figure.joints, _without_specks(figure.labels), figure.sleeves)
            if TORSO not in wearer.quads:
                raise InputError(FAULTS["torso_cut_off"], "torso_cut_off")
            tensors = _person(wearer) if role == "person" else _donor(wearer, mode)
        return Photo(role, tensors, _Worn(wearer, content, mode))

    def item(self, pair: Pair, sides: Pair) -> Pair:
        person, donor = (side.original for side in pair)
        if not isinstance(person, _Worn) or not isinstance(donor, _Worn):
            raise InputError("these photos were prepared for another network")
        if pair[1].role != "garment":
            return sides  # The session says what is wrong.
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
        return sides[0], Photo("garment", inputs)

    def wanted(self, pairs: Any, on_device: bool) -> tuple[str, ...]:
        return ("picture",)

    def finish(self, pair: Pair, made: Tensors) -> Any:
        if not self._face_checked and isinstance(made["picture"], np.ndarray):
            self._face_checked = True
            _check_face(pair[0].original.wearer, made["picture"])
        return made["picture"]

    def trace(self, pair: Pair, item: Pair, made: Tensors) -> OutfitTrace:
        wearer, pasted = pair[0].original.wearer, item[1].tensors
        on_canvas = wearer.skeleton, pasted["upper_pixels"], pasted["lower_pixels"]
        skeleton, upper, lower, layout = (
            each[:, MARGIN:-MARGIN] for each in (*on_canvas, made["layout"][..., 0])
        )
        return OutfitTrace(
            made["tryon"], self.finish(pair, made), wearer.photo, skeleton, upper, lower, layout
        )

    def before(self, photo: Photo) -> Pixels:
        """A person's photo as a result will show it."""
        return np.asarray(photo.original.wearer.photo)

    def forget(self, photo: Photo) -> None:
        if self.finder:
            self.finder.forget(photo.original.content)


NO_ANNOTATIONS = (
    "this bundle cannot find joints and labels; build it with --pose body_pose_model.pth "
    "--parser inference.pth or, outside a server, give --annotations DIR"
)


def _without_specks(labels: Pixels) -> Pixels:
    """By the authors' rules, one pixel of trousers would make a dress a top."""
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
    """It has no tensors of its own, since they depend on the person too."""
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
    """Those that come from the donor."""
    return (
        [mode]
        if mode != "full"
        else ["upper", "lower"][: 1 if donor.clothes.kind == "dress" else 2]
    )


def _check_face(wearer: Wearer, picture: Pixels) -> None:
    """The released weights give the face back almost as it was; wrong or misread ones do not."""
    greys = np.array([each[wearer.labels == _FACE].mean(1) for each in (wearer.photo, picture)])
    if greys.size and greys[0].std() > 1:
        likeness = np.corrcoef(greys)[0, 1] if greys[1].std() else 0
        if likeness < _LEAST_FACE_LIKENESS:
            log.warning(
                "the first picture's face is unlike the photo's (correlation %.2f, where the "
                "released weights give 0.97 or more): do not trust these pictures",
                likeness,
            )
