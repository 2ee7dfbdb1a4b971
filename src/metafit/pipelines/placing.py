"""`fit="auto"`: a person and a garment, each placed in the frame as the networks were trained.

The usual places are medians over VITON, in a frame of 192 × 256.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from metafit.bundle.signature import Size
from metafit.errors import InputError
from metafit.images.decode import Pixels
from metafit.pipelines.pose import Body, Floats, Joint, PoseFinder, distinct, resampled

_USUAL_FRAME = np.array([192, 256])
_USUAL_SHOULDERS, _USUAL_HIPS = np.array([96, 85]), np.array([95, 204])
_USUAL_TORSO, _USUAL_SHOULDER_WIDTH = 119, 80
_GARMENT_WIDTH, _GARMENT_HEIGHT, _GARMENT_TOP = 179, 225, 11
_MOST_STRETCH = 2.2
_MOST_CLOTH_DETAIL = 6  # pixels for each of the network's, along a side

_STAND = "stand upright and face the camera"
FAULTS = {
    "several_people": "it shows more than one person; take a photo of yourself alone",
    "torso_cut_off": (
        "the upper body is not all in it; step back, to show both shoulders and the hips"
    ),
    "not_upright": f"the person is bent over or lying down; {_STAND}",
    "side_view": f"the person is seen from the side; {_STAND}",
    "back_view": f"the person is seen from behind; {_STAND}",
    "person_too_small": "the person is too small in it; come closer, or use a larger photo",
}


@dataclass(frozen=True, eq=False)
class Scene:
    """A person's photo, and what lets a result be laid back into it."""

    photo: Pixels
    frame: tuple[int, int, int, int]
    """Left, top, width and height of what the network sees. It may reach outside the photo."""
    framed: Pixels
    figure: Floats
    """Like the next two, 0 or 1 in the frame: the person below the mouth, with a margin."""
    arms: Floats
    face: Floats

    @property
    def nbytes(self) -> int:
        return self.photo.nbytes + 3 * self.face.nbytes


@dataclass(frozen=True, eq=False)
class Cloth:
    """A garment as the network sees it, but in all the detail that its photo has."""

    levels: Sequence[Pixels]
    """RGBA, each half the size of the last. The cloth's colours go on beyond its edge."""
    framed: Pixels
    """The same at the network's size."""

    @property
    def nbytes(self) -> int:
        return sum(level.nbytes for level in (*self.levels, self.framed))


def find_person(photo: Pixels, finder: PoseFinder) -> Body | None:
    """The one to dress. An error tells a shopper what to do."""
    size, bodies = photo.shape[:2], finder.find(photo)
    if bodies and not fault_of(bodies, size):
        return bodies[0]
    # Without a face, one look can get the pose wrong, or miss the person. With one, it is trusted.
    further = finder.look_again(photo) + finder.below_necks(photo)
    headless = [body for body in further if body.is_headless]
    for body in sorted(headless, key=lambda body: -body.score):
        others = [b for b in distinct(bodies + further) if _gap(b, body) > body.shoulder_width]
        if not fault_of([body, *others], size):
            return body
    if not (bodies := bodies or distinct(further)):
        return None
    if fault := fault_of(bodies, size):
        raise InputError(FAULTS[fault], fault)
    return bodies[0]


def _gap(one: Body, other: Body) -> float:
    """Sideways, between their chests."""
    return float(abs(one.between(Joint.LEFT_SHOULDER) - other.between(Joint.LEFT_SHOULDER))[0])


def fault_of(bodies: Sequence[Body], photo_size: Size) -> str | None:
    """Which of `FAULTS` the first has, if any. The others come largest first."""
    body, *others = bodies
    height, width = photo_size
    shoulders, hips = body.between(Joint.LEFT_SHOULDER), body.between(Joint.LEFT_HIP)
    (left_x, _), (right_x, _) = body.both(Joint.LEFT_SHOULDER)
    waist, slack = shoulders + 0.6 * (hips - shoulders), 0.05 * body.torso
    needed = np.array([*body.both(Joint.LEFT_SHOULDER), waist])
    if others and others[0].torso > 0.7 * body.torso:
        return "several_people"
    if (needed < -slack).any() or (needed > np.array([width, height]) + slack).any():
        return "torso_cut_off"
    if (hips - shoulders)[1] < body.torso * math.cos(math.radians(25)):
        return "not_upright"
    if body.shoulder_width < 0.4 * body.torso:
        return "side_view"
    if left_x < right_x:
        return "back_view"
    if body.torso < 24:
        return "person_too_small"
    return None


