"""Framing a person as the networks saw people in training.

The usual places are medians over VITON, in a frame of 256 × 192.
"""

import math
from dataclasses import dataclass, field

import cv2
import numpy as np
from numpy.typing import NDArray

from metafit.bundle.signature import Size
from metafit.images.affine import Affine
from metafit.images.decode import Pixels
from metafit.pipelines.tops.filters import colour_bins, disc, halved
from metafit.pipelines.tops.pose import Body, Floats, Joint

USUAL_HEIGHT, USUAL_WIDTH = 256, 192
_USUAL_SHOULDERS, _USUAL_HIPS = np.array([96, 85]), np.array([95, 204])
_USUAL_TORSO, _USUAL_SHOULDER_WIDTH = 119, 80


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
    colours: NDArray[np.uint16] = field(init=False)
    """The frame's `colour_bins`, which every garment's alterations ask for."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "colours", colour_bins(cv2.blur(self.framed, (3, 3))))

    @property
    def nbytes(self) -> int:
        return self.photo.nbytes + 4 * self.face.nbytes


def frame_person(photo: Pixels, body: Body, size: Size, to_photo: Affine | None = None) -> Scene:
    """Make the scene of a person, in their usual frame unless another is given."""
    to_photo = to_photo or usual_frame(body, size)
    return Scene(photo, to_photo, framed(photo, to_photo, size), *_zones(body, to_photo, size))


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
