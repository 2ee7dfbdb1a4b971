"""Choosing whom to dress from every figure in a photo, and telling a wearer from a garment.

The thresholds were chosen on benchmarks/collages.py, and on VITON's people and garments.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

import cv2
import numpy as np

from metafit.bundle.signature import Size
from metafit.errors import InputError
from metafit.images.affine import Affine
from metafit.pipelines.faults import FAULTS
from metafit.pipelines.tops.filters import disc
from metafit.pipelines.tops.pose import GRID, Body, Joint, Region, Search

_EXPLAINED = 0.8  # of a figure, by a pose's own mask
_SMALL = 0.48  # of the photo's longer side, for the tallest figure
_HIPS_GUESSES = (0.78, 0.58, 0.42)  # down a figure that is seen to the thighs, knees or feet

Figures = tuple[list[Body], list[Region]]
"""The poses in a photo, and the large figures in which none was found."""


def find_customer(search: Search, is_product: Callable[[], bool] = lambda: False) -> Body | None:
    """Find the person to dress, or raise an InputError that tells a shopper what to do.

    If the whole photo shows nobody, `is_product` can spare it the slow search for someone small.
    """
    bodies, unposed = _everyone(search, is_product)
    if not bodies:
        return None
    body, *others = sorted(bodies, key=lambda body: -len(_rows(body.region)))
    if any(_rivals(other.region, body, other.torso) for other in others + _beside(search, body)):
        raise InputError(FAULTS["several_people"], "several_people")
    if _covers_two(search, body) or any(_rivals(figure, body) for figure in unposed):
        raise InputError(FAULTS["person_unclear"], "person_unclear")
    fault = fault_of(body, search.size)
    if fault in ("back_view", "side_view") or not (fault or body.shows_face or body.is_headless):
        # The network takes a phone for the back of a head, and hair for a face. So ask the body.
        shoulders, hips = body.between(Joint.LEFT_SHOULDER), body.between(Joint.LEFT_HIP)
        search.hide([(0, 0), (search.size[1], shoulders[1] - 0.2 * body.torso)])
        again = next(search.by_torso(shoulders, hips), body)
        is_sure = again.presence > 0.97 and hips[1] + 0.1 * body.torso < search.size[0]
        if fault and is_sure and not fault_of(again, search.size):
            return again
        fault = fault or fault_of(again, search.size)
    if fault:
        raise InputError(FAULTS[fault], fault)
    return body


def shows_anyone(search: Search) -> bool:
    """Tell whether a photo that is framed already has a person in it."""
    marked = search.marked() if search.networks.segmenter else np.zeros(GRID, bool)
    # From a head to the lower edge, as in training. A garment has a margin there.
    fills_frame = marked[: GRID[0] // 4].any() and marked[-1].mean() > 0.15
    return bool(fills_frame or _everyone(search)[0])


def refuse_wearer(search: Search) -> None:
    """Raise InputError if a garment's photo shows a person."""
    faces, marked = _first_look(search)
    figure = _largest_piece(marked)
    has_face = any(body.shows_face for body in faces)
    # Guessing at a pose takes nine runs, and the garment reader tells a whole person by itself.
    is_cut_off = figure[1].any() or (search.networks.segmenter and figure[-2].any())
    is_worth_a_look = figure.mean() > 0.05 and is_cut_off
    if has_face or (is_worth_a_look and _pose_in(search, figure, faces)):
        advice = "give a photo of the garment alone, or its mask. Are the two photos swapped?"
        raise InputError(f"it shows a person; {advice}", "garment_is_worn")


def fault_of(body: Body, photo_size: Size) -> str | None:
    """Name the pose's fault in `FAULTS`, if it has one."""
    height, width = photo_size
    shoulders, hips = body.between(Joint.LEFT_SHOULDER), body.between(Joint.LEFT_HIP)
    (left_x, _), (right_x, _) = body.both(Joint.LEFT_SHOULDER)
    waist, slack = shoulders + 0.6 * (hips - shoulders), 0.05 * body.torso
    needed = np.array([*body.both(Joint.LEFT_SHOULDER), waist])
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


