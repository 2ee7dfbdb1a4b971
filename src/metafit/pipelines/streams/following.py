"""Finding one person in a video, and finding them again in its later frames."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from metafit.errors import InputError
from metafit.images.affine import Affine, Vector
from metafit.images.decode import Pixels
from metafit.pipelines.faults import FAULTS
from metafit.pipelines.tops.customer import fault_of, find_customer
from metafit.pipelines.tops.filters import largest
from metafit.pipelines.tops.pose import Body, Floats, Joint, PoseNetworks, Search

_NOBODY = "nobody is in view; face the camera, and show your chin, shoulders and hips", "no_person"
_BETWEEN_SEARCHES, _BETWEEN_FULL_SEARCHES, _PROBATION, _MEMORY = 0.24, 2, 1, 1.5  # seconds
_FURTHEST_JUMP = 0.4  # torsos, from where the shoulders were expected
_FRAMES_PLAY = 0.04  # of the frame's height; the landmarks' own noise is about half of this
_ANOTHER_COLOUR = 18  # levels, in a thumbnail
_MOST_CHANGED = 0.6  # of the torso; two forearms cover less


class Expected(NamedTuple):
    """Where the person should be in a frame, by their motion since the last keyframe."""

    joints: Vector
    framed: Pixels


class Follower:
    """Looks for the person where they are expected, and searches only when that is in doubt.

    The landmarks alone may take a back for a front, and go with whoever passes in front. So after a
    turn, or when the torso looks different, searches must agree with them for a while.
    """

    def __init__(self, networks: PoseNetworks) -> None:
        self._networks, self._refusal = networks, _NOBODY
        self._is_trusted, self._probation_ends = True, -math.inf
        self._searched_at = self._fully_searched_at = -math.inf
        self._searched_in_vain: Floats | None = None  # a thumbnail of that frame
        self._torso: Floats | None = None  # a thumbnail of how it has lately looked
        self._seen_at = -math.inf

    def find(self, frame: Pixels, seconds: float, expected: Expected | None) -> Body:
        """Find the person who is expected, or else anyone; or raise InputError."""
        search = Search(self._networks, frame)
        body = self._followed(search, seconds, expected) if expected else None
        if self._searched_at + _BETWEEN_SEARCHES <= seconds < self._probation_ends:
            body, self._is_trusted = None, False
        if body is None and self._is_worth_a_search(frame, seconds):
            body = self._searched(search, frame, seconds, expected)
        if body is None:
            raise InputError(*self._refusal, "person")
        self._searched_in_vain = None
        return body

    def _followed(self, search: Search, seconds: float, expected: Expected) -> Body | None:
        body = search.by_crop(*expected.joints[Joint.CROP : Joint.CROP + 2])
        if body.presence < 0.5 or not _is_near(body, expected.joints):
            self._refusal = _NOBODY if self._is_trusted else self._refusal
        elif fault := fault_of(body, search.size):
            self._refusal = FAULTS[fault], fault
            self._is_trusted &= fault not in ("side_view", "back_view")
        elif self._is_trusted and self._recognises(expected.framed, seconds):
            return body
        else:
            self._is_trusted = False
        return None

    def _recognises(self, framed: Pixels, seconds: float) -> bool:
        """Tell whether the torso looks as it lately has, and remember how it looks now."""
        height, width, _ = framed.shape
        now = _thumbnail(framed[height // 3 : 3 * height // 4, width // 3 : -width // 3], 10)
        usual = now if self._torso is None else self._torso
        self._torso = now + (usual - now) * math.exp((self._seen_at - seconds) / _MEMORY)
        self._seen_at = seconds
        return _changed_share(usual, now) < _MOST_CHANGED

    def _is_worth_a_search(self, frame: Pixels, seconds: float) -> bool:
        waited = seconds - self._searched_at
        if self._searched_in_vain is None or waited >= _BETWEEN_FULL_SEARCHES:
            return True
        is_due = waited >= _BETWEEN_SEARCHES
        return is_due and _changed_share(self._searched_in_vain, _thumbnail(frame, 40)) > 0

    def _searched(
        self, search: Search, frame: Pixels, seconds: float, expected: Expected | None
    ) -> Body | None:
        body, refusal, self._searched_at = None, _NOBODY, seconds
        # Making sure that a room is empty takes a dozen runs, so mostly a glance has to do.
        is_time = seconds >= self._fully_searched_at + _BETWEEN_FULL_SEARCHES
        if is_time or self._searched_in_vain is None or _glimpses_anyone(search):
            self._fully_searched_at = seconds
            try:
                body = find_customer(search)
            except InputError as error:
                refusal = str(error), error.code
        if body and (not expected or _is_near(body, expected.joints)):
            if not self._is_trusted and seconds > self._probation_ends:
                self._probation_ends = seconds + _PROBATION
            self._is_trusted, self._torso = True, None
            return body
        self._searched_in_vain, self._probation_ends = _thumbnail(frame, 40), -math.inf
        self._is_trusted &= expected is not None
        if not expected or (not self._is_trusted and refusal is not _NOBODY):
            self._refusal = refusal
        return None


def held_frame(followed: Affine, usual: Affine, size: tuple[int, int]) -> Affine:
    """Keep the frame that has followed the person, unless it has strayed from their usual one."""
    corners = np.array([(0, 0), size[::-1]])
    strayed = np.abs(followed.inverse()(usual(corners)) - corners).max() / size[0]
    if strayed < _FRAMES_PLAY:
        return followed
    kept = _FRAMES_PLAY / 2 / strayed
    return Affine(
        usual.axes + kept * (followed.axes - usual.axes),
        usual.shift + kept * (followed.shift - usual.shift),
    )


def _thumbnail(picture: Pixels, side: int) -> Floats:
    sampled = cv2.resize(picture, (4 * side,) * 2)
    return cv2.resize(sampled, (side, side), interpolation=cv2.INTER_AREA).astype(np.float32)


def _changed_share(one: Floats, other: Floats) -> float:
    return float((largest(one - other) > _ANOTHER_COLOUR).mean())


def _glimpses_anyone(search: Search) -> bool:
    return bool(search.marked().mean() > 0.02 if search.networks.segmenter else search.by_faces())


def _is_near(body: Body, expected: Vector) -> bool:
    shoulders, hips = (expected[j : j + 2].mean(0) for j in (Joint.LEFT_SHOULDER, Joint.LEFT_HIP))
    torso, jump = (
        math.dist(shoulders, hips),
        math.dist(body.between(Joint.LEFT_SHOULDER), shoulders),
    )
    return jump < _FURTHEST_JUMP * torso and 0.7 < body.torso / torso < 1.4
