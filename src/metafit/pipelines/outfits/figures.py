"""A photo's joints and labels, from files or from the two networks, and its framing by them."""

import hashlib
import json
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL.PngImagePlugin import PngImageFile

from metafit.bundle.signature import Size
from metafit.errors import InputError
from metafit.images import Fit, ImageSource
from metafit.images.affine import Affine
from metafit.images.decode import Pixels
from metafit.images.inputs import ReadPhoto
from metafit.images.placement import Placement
from metafit.pipelines.annotations.joints import find_joints
from metafit.pipelines.annotations.labels import LABEL_COLOURS, find_labels
from metafit.pipelines.annotations.skeletons import JOINTS, Joints
from metafit.pipelines.faults import FAULTS
from metafit.pipelines.outfits.agreement import require_agreement
from metafit.pipelines.outfits.wearer import SIZE
from metafit.pipelines.protocol import Helper
from metafit.runtime.bounded_cache import BoundedCache

BACKDROP = 240

_USUAL_EXTENT = np.array([312, 500])
_LOWEST_HIPS = 340  # The samples have them at 213 to 243; this is a photo that ends at the knees.
_MOST_ENLARGING = 1.25  # of labels; beyond it, the framed photo is annotated anew
_REMEMBERED_BYTES = 25_000_000  # some 5 kB for each photo
_LONGEST_JSON = 10**7
_NECK_AND_SHOULDERS = [1, 2, 5]
_OF_BODY_25 = [*range(8), *range(9, 19)]  # without the middle of the hips, and the feet


@dataclass(frozen=True, eq=False)
class Annotated:
    """A photo with your own joints and labels, in the upright photo's pixels, for PASTA-GAN++."""

    photo: ImageSource
    joints: ArrayLike
    """People × 18 × (x, y, confidence), as from `JointFinder`, or one person's 18 × 3.

    BODY_25's 25 joints will do too, and so will fractions of the photo's width and height.
    """
    labels: ArrayLike
    """H × W numbers up to 19, as from `BodyParser`."""
    sleeves: ArrayLike | None = None
    """True on the top's sleeves, which are then cut apart from the rest of it."""


class Figure(NamedTuple):
    """One person's annotations in the network's frame, and where the photo lies in that."""

    placement: Placement
    joints: Joints
    labels: Pixels
    sleeves: Pixels | None = None

    def moved(self, by: Placement) -> "Figure":
        sleeves = None if self.sleeves is None else by.labels(self.sleeves)
        return Figure(
            self.placement.then(by), by.joints(self.joints), by.labels(self.labels), sleeves
        )


def annotation_files(folder: Path, photo: Path) -> tuple[Path, Path]:
    """Name a photo's files of joints and of labels, as PASTA-GAN++'s authors lay them out."""
    return folder / f"keypoints/{photo.stem}_keypoints.json", folder / f"parsing/{photo.stem}.png"


def read_annotations(folder: Path, photo: ImageSource, size: Size) -> Annotated:
    """Read the joints and labels that are named after a photo of this size."""
    if not isinstance(name := getattr(photo, "name", photo), str | os.PathLike):
        raise InputError(
            "annotations are found by a photo's name, so give its path", "bad_annotations"
        )
    keypoints, parsing = annotation_files(folder, Path(name))
    file = keypoints
    try:
        with keypoints.open("rb") as text:
            people = json.loads(text.read(_LONGEST_JSON))["people"]
        key = "pose_keypoints" if people and "pose_keypoints" in people[0] else "pose_keypoints_2d"
        joints = np.array([person[key] for person in people], np.float64)
        with PngImageFile(file := parsing) as picture:
            _require_size(picture.size[::-1], size)
            labels = np.atleast_3d(np.asarray(picture))[..., 0]  # a palette's indices, not colours
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, SyntaxError, RecursionError) as error:
        kind = "OpenPose's JSON" if file is keypoints else "a whole PNG"
        cause = getattr(error, "strerror", None) or f"it is not {kind}"
        raise InputError(f"{file}: {cause}", "bad_annotations") from error
    return Annotated(photo, joints, labels)


def given_figure(given: Annotated, size: Size, fit: Fit) -> Figure:
    """Check a photo's own annotations, and frame its person by them."""
    people = _in_pixels(np.asarray(given.joints, np.float64), size)
    labels = np.asarray(given.labels)
    _require_size(labels.shape, size)
    if not 0 <= labels.min() <= labels.max() < len(LABEL_COLOURS):
        raise InputError("its labels must be numbers up to 19, not colours", "bad_annotations")
    sleeves = None if given.sleeves is None else np.asarray(given.sleeves, bool).view(np.uint8)
    if sleeves is not None:
        _require_size(sleeves.shape, size)
    alone = _alone(people, labels.astype(np.uint8))
    require_agreement(*alone)
    figure = Figure(Placement.fitting(size, size), *alone, sleeves)
    if fit == "auto" and size != SIZE:
        return figure.moved(_framing(figure))
    return figure.moved(Placement.fitting(size, SIZE, fit))