def _rivals(figure: Region, body: Body, torso: float = 0) -> bool:
    """Tell whether a figure is half as tall as a body, or reaches lower and so stands nearer.

    With a pose, and so a `torso`, it need only reach as low: the body may be on a poster.
    """
    rows, own = _rows(figure), _rows(body.region)
    is_near = rows.stop > own.stop + (-0.05 if torso else 0.05) * len(own)
    return len(rows) > (0.25 if is_near else 0.5) * len(own) or torso > 0.8 * body.torso


def _covers_two(search: Search, body: Body) -> bool:
    """Tell whether one pose was stretched over two trunks, as of headless people who touch."""
    across, down = search.grid_to_photo.zoom
    top = max(0, int(body.between(Joint.LEFT_SHOULDER)[1] / down))
    rows = body.region[top : top + int(body.torso / down)]
    ends = np.flatnonzero(np.diff(rows.sum(0) > 0.7 * len(rows), prepend=False, append=False))
    return bool(np.sum(np.diff(ends)[::2] * across > 0.35 * body.torso) > 1)


def _beside(search: Search, body: Body) -> list[Body]:
    """Find small people at the foot of a large figure, which blinds the networks to them."""
    box = cv2.boundingRect(body.region.view(np.uint8))
    (left, _), (across, down) = search.grid_to_photo(np.reshape(box, (2, 2)))
    found = []
    for room, outwards in (left, -1), (search.size[1] - left - across, 1):
        if room > down / 3:
            side = max(room, down / 2)
            corner = left + across if outwards > 0 else left - side, search.size[0] - side
            view = Affine.scaling(side, corner)
            if (marked := search.marked(view) & ~body.region).any():
                found += _explained(search, marked, search.by_faces(view))[0]
    return [other for other in found if not _is_on(other, body)]


def _first_look(search: Search) -> tuple[list[Body], Region]:
    """Find the poses that have a face, and mark the figures, in the whole photo."""
    faces = search.by_faces()
    large = [body for body in faces if body.face > 0.9 and body.torso > 0.22 * search.size[0]]
    if large and not search.networks.segmenter:  # Its slow stand-in would mark the same.
        return faces, large[0].region
    marked = search.marked()
    return _without_prints(search, faces, marked), marked


def _everyone(search: Search, is_product: Callable[[], bool] = lambda: False) -> Figures:
    faces, marked = _first_look(search)
    left, _, width, _ = cv2.boundingRect(_largest_piece(marked).view(np.uint8))
    right = GRID[1] - left - width
    if search.networks.segmenter and abs(left - right) > 0.2 * GRID[1]:
        # It favours one person, so the room beside someone off centre gets a look of its own.
        room = Affine.scaling((max(left, right), GRID[0]), (0 if left > right else left + width, 0))
        marked |= search.marked(room.then(search.grid_to_photo))
    bodies, unposed = _explained(search, marked, faces)
    tallest = max((len(_rows(body.region)) for body in bodies), default=0) / GRID[0]
    if tallest * search.size[0] > _SMALL * max(search.size) and not unposed:
        return bodies, unposed
    if not bodies and is_product():
        return bodies, unposed
    for view in search.close_views():
        faces = [body for body in search.by_faces(view) if body.shows_face]
        bodies += _without_prints(search, faces, marked)
        if search.networks.segmenter:
            marked |= search.marked(view)
    return _explained(search, marked, bodies)


def _explained(search: Search, marked: Region, known: list[Body]) -> Figures:
    """Look for a pose in each large piece of `marked`, and add the other poses with a face."""
    bodies, unposed, left = list[Body](), list[Region](), marked
    least = max(100, 0.08 * _largest_piece(marked).sum())
    while (piece := _largest_piece(left)).sum() > least and len(bodies + unposed) < 4:
        if body := _pose_in(search, piece, known):
            bodies.append(body)
        else:
            unposed.append(piece)
        seen = body.region & piece if body else piece  # A pose's mask may spill onto a neighbour.
        left = left & (cv2.dilate(seen.view(np.uint8), disc(4)) == 0)
    for body in known:
        is_face = body.shows_face or not (body.region & marked).any()
        if is_face and not any(_is_on(body, other) for other in bodies):
            bodies.append(body)
    # A pose's mask may give legs to a portrait, where the segmenter sees none.
    return [
        replace(body, region=body.region & marked) if _share(marked, body.region) > 0.5 else body
        for body in bodies
    ], unposed


