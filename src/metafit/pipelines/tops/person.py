"""Framing a person as the networks saw people in training.

The usual places are medians over VITON, in a frame of 256 × 192.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from metafit.bundle.signature import Size
from metafit.images.affine import Affine
from metafit.images.decode import Pixels
from metafit.pipelines.tops.filters import colour_bins, colour_shares, disc, halved, ramp
from metafit.pipelines.tops.pose import Body, Floats, Joint

USUAL_HEIGHT, USUAL_WIDTH = 256, 192
_USUAL_SHOULDERS, _USUAL_HIPS = np.array([96, 85]), np.array([95, 204])
_USUAL_TORSO, _USUAL_SHOULDER_WIDTH = 119, 80
_FOREARM = np.array([Joint.LEFT_ELBOW, Joint.LEFT_WRIST, Joint.LEFT_FINGERS])


@dataclass(frozen=True, eq=False)
class Scene:
    """A person's photo, and what lets a result be laid back into it."""

    photo: Pixels
    to_photo: Affine
    """From the network's frame, which may reach outside the photo."""
    framed: Pixels
    figure: Floats
    """The person below the mouth, with a margin. All three masks are 0 or 1, in the frame."""
    arms: Floats
    face: Floats
    raised: Floats | None = None
    """Raised forearms with their hands, from 0 to 1, where they can be told from the old top."""
    colours: NDArray[np.uint16] = field(init=False)
    """The frame's `colour_bins`, which every garment's alterations ask for."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "colours", colour_bins(cv2.blur(self.framed, (3, 3))))

    @property
    def nbytes(self) -> int:
        return self.photo.nbytes + 5 * self.face.nbytes


def frame_person(photo: Pixels, body: Body, size: Size, to_photo: Affine | None = None) -> Scene:
    """Make the scene of a person, in their usual frame unless another is given."""
    to_photo = to_photo or usual_frame(body, size)
    picture, zones = framed(photo, to_photo, size), _zones(body, to_photo, size)
    return Scene(photo, to_photo, picture, *zones, _raised_forearms(picture, body, to_photo))


def usual_frame(body: Body, size: Size) -> Affine:
    """Give the map to the photo from the frame in which the body is at its usual place."""
    # The hips are less sure than the shoulders, but shoulders narrow as a person turns.
    by_torso, by_shoulders = body.torso / _USUAL_TORSO, body.shoulder_width / _USUAL_SHOULDER_WIDTH
    scale = by_torso**0.7 * by_shoulders**0.3
    shoulders, hips = body.between(Joint.LEFT_SHOULDER), body.between(Joint.LEFT_HIP)
    corner = 0.7 * (shoulders - scale * _USUAL_SHOULDERS) + 0.3 * (hips - scale * _USUAL_HIPS)
    zoom = scale * USUAL_HEIGHT / size[0]
    return Affine.scaling(zoom, corner + np.array([scale * USUAL_WIDTH - zoom * size[1], 0]) / 2)


def framed(photo: Pixels, to_photo: Affine, size: Size) -> Pixels:
    """Cut a frame out of a photo, to a fraction of a pixel and without aliasing."""
    ends = to_photo([(-1, -1), (size[1] + 1, size[0] + 1)]).clip(
        0, np.subtract(photo.shape[1::-1], 1)
    )
    (left, top), (right, bottom) = ends.astype(int)
    part = photo[top : bottom + 1, left : right + 1]
    to_part = to_photo.then(Affine.scaling(1, (-left, -top)))
    while to_part.zoom[0] > 3 and min(part.shape[:2]) > 1:
        part, to_part = halved(part), to_part.then(Affine.scaling(0.5))
    twice = Affine.scaling(0.5).then(to_part).sample(part, (2 * size[0], 2 * size[1]), extend=True)
    return halved(twice)


def already_framed(photo: Pixels) -> Scene:
    """Make a scene of a photo that is the network's frame, with the face in its usual place."""
    height, width, _ = photo.shape
    arms, face = np.zeros((2, height, width), np.float32)
    face[: height // 8, 3 * width // 8 : 5 * width // 8] = 1
    return Scene(photo, Affine.scaling(1), photo, np.ones_like(face), arms, face)


def _zones(body: Body, to_photo: Affine, size: Size) -> tuple[Floats, Floats, Floats]:
    """Draw the masks of the figure, the arms and the face, in the frame."""
    zoom, unit = to_photo.zoom[1], size[0] / USUAL_HEIGHT
    joints, torso = (body.joints - to_photo.shift) / zoom, body.torso / zoom
    on_body = to_photo.then(body.mask_to_photo.inverse()).sample(body.mask, size) > 0.3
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


def _raised_forearms(picture: Pixels, body: Body, to_photo: Affine) -> Floats | None:
    """Mark what lies near a raised forearm, and has the colours of its middle, not the torso's."""
    joints, torso = to_photo.inverse()(body.joints), body.torso / to_photo.zoom[1]
    seen = [joints[_FOREARM + side] for side in np.flatnonzero(body.sees_wrists)]
    if not (raised := [arm for arm in seen if arm[1, 1] < arm[0, 1] + 0.2 * torso]):
        return None

    def drawn(lines: Any, width: float) -> NDArray[np.bool_]:
        canvas = np.zeros(picture.shape[:2], np.uint8)
        cv2.polylines(canvas, list(np.array(lines, np.int32)), False, 1, round(width * torso))
        return canvas > 0

    arms = [(e + 0.2 * (w - e), w, f, f + 0.3 * (f - w)) for e, w, f in raised]  # elbow to fingers
    near, colours = drawn(arms, 0.26), colour_bins(cv2.blur(picture, (3, 3)), 16)
    on_arm = colour_shares(colours, drawn([arm[:3] for arm in arms], 0.07))
    is_arm = near & (on_arm > 3 * colour_shares(colours, torso_mask(joints, near.shape) & ~near))
    for arm in arms:
        bone = drawn([arm[:2]], 0.07)
        if (is_arm & bone).sum() < 0.7 * bone.sum():  # in a sleeve, which no colour tells apart
            is_arm |= drawn([arm[:2]], 0.15)
    whole = cv2.morphologyEx(is_arm.view(np.uint8), cv2.MORPH_CLOSE, disc(0.025 * torso))
    return ramp(cv2.GaussianBlur(whole.astype(np.float32), (0, 0), 0.015 * torso), 0.35, 0.65)


def torso_mask(joints: NDArray[Any], size: Sequence[int]) -> NDArray[np.bool_]:
    """Mark what lies between the shoulders and the hips."""
    corners = [joint + side for joint in (Joint.LEFT_SHOULDER, Joint.LEFT_HIP) for side in (0, 1)]
    hull = cv2.convexHull(joints[corners].astype(np.int32))
    return np.asarray(cv2.fillConvexPoly(np.zeros(size, np.uint8), hull, 1) > 0)