class FigureFinder:
    """Annotates photos with the two networks. That is slow, so it remembers each photo's result."""

    def __init__(self, openpose: Helper, graphonomy: Helper) -> None:
        self._openpose, self._graphonomy = openpose, graphonomy
        self.known = BoundedCache[tuple[Placement, Joints, bytes]](
            _REMEMBERED_BYTES, lambda known: known[1].nbytes + len(known[2])
        )

    def __call__(self, read: ReadPhoto, key: bytes, fit: Fit) -> Figure:
        if (known := self.known.get(key)) is None:
            placement, joints, labels, _ = self._find(read, fit)
            known = self.known.put(key, (placement, joints, zlib.compress(labels.tobytes())))
        return Figure(*known[:2], np.frombuffer(zlib.decompress(known[2]), np.uint8).reshape(SIZE))

    def _find(self, read: ReadPhoto, fit: Fit) -> Figure:
        figure = self._annotated(read, Placement.fitting(read.size, SIZE, fit))
        if fit != "auto" or read.size == SIZE:
            return figure
        framing = _framing(figure)
        figure = figure.moved(framing)
        if framing.to_frame.zoom[0] > _MOST_ENLARGING:
            return self._annotated(read, figure.placement)
        return figure

    def _annotated(self, read: ReadPhoto, placement: Placement) -> Figure:
        framed = placement.picture(read.image, BACKDROP)
        people = find_joints(self._openpose, framed)
        _largest_first(people)  # refuses before the slow network runs
        return Figure(placement, *_alone(people, find_labels(self._graphonomy, framed)))


def content_key(read: ReadPhoto) -> bytes:
    sizes = repr((read.size, read.pixels.shape)).encode()
    return hashlib.sha256(sizes + read.pixels.tobytes()).digest()


def _in_pixels(given: NDArray[np.float64], size: Size) -> Joints:
    """Convert joints in any of OpenPose's usual forms to people × 18 × 3, in a photo's pixels."""
    if not given.size:
        return np.zeros((0, JOINTS, 3))
    numbers = np.prod(given.shape[-2 if given.shape[-1:] == (3,) else -1 :], dtype=int)
    if numbers not in (3 * JOINTS, 3 * 25):
        cause = "a person must have OpenPose's 18 or 25 joints, each an x, a y and a confidence"
        raise InputError(f"{cause}, not {numbers} numbers", "bad_annotations")
    people = given.reshape(-1, numbers // 3, 3)
    people = people if numbers == 3 * JOINTS else people[:, _OF_BODY_25]
    if not (np.abs(people) <= 2 * max(size)).all():
        raise InputError("its joints lie far outside it; are they another's?", "bad_annotations")
    in_fractions = people[..., :2].max() < 2
    return people * (size[1], size[0], 1) if in_fractions else people


def _framing(figure: Figure) -> Placement:
    """Make the person fill the frame, as in the authors' samples. A bag beside them is ignored."""
    places, slack = figure.joints[figure.joints[:, 2] != 0, :2], 0.15 * _reach(figure.joints)
    (x, y), (far_x, far_y) = np.clip(
        [places.min(0) - slack, places.max(0) + slack], 0, None
    ).astype(int)
    _, pieces = cv2.connectedComponents(figure.labels)
    own = np.isin(pieces, np.unique(pieces[y : far_y + 1, x : far_x + 1])) & (pieces > 0)
    left, top, *sides = cv2.boundingRect(own.view(np.uint8))
    if not (extent := np.array(sides)).all():
        raise _nobody()
    zoom, frame = np.full(2, (_USUAL_EXTENT / extent).min()), np.array(SIZE[::-1])
    shift = frame / 2 - (np.array([left, top]) + extent / 2) * zoom
    framing = Placement(figure.placement.frame, SIZE, Affine.scaling(zoom, shift))
    if framing.joints(figure.joints)[[8, 11], 1].max() > _LOWEST_HIPS:
        raise InputError("it must show the person from head to foot", "not_full_length")
    return framing


def _alone(people: Joints, labels: Pixels) -> tuple[Joints, Pixels]:
    """Give the main person's joints, and the labels without anyone in the background."""
    main, *others = _largest_first(people)
    if others:
        _, pieces = cv2.connectedComponents(labels)
        theirs = set().union(*(_pieces_under(other, pieces) for other in others))
        if theirs & _pieces_under(main, pieces):
            raise InputError(FAULTS["several_people"], "several_people")
        labels = labels * ~np.isin(pieces, list(theirs))
    return main, labels


def _largest_first(people: Joints) -> list[Joints]:
    """List the people by size, or raise InputError unless the first clearly dominates."""
    found = sorted((each for each in people if each[:, 2].any()), key=_reach, reverse=True)
    if not found:
        raise _nobody()
    # OpenPose can take someone's legs for a second person.
    main, *others = [each for each in found if each[_NECK_AND_SHOULDERS, 2].any()] or found[:1]
    if others and _reach(others[0]) > 0.7 * _reach(main):
        raise InputError(FAULTS["several_people"], "several_people")
    return [main, *others]


def _reach(joints: Joints) -> float:
    return float(np.ptp(joints[joints[:, 2] != 0, :2], axis=0).max())


def _pieces_under(joints: Joints, pieces: NDArray[Any]) -> set[int]:
    x, y = joints[joints[:, 2] != 0, :2].clip(0, np.array(pieces.shape[::-1]) - 1).astype(int).T
    return set(pieces[y, x].tolist()) - {0}


def _require_size(found: tuple[int, ...], size: Size) -> None:
    if found != size:
        sides, own = ("×".join(map(str, each[::-1])) for each in (found, size))
        raise InputError(f"its labels are {sides}, and it is {own}", "bad_annotations")


def _nobody() -> InputError:
    advice = "it must show one person, from head to foot and facing the camera"
    return InputError(f"nobody was found in it; {advice}", "no_person")
