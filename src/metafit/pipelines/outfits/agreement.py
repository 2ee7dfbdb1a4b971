"""The check that a user's joints and labels show the same person, in Graphonomy's numbering."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from metafit.errors import InputError
from metafit.images.decode import Pixels
from metafit.pipelines.annotations.skeletons import Joints

_LABELS_AT_JOINTS = {
    (0, 14, 15): {4, 13},  # nose and eyes
    (1,): {2, 5, 6, 7, 10, 11, 13},  # neck
    (2, 5): {2, 5, 6, 7, 10, 11, 14, 15},  # shoulders
    (3, 4, 6, 7): {3, 5, 6, 7, 14, 15},  # elbows and wrists
    (8, 11): {5, 6, 7, 9, 10, 12, 16, 17},  # hips
    (9, 10, 12, 13): {6, 7, 8, 9, 12, 16, 17, 18, 19},  # knees and ankles
}
_ATR_AS_OURS = np.array([0, 1, 2, 4, 5, 12, 9, 6, 9, 18, 19, 13, 16, 17, 14, 15, 0, 11, 0, 0])
_SLACK = 0.02  # of the labelled figure's height
_MOST_ASTRAY = 0.2  # of the joints; a bag or a pocket may hide some


def require_agreement(joints: Joints, labels: Pixels) -> None:
    """Raise InputError unless most joints lie on their own part of the body."""
    hits, as_atr = (_hits(joints, labels, each) for each in (np.arange(20), _ATR_AS_OURS))
    may_be_atr = 6 < labels.max() <= 17  # Pascal's parts end at 6
    if may_be_atr and sum(as_atr) > sum(hits) and np.mean(as_atr) >= 1 - _MOST_ASTRAY:
        cause = "its labels seem to be in ATR's numbering; give CIHP's or LIP's, whose face is 13"
    elif hits.count(False) > _MOST_ASTRAY * len(hits):
        cause = (
            f"its joints do not fit its labels: {hits.count(False)} of {len(hits)} miss their part "
            "of the body; make both from this photo, at its size, with CIHP's numbering"
        )
    else:
        return
    raise InputError(cause, "bad_annotations")


def _hits(joints: Joints, labels: Pixels, meaning: NDArray[np.int_]) -> list[bool]:
    """Tell for each joint whether it is on its part. A part that is labelled nowhere is skipped."""
    present = set(meaning[np.flatnonzero(Image.fromarray(labels).histogram())])
    slack, hits = 1 + _SLACK * np.count_nonzero(labels.any(1)), []
    for numbers, expected in _LABELS_AT_JOINTS.items():
        for x, y, confidence in joints[list(numbers)]:
            if confidence >= 0.1 and expected & present:
                top, bottom, left, right = np.add.outer([y, x], [-slack, slack]).clip(0).flat
                near = labels[int(top) : int(bottom), int(left) : int(right)]
                hits.append(not expected.isdisjoint(meaning[np.unique(near)]))
    return hits
