"""From OpenPose's heatmaps and fields to people, and from those to its JSON and to a drawing."""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from metafit.bundle.signature import Size
from metafit.images.decode import Pixels

Joints = NDArray[np.float64]
"""18 rows of x, y and confidence, or such a table for each person. A missing joint is all zero."""

JOINTS = 18
NECK = 1
# fmt: off
LIMBS = (
    (1, 2), (1, 5), (2, 3), (3, 4), (5, 6), (6, 7), (1, 8), (8, 9), (9, 10), (1, 11), (11, 12),
    (12, 13), (1, 0), (0, 14), (14, 16), (0, 15), (15, 17), (2, 16), (5, 17),
)
# fmt: on
_FIELD_OF_LIMB = (12, 20, 14, 16, 22, 24, 0, 2, 4, 6, 8, 10, 28, 30, 34, 32, 36, 18, 26)
_LIMBS_THAT_START_PEOPLE = 17
_COLOURS = "300 310 320 330 230 130 030 031 032 033 023 013 003 103 203 303 302 301 300"
_STRIDE = 8
_MOST_PEAKS = 256  # of one joint; linking takes the square of their number
_CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


@dataclass
class _Skeleton:
    peaks: NDArray[np.int_]
    """For each joint, its peak's number or -1."""
    count: int
    total: float


def decode(heatmaps: NDArray[Any], fields: NDArray[Any], size: Size) -> Joints:
    """Find the people in a photo of this size, the surest first."""
    peaks, people = assemble(heatmaps, fields, size)
    numbers = [person.peaks for person in sorted(people, key=lambda person: -person.total)]
    return np.vstack([peaks, np.zeros(3)]).take(np.array(numbers, int).reshape(-1, JOINTS), 0)


def assemble(
    heatmaps: NDArray[Any], fields: NDArray[Any], size: Size
) -> tuple[NDArray[np.float64], list[_Skeleton]]:
    """Find all peaks, as x, y and score, and group them into people."""
    enlarging = _enlarging(*heatmaps.shape[1:], *size)
    found = [enlarging.peaks(heatmap) for heatmap in heatmaps[:JOINTS]]
    peaks, firsts = np.concatenate(found), np.cumsum([0, *map(len, found)])
    people: list[_Skeleton] = []
    for limb, ((start, end), channel) in enumerate(zip(LIMBS, _FIELD_OF_LIMB, strict=True)):
        for a, b, score in _links(found[start], found[end], fields[channel:][:2], enlarging):
            _join(people, limb, firsts[start] + a, firsts[end] + b, score, peaks[:, 2])
    return peaks, [p for p in people if p.count >= 4 and p.total / p.count >= 0.4]


@dataclass(frozen=True)
class _Enlarging:
    """Enlarging and blurring a map are linear, so each is one small matrix for each axis."""

    down: NDArray[Any]
    across: NDArray[Any]
    blurred_down: NDArray[Any]
    blurred_across: NDArray[Any]

    def at(self, maps: NDArray[Any], x: NDArray[Any], y: NDArray[Any]) -> NDArray[Any]:
        return np.asarray((self.down[y] @ maps * self.across[x]).sum(-1))

    def peaks(self, heatmap: NDArray[Any]) -> NDArray[np.float64]:
        blurred = self.blurred_down @ heatmap @ self.blurred_across.T
        highest = (blurred > 0.1) & (blurred >= cv2.dilate(blurred, _CROSS))
        # Two neighbours that tie are one joint, and would make two people.
        highest[1:] &= ~highest[:-1]
        highest[:, 1:] &= ~highest[:, :-1]
        places = np.flatnonzero(highest)
        places = np.sort(places[np.argsort(-blurred.flat[places])[:_MOST_PEAKS]])
        y, x = np.divmod(places, blurred.shape[1])
        return np.column_stack([x, y, self.at(heatmap, x, y)])


@lru_cache(4)
def _enlarging(rows: int, columns: int, height: int, width: int) -> _Enlarging:
    unpadded = _STRIDE * rows, round(width * (_STRIDE * rows / height))
    plain = [
        _cubic(middle, side) @ _cubic(cells, _STRIDE * cells)[:middle]
        for cells, middle, side in zip((rows, columns), unpadded, (height, width), strict=True)
    ]
    blurred = (cv2.GaussianBlur(m, (1, 25), 3, borderType=cv2.BORDER_REFLECT) for m in plain)
    return _Enlarging(*plain, *blurred)


