"""Finding one person in a video, and finding them again in its later frames."""

import math

import numpy as np

from metafit.errors import InputError
from metafit.images.affine import Affine, Vector
from metafit.images.decode import Pixels
from metafit.pipelines.faults import FAULTS
from metafit.pipelines.tops.customer import fault_of, find_customer
from metafit.pipelines.tops.pose import Body, Joint, PoseNetworks, Search

_NOBODY = "nobody is in view; face the camera, and show your chin, shoulders and hips", "no_person"
_BETWEEN_SEARCHES, _BETWEEN_CLOSE_SEARCHES = 0.24, 2  # seconds
_FURTHEST_JUMP = 0.4  # torsos, from where the shoulders were expected
_FRAMES_PLAY = 0.04  # of the frame's height; the landmarks' own noise is about half of this


class Follower:
    """Looks for the person where they are expected, and searches only if they are not there."""

    def __init__(self, networks: PoseNetworks) -> None:
        self._networks = networks
        self._next_search = self._next_close_search = -math.inf
        self._refusal, self._has_turned = _NOBODY, False

    def find(self, frame: Pixels, seconds: float, expected: Vector | None) -> Body:
        """Find the person whose joints are `expected`, or anyone; or raise InputError."""
        search = Search(self._networks, frame)
        body = None if expected is None else self._followed(search, expected)
        if body is None and seconds >= self._next_search:
            body = self._searched(search, seconds)
        if body is None or not (expected is None or _is_near(body, expected)):
            raise InputError(*self._refusal, "person")
        self._next_search = self._next_close_search = -math.inf
        self._has_turned = False
        return body

    def _followed(self, search: Search, expected: Vector) -> Body | None:
        body = search.by_crop(*expected[Joint.CROP : Joint.CROP + 2])
        if body.presence < 0.5 or not _is_near(body, expected):
            self._refusal = _NOBODY
        elif fault := fault_of(body, search.size):
            self._refusal = FAULTS[fault], fault
            self._has_turned |= fault in ("side_view", "back_view")
        elif not self._has_turned:  # The landmarks alone may take a back for a front.
            return body
        return None

    def _searched(self, search: Search, seconds: float) -> Body | None:
        self._next_search, self._refusal = seconds + _BETWEEN_SEARCHES, _NOBODY
        # Making sure that a room is empty takes a dozen runs, so mostly a glance has to do.
        if seconds < self._next_close_search and not _glimpses_anyone(search):
            return None
        self._next_close_search = seconds + _BETWEEN_CLOSE_SEARCHES
        try:
            return find_customer(search)
        except InputError as error:
            self._refusal = str(error), error.code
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
