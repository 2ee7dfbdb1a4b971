"""Whether a silhouette is a person's, as when the two photos of a pair are swapped."""

import numpy as np

from metafit.images.backdrop import Floats, Region, length


def is_a_person(pixels: Floats, figure: Region) -> bool:
    """Three of four signs, since a hood, tan cloth, a yoke or a tight crop each gives one."""
    rows = figure.any(axis=1)
    pixels, body = pixels[rows], figure[rows]
    tenth = max(1, len(body) // 10)
    head, chest = slice(tenth // 2, 2 * tenth), slice(3 * tenth, 6 * tenth)
    widths = body.sum(axis=1)
    spans = body.shape[1] - body.argmax(axis=1) - body[:, ::-1].argmax(axis=1)
    head_width = np.median(widths[head]) / spans.max()
    if head_width < 0.2 or np.median(widths[head] / spans[head]) < 0.8:  # a hook, or straps
        return False

    face, cloth = pixels[head][body[head]], pixels[chest][body[chest]]
    red, green, blue = face.T
    skin = (red > 1.12 * green) & (red < 1.9 * green) & (green > blue) & (red > 50)
    unlike_the_cloth = length(np.median(face, axis=0) - np.median(cloth, axis=0)) > 20
    cut_off = figure[-2].sum() > 0.3 * widths.max()
    return bool(sum([head_width < 0.65, skin.mean() > 0.2, unlike_the_cloth, cut_off]) >= 3)