def _pose_in(search: Search, piece: Region, known: list[Body]) -> Body | None:
    """Pick the known pose that explains a figure, or else guess at one from its outline."""
    left, top, width, height = cv2.boundingRect(piece.view(np.uint8))
    start, (across, down) = search.grid_to_photo([(left + width / 2, top), (width, height)])
    # The networks take a hooded top for a person, but that is squat and lies whole in its photo.
    is_cut_above, is_cut_below = piece[[1, -2]].sum(1) > 0.12 * width  # A hook is thinner.
    has_legs = is_cut_above or is_cut_below or down > 1.5 * across
    for body in known:
        is_believed = body.shows_face or (has_legs and not fault_of(body, search.size))
        if is_believed and _share(body.region, piece) > _EXPLAINED:
            return body

    def merit(body: Body) -> float:
        overlap = _share(body.region & piece, body.region | piece)
        return overlap + 0.1 * body.presence + 0.05 * (not fault_of(body, search.size))

    area, shoulders = piece.sum() * search.grid_to_photo.zoom.prod(), 0.17 if is_cut_above else 0.37
    torsos = (np.array([0, share * down]) for share in _HIPS_GUESSES if has_legs)
    looks = (search.by_torso(start + shoulders * torso, start + torso) for torso in torsos)
    # The first look mostly echoes the guess, and a small body may be imagined on a large figure.
    guesses = [b for each in looks for b in islice(each, 1, None) if area < 3.5 * b.torso**2]
    # The network doubts people with no head, and shirts on hangers.
    guesses = [body for body in guesses if is_cut_above or body.presence > 0.85]
    if guesses and merit(best := max(guesses, key=merit)) > 0.95:
        return best
    return next((b for b in known if b.shows_face and _share(piece, b.region) > 0.2), None)


def _without_prints(search: Search, faces: list[Body], marked: Region) -> list[Body]:
    """Drop each face above which a figure goes on, and hide it, since it misleads later looks."""
    real = []
    for body in faces:
        nose, unit = body.joints[Joint.NOSE], body.torso / 20
        band = Affine.scaling(unit, nose - (8 * unit, 13 * unit))  # higher than most hair
        above = band.then(search.grid_to_photo.inverse()).sample(marked.view(np.uint8), (6, 16))
        if above.mean() < 0.5:  # The fullest hair covered 0.34 of it, and cloth 0.68 or more.
            real.append(body)
        else:
            search.hide([nose - 6 * unit, nose + 6 * unit])
    return real


def _is_on(body: Body, other: Body) -> bool:
    """Tell whether `body` is `other` found again, or a face that is printed on their top."""
    chests = body.between(Joint.LEFT_SHOULDER), other.between(Joint.LEFT_SHOULDER)
    torso = cv2.convexHull(np.vstack([other.both(Joint.LEFT_SHOULDER), other.both(Joint.LEFT_HIP)]))
    is_printed = cv2.pointPolygonTest(torso, body.joints[Joint.NOSE].tolist(), False) > 0
    return is_printed or math.dist(*chests) < 0.35 * other.torso


def _rows(region: Region) -> range:
    _, top, _, height = cv2.boundingRect(region.view(np.uint8))
    return range(top, top + height)


def _share(part: Region, whole: Region) -> float:
    return float(np.count_nonzero(part & whole) / (np.count_nonzero(whole) or 1))


def _largest_piece(region: Region) -> Region:
    _, labels = cv2.connectedComponents(region.view(np.uint8))
    return np.asarray(region & (labels == np.bincount(labels[region], minlength=1).argmax()))