def frame_person(photo: Pixels, body: Body, size: Size) -> Scene:
    # The hips are less sure than the shoulders, but shoulders narrow as a person turns.
    scale = (body.torso / _USUAL_TORSO) ** 0.7 * (
        body.shoulder_width / _USUAL_SHOULDER_WIDTH
    ) ** 0.3
    shoulders, hips = body.between(Joint.LEFT_SHOULDER), body.between(Joint.LEFT_HIP)
    corner = 0.7 * (shoulders - scale * _USUAL_SHOULDERS) + 0.3 * (hips - scale * _USUAL_HIPS)
    height = round(scale * _USUAL_FRAME[1])
    width = round(height * size[1] / size[0])
    left, top = round(corner[0] + (scale * _USUAL_FRAME[0] - width) / 2), round(corner[1])

    within = photo[max(0, top) : top + height, max(0, left) : left + width]
    before = max(0, -top), max(0, -left)
    after = height - before[0] - within.shape[0], width - before[1] - within.shape[1]
    whole = cv2.copyMakeBorder(
        within, before[0], after[0], before[1], after[1], cv2.BORDER_REPLICATE
    )
    to_photo = np.array([[width / size[1], 0, left], [0, height / size[0], top]])
    zones = _zones(body, to_photo, size)
    return Scene(photo, (left, top, width, height), resized(whole, size), *zones)


def _zones(body: Body, to_photo: NDArray[np.float64], size: Size) -> tuple[Floats, Floats, Floats]:
    zoom, unit = to_photo[1, 1], size[0] / _USUAL_FRAME[1]
    joints, torso = (body.joints - to_photo[:, 2]) / zoom, body.torso / zoom
    to_mask = cv2.invertAffineTransform(body.mask_to_photo) @ np.vstack([to_photo, [0, 0, 1]])
    on_body = resampled(body.mask, to_mask, size[::-1]) > 0.3
    figure = cv2.dilate(on_body.astype(np.uint8), disc(5 * unit))

    def at(joint: int, count: int = 2) -> tuple[int, int]:
        x, y = joints[joint : joint + count].mean(0).round().astype(int).tolist()
        return x, y

    arms, mouth = np.zeros(size, np.uint8), at(Joint.LEFT_MOUTH)
    for side in (0, 1):
        arm = [
            at(joint + side, 1)
            for joint in (Joint.LEFT_SHOULDER, Joint.LEFT_ELBOW, Joint.LEFT_WRIST)
        ]
        cv2.polylines(arms, [np.array(arm)], False, 1, round(0.3 * torso))

    face = np.zeros(size, np.uint8)
    nose, ears = at(Joint.NOSE, 1), at(Joint.LEFT_EAR)
    half_width = max(0.6 * math.dist(*joints[Joint.LEFT_EAR : Joint.LEFT_EAR + 2]), 0.13 * torso)
    centre = (nose[0] + ears[0]) // 2, round(mouth[1] - 0.75 * half_width)
    cv2.ellipse(face, centre, (round(half_width), round(1.35 * half_width)), 0, 0, 360, 1, -1)
    figure[: max(0, mouth[1])] *= arms[: max(0, mouth[1])]
    return figure.astype(np.float32), arms.astype(np.float32), face.astype(np.float32)


