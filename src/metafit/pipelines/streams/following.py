"""Finding one person in a video, and finding them again in its later frames."""

import math
from typing import NamedTuple

import numpy as np

from metafit.errors import InputError
from metafit.images.affine import Affine, Vector
from metafit.images.decode import Pixels
from metafit.pipelines.faults import FAULTS
from metafit.pipelines.streams.looks import Looks, changed_share, thumbnail
from metafit.pipelines.tops.customer import fault_of, find_customer
from metafit.pipelines.tops.pose import Body, Floats, Joint, PoseNetworks, Search

_NOBODY = "nobody is in view; face the camera, and show your chin, shoulders and hips", "no_person"
_HIDDEN = FAULTS["person_unclear"], "person_unclear"
_BETWEEN_SEARCHES, _BETWEEN_FULL_SEARCHES, _PASSING, _PROBATION = 0.24, 2, 0.6, 1  # seconds
_FURTHEST_JUMP = 0.4  # torsos, from where the shoulders were expected
_FRAMES_PLAY = 0.04  # of the frame's height; the landmarks' own noise is about half of this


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
        self._looks: Looks | None = None
        self._hidden_until = -math.inf

    def find(self, frame: Pixels, seconds: float, expected: Expected | None) -> Body:
        """Find the person who is expected, or else anyone; or raise InputError."""
        search = Search(self._networks, frame)
        if expected and seconds >= self._hidden_until:
            self._check_looks(frame, expected.framed, seconds)
        if seconds < self._hidden_until:  # A search would take the two for one.
            raise InputError(*_HIDDEN, "person")
        body = self._followed(search, expected) if expected else None
        if self._searched_at + _BETWEEN_SEARCHES <= seconds < self._probation_ends:
            body, self._is_trusted = None, False
        if body is None and self._is_worth_a_search(frame, seconds, bool(expected)):
            body = self._searched(search, frame, seconds, expected)
        if body is None:
            raise InputError(*self._refusal, "person")
        self._searched_in_vain = None
        return body

    def _followed(self, search: Search, expected: Expected) -> Body | None:
        body = search.by_crop(*expected.joints[Joint.CROP : Joint.CROP + 2])
        if body.presence < 0.5 or not _is_near(body, expected.joints):
            self._refusal = _NOBODY if self._is_trusted else self._refusal
        elif fault := fault_of(body, search.size):
            self._refusal = FAULTS[fault], fault
            self._is_trusted &= fault not in ("side_view", "back_view")
        elif self._is_trusted:
            return body
        return None

    def _check_looks(self, frame: Pixels, framed: Pixels, seconds: float) -> None:
        self._looks = self._looks or Looks(frame, framed, seconds)
        verdict = self._looks.compare(frame, framed, seconds)
        if verdict != "same":
            self._is_trusted, self._looks = False, None
        if verdict == "covered":
            self._hidden_until, self._refusal = seconds + _PASSING, _HIDDEN

    def _is_worth_a_search(self, frame: Pixels, seconds: float, is_expected: bool) -> bool:
        waited, last = seconds - self._searched_at, self._searched_in_vain
        if last is None or waited >= _BETWEEN_FULL_SEARCHES:
            return True
        if waited < _BETWEEN_SEARCHES:
            return False
        return is_expected or changed_share(last, thumbnail(frame, 40)) > 0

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
            self._is_trusted, self._looks = True, self._looks if expected else None
            return body
        self._searched_in_vain, self._probation_ends = thumbnail(frame, 40), -math.inf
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


def _glimpses_anyone(search: Search) -> bool:
    return bool(search.marked().mean() > 0.02 if search.networks.segmenter else search.by_faces())


def _is_near(body: Body, expected: Vector) -> bool:
    shoulders, hips = (expected[j : j + 2].mean(0) for j in (Joint.LEFT_SHOULDER, Joint.LEFT_HIP))
    torso, jump = (
        math.dist(shoulders, hips),
        math.dist(body.between(Joint.LEFT_SHOULDER), shoulders),
    )
    return jump < _FURTHEST_JUMP * torso and 0.7 < body.torso / torso < 1.4
