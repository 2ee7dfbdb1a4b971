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
from metafit.pipelines.tops.person import framed, usual_frame
from metafit.pipelines.tops.pose import Body, Floats, Joint, PoseNetworks, Search

_NOBODY = "nobody is in view; face the camera, and show your chin, shoulders and hips", "no_person"
_HIDDEN = FAULTS["person_unclear"], "person_unclear"
CROWDED = ("several_people", "person_unclear")
_BETWEEN_SEARCHES, _BETWEEN_FULL_SEARCHES, _LONGEST_WAIT = 0.24, 2, 1.5  # seconds
_SMALLEST_CUT = 0.05  # of the picture; a cut may change only the person
_SMALL = (96, 72)  # a frame that is large enough for a thumbnail
_FURTHEST_JUMP = 0.4  # torsos, from where the shoulders were expected
_FRAMES_PLAY = 0.04  # of the frame's height; the landmarks' own noise is about half of this


class Expected(NamedTuple):
    """Where the person should be in a frame, by their motion since the last keyframe."""

    joints: Vector
    framed: Pixels


class Follower:
    """Looks for the person where they are expected, and searches only when that is in doubt.

    The landmarks alone may take a back for a front, so after a turn a search must agree with them.
    Both go with whoever passes in front. So unless the video cuts, only someone in the same clothes
    will do, until the customer has been gone for a while.
    """

    def __init__(self, networks: PoseNetworks) -> None:
        self._networks, self._refusal, self._is_trusted = networks, _NOBODY, True
        self._looks: Looks | None = None
        self._last_joints: Vector | None = None
        self._searched_at = self._fully_searched_at = self._seen_at = -math.inf
        self._searched_in_vain: Floats | None = None  # a thumbnail of that frame
        self._thumbnail, self._motion = thumbnail(np.zeros((1, 1, 3), np.uint8), 32), 0.0

    def watch(self, frame: Pixels) -> bool:
        """Look at every frame, and tell whether the video cuts there: whether change is sudden."""
        now = thumbnail(frame, 32)
        motion = changed_share(self._thumbnail, now)
        is_cut = bool(motion > np.clip(3 * self._motion, _SMALLEST_CUT, 0.5))
        self._thumbnail, self._motion = now, motion
        if is_cut:
            self._seen_at = -math.inf
        return is_cut

    def find(self, frame: Pixels, seconds: float, expected: Expected | None) -> Body:
        """Find the customer in the frame last watched, or raise InputError."""
        search, body = Search(self._networks, frame), None
        looks = self._looks if self._is_trusted else None
        if expected and looks and not looks.recognises(frame, expected.framed, seconds):
            self._is_trusted, self._refusal = False, _HIDDEN
        if expected is not None and self._is_trusted:
            body = self._followed(search, expected.joints)
        if body is None and self._is_worth_a_search(seconds, expected is not None):
            body = self._searched(search, frame, seconds, expected)
        if body is None:
            raise InputError(*self._refusal, "person")
        if not self._is_awaited(seconds):
            self._looks = Looks(frame, _small_frame(frame, body), seconds)
        self._searched_in_vain, self._seen_at = None, seconds
        self._last_joints = body.joints.astype(np.float64)
        return body

    def _is_awaited(self, seconds: float) -> bool:
        """Tell whether the customer was seen lately, and since the last cut."""
        return seconds < self._seen_at + _LONGEST_WAIT

    def _followed(self, search: Search, expected: Vector) -> Body | None:
        body = search.by_crop(*expected[Joint.CROP : Joint.CROP + 2])
        if body.presence < 0.5 or not _is_near(body, expected):
            self._refusal = _NOBODY
        elif fault := fault_of(body, search.size):
            self._refusal = FAULTS[fault], fault
            if fault in ("side_view", "back_view"):
                self._is_trusted, self._last_joints = False, None
        else:
            return body
        return None

    def _is_worth_a_search(self, seconds: float, is_expected: bool) -> bool:
        waited, last = seconds - self._searched_at, self._searched_in_vain
        if last is None or waited >= _BETWEEN_FULL_SEARCHES:
            return True
        if waited < _BETWEEN_SEARCHES:
            return False
        return is_expected or changed_share(last, self._thumbnail) > 0

    def _searched(
        self, search: Search, frame: Pixels, seconds: float, expected: Expected | None
    ) -> Body | None:
        body, refusal = self._anyone(search, seconds)
        is_crowded = refusal[1] in CROWDED
        if is_crowded and self._last_joints is not None:  # They may still be where they were.
            body = self._followed(search, self._last_joints)
        if body and (expected is None or _is_near(body, expected.joints)):
            awaited = self._looks if is_crowded or self._is_awaited(seconds) else None
            if not awaited or awaited.recognises(frame, _small_frame(frame, body), seconds):
                self._is_trusted = True
                return body
            refusal = refusal if is_crowded else _HIDDEN
        if expected is None or (not self._is_trusted and refusal is not _NOBODY):
            self._refusal = refusal
        self._searched_in_vain = self._thumbnail
        return None

    def _anyone(self, search: Search, seconds: float) -> tuple[Body | None, tuple[str, str]]:
        """Find the customer, or give the message and the code for there being none."""
        self._searched_at = seconds
        # Making sure that a room is empty takes a dozen runs, so mostly a glance has to do.
        is_time = seconds >= self._fully_searched_at + _BETWEEN_FULL_SEARCHES
        if not (is_time or self._searched_in_vain is None or _glimpses_anyone(search)):
            return None, _NOBODY
        self._fully_searched_at = seconds
        try:
            return find_customer(search), _NOBODY
        except InputError as error:
            return None, (str(error), error.code)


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


def _small_frame(frame: Pixels, body: Body) -> Pixels:
    return framed(frame, usual_frame(body, _SMALL), _SMALL)


def _glimpses_anyone(search: Search) -> bool:
    return bool(search.marked().mean() > 0.02 if search.networks.segmenter else search.by_faces())


def _is_near(body: Body, expected: Vector) -> bool:
    shoulders, hips = (expected[j : j + 2].mean(0) for j in (Joint.LEFT_SHOULDER, Joint.LEFT_HIP))
    torso, jump = (
        math.dist(shoulders, hips),
        math.dist(body.between(Joint.LEFT_SHOULDER), shoulders),
    )
    return jump < _FURTHEST_JUMP * torso and 0.7 < body.torso / torso < 1.4