def garment_box(extent: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Where the corner of a garment this wide and high goes, and its zoom across and down.

    Shops often spread the sleeves. Fitted whole, such a top would land on the chest, so its box is
    stretched to the usual height; the flow undoes that.
    """
    zoom_x = min(_GARMENT_WIDTH / extent[0], _GARMENT_HEIGHT / extent[1])
    zoom = np.array([zoom_x, min(_GARMENT_HEIGHT / extent[1], _MOST_STRETCH * zoom_x)])
    return np.array([(_USUAL_FRAME[0] - zoom[0] * extent[0]) / 2, _GARMENT_TOP]), zoom


def place_garment(photo: Pixels, mask: Pixels, size: Size) -> tuple[Pixels, Pixels, Cloth]:
    """The network's garment and mask, and the cloth. `mask` may be of any resolution."""
    left, top, across, down = cv2.boundingRect((mask >= 128).astype(np.uint8))
    if not across:
        raise InputError("nothing of the garment is left at this size", "no_garment")
    ratio = np.divide(photo.shape[1::-1], mask.shape[::-1])
    corner, extent = np.array([left, top]) * ratio, np.array([across, down]) * ratio
    box, zoom = garment_box(extent)
    unit = np.divide(size[::-1], _USUAL_FRAME)
    detail = int(np.clip(np.ceil(1 / (zoom * unit)[0]), 1, _MOST_CLOTH_DETAIL))

    (x, y), (width, height) = (np.rint(v * unit * detail).astype(int) for v in (box, zoom * extent))
    first, last = np.floor(corner).astype(int), np.ceil(corner + extent).astype(int)
    area = slice(y, y + max(1, height)), slice(x, x + max(1, width))
    colours = np.full((size[0] * detail, size[1] * detail, 3), 255, np.uint8)
    alpha = np.zeros(colours.shape[:2], np.uint8)
    colours[area] = resized(photo[first[1] : last[1], first[0] : last[0]], alpha[area].shape)
    alpha[area] = resized(mask[top : top + down, left : left + across], alpha[area].shape)
    garment, silhouette = resized(colours, size), np.uint8(255) * (resized(alpha, size) >= 128)
    if not silhouette.any():
        raise InputError("nothing of the garment is left at this size", "no_garment")
    return garment, silhouette[..., np.newaxis], cloth_of(colours, alpha, garment, silhouette)


def cloth_of(colours: Pixels, alpha: Pixels, garment: Pixels, silhouette: Pixels) -> Cloth:
    """`colours` and `alpha` are a whole multiple of the network's `garment` and `silhouette`."""
    detail = len(colours) // len(garment)
    inner = cv2.erode(silhouette, disc(1)) > 0
    framed = np.rint(extended(garment.astype(np.float32), inner)).astype(np.uint8)
    # A mask is never exact, and whatever backdrop it takes in would show as a pale rim.
    sure = cv2.erode(alpha, np.ones((detail + 2 | 1,) * 2, np.uint8))
    filled = cv2.resize(framed, alpha.shape[::-1])
    cv2.copyTo(colours, cv2.threshold(sure, 200, 1, cv2.THRESH_BINARY)[1], filled)
    smooth = cv2.stackBlur(
        alpha, (2 * detail + 1,) * 2
    )  # A mask's steps would show when it is enlarged.
    rgba, gain = cv2.cvtColor(filled, cv2.COLOR_RGB2RGBA), 1 + detail / 3
    rgba[..., 3] = cv2.addWeighted(smooth, gain, smooth, 0, 127.5 * (1 - gain))
    levels: list[Any] = [rgba]
    while len(levels[-1]) > len(garment):
        levels.append(resized(levels[-1], (len(levels[-1]) // 2, levels[-1].shape[1] // 2)))
    return Cloth(levels, framed)


def extended(values: Floats, known: NDArray[np.bool_]) -> Floats:
    """`values` where they are known, and elsewhere a mean of the nearest that are."""
    weight = cv2.merge([known.astype(np.float32)] * (values.size // known.size))
    weighted = values * weight
    total, count = weighted + 1e-9 * values, weight + 1e-9
    for side, share in ((5, 1e-2), (15, 1e-4), (61, 1e-6)):
        total += share * cv2.blur(weighted, (side, side))
        count += share * cv2.blur(weight, (side, side))
    return np.asarray(total / count, np.float32)


def resized(picture: NDArray[Any], size: Sequence[int]) -> NDArray[Any]:
    """To `size`, height first, without aliasing."""
    height, width = size
    while (
        len(picture) >= 2 * height
        and picture.shape[1] >= 2 * width
        and not (len(picture) | picture.shape[1]) % 2
    ):
        picture = cv2.resize(
            picture, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA
        )  # the fast case
    shrinks = (
        min(len(picture) / height, picture.shape[1] / width) >= 1
        and max(len(picture) / height, picture.shape[1] / width) > 1.3
    )
    return cv2.resize(
        picture, (width, height), interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
    )


def disc(radius: float) -> NDArray[Any]:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * max(1, round(radius)) + 1,) * 2)