def _cubic(old: int, new: int) -> NDArray[Any]:
    return cv2.resize(np.eye(old), (old, new), interpolation=cv2.INTER_CUBIC)


def _links(
    starts: NDArray[Any], ends: NDArray[Any], field: NDArray[Any], enlarging: _Enlarging
) -> list[tuple[int, int, float]]:
    """Match two joints' peaks greedily by their limb's field, using each peak once."""
    a, b = np.indices((len(starts), len(ends))).reshape(2, -1)
    steps = ends[b, :2] - starts[a, :2]
    lengths = np.maximum(np.hypot(*steps.T), 0.001)
    shares = np.arange(10)[:, None, None] / 9
    x, y = np.rint(starts[a, :2] + shares * steps).astype(int).reshape(-1, 2).T
    along = (enlarging.at(field, x, y).reshape(2, 10, len(a)) * (steps.T / lengths)[:, None]).sum(0)
    scores = along.mean(0) + np.minimum(0, len(enlarging.down) / (2 * lengths) - 1)
    qualified = np.flatnonzero(((along > 0.05).sum(0) >= 9) & (scores > 0))
    kept: dict[int, tuple[int, int, float]] = {}
    taken = set()
    for pair in qualified[np.argsort(-scores[qualified], kind="stable")]:
        if a[pair] not in kept and b[pair] not in taken:
            kept[a[pair]] = a[pair], b[pair], scores[pair]
            taken.add(b[pair])
    return list(kept.values())


def _join(
    people: list[_Skeleton], limb: int, a: int, b: int, link: float, scores: NDArray[Any]
) -> None:
    start, end = LIMBS[limb]
    matches = [at for at, p in enumerate(people) if p.peaks[start] == a or p.peaks[end] == b]
    if not matches:
        if limb < _LIMBS_THAT_START_PEOPLE:
            people.append(_Skeleton(np.full(JOINTS, -1), 2, scores[a] + scores[b] + link))
            people[-1].peaks[[start, end]] = a, b
        return
    first, last = people[matches[0]], people[matches[-1]]
    if first is not last and not ((first.peaks >= 0) & (last.peaks >= 0)).any():
        first.peaks = np.maximum(first.peaks, last.peaks)
        first.count += last.count
        first.total += last.total + link
        del people[matches[-1]]
    elif first is not last or first.peaks[end] != b:
        first.peaks[end] = b
        first.count += 1
        first.total += scores[b] + link


def keypoints_json(people: Joints) -> bytes:
    """Write people's joints as the original OpenPose's JSON."""
    absent = ["face_keypoints_2d", "hand_left_keypoints_2d", "hand_right_keypoints_2d"]
    absent += [f"{part}_keypoints_3d" for part in ("pose", "face", "hand_left", "hand_right")]
    listed: list[dict[str, Any]] = [
        {"person_id": [-1], "pose_keypoints_2d": joints.round(6).ravel().tolist()}
        | {name: [] for name in absent}
        for joints in people
    ]
    return json.dumps({"version": 1.3, "people": listed}).encode()


def draw_limbs(canvas: Pixels, joints: Joints, thickness: int = 5) -> None:
    places = joints[:, :2].astype(int).tolist()
    for limb, (start, end) in enumerate(LIMBS):
        if joints[[start, end], 2].min() >= 0.05:
            cv2.line(canvas, places[start], places[end], _colour(limb), thickness)


def draw_joints(canvas: Pixels, joints: Joints, radius: int = 5) -> None:
    disc = np.argwhere(np.hypot(*np.ogrid[-radius:radius, -radius:radius]) < radius) - radius
    for joint in np.flatnonzero(joints[:, 2] >= 0.05):
        places = disc + joints[joint, 1::-1].astype(int)
        inside = places[((places >= 0) & (places < canvas.shape[:2])).all(1)]
        canvas[tuple(inside.T)] = _colour(int(joint))


def _colour(number: int) -> list[int]:
    return [85 * int(level) for level in _COLOURS.split()[number]]
