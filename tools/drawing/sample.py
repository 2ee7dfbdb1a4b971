"""One training example: a figure in one top, another top, and the right answer."""

from dataclasses import dataclass

import numpy as np

from tools.drawing.canvas import COLUMNS, ROWS, Array, blur, to_bytes
from tools.drawing.cut import random_cut, random_sleeve
from tools.drawing.figure import Figure
from tools.drawing.garment import Garment
from tools.drawing.photo import Camera


@dataclass(frozen=True)
class Sample:
    """Pictures and masks are uint8. See `Rendering` for the meaning of the masks."""

    person: Array
    garment: Array
    mask: Array
    target: Array
    flow: Array  # from each pixel of `target` to its place in `garment`, as (x, y) in pixels
    worn: Array
    torso: Array
    uncovered: Array


def draw_sample(*seed: int) -> Sample:
    rng = np.random.default_rng(seed)
    figure = Figure(rng)
    new = Garment(rng, random_cut(rng, random_sleeve(rng)))
    likeness = rng.random()
    if likeness < 0.3:
        old = Garment(rng, new.cut)
    else:
        sleeve = new.cut.sleeve * rng.uniform(0.8, 1.1) if likeness < 0.5 else random_sleeve(rng)
        old = Garment(rng, random_cut(rng, sleeve))
    before, after = figure.wearing(old), figure.wearing(new)
    product, coverage = new.product_shot(rng)
    camera = Camera(rng, may_pad=True)
    return Sample(
        person=camera(before.picture),
        garment=Camera(rng)(product),
        # Masks in the wild are a little too tight or, leaving a pale fringe, too wide.
        mask=(blur(coverage, 1) > rng.uniform(0.2, 0.7)) * np.uint8(255),
        target=camera(after.picture),
        flow=after.source - np.dstack([COLUMNS, ROWS]),
        worn=to_bytes(after.worn * camera.inside),
        torso=to_bytes(after.torso * camera.inside),
        uncovered=to_bytes(np.maximum(after.uncovered, 1 - camera.inside)),
    )
