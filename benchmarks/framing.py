"""How well `fit="auto"` frames a person, as the overlap of the warped mask with the worn top.

    python -m benchmarks.framing BUNDLE VITON_DIR

Each person wears their own garment: as distributed, then pasted at a random scale into a larger
frame, then also cut off at the chin.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from metafit import TryOn
from metafit.bundle.measures import mask_iou
from metafit.datasets.pairs import dataroot_pairs
from metafit.errors import InputError

WORN_TOP, FACE = (5, 6, 7), 13


def pasted(person, labels, rng):
    scale, margins = rng.uniform(1.2, 4), rng.integers(0, 400, 4).tolist()
    person = cv2.resize(person, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
    labels = cv2.resize(labels, person.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    backdrop = np.median(person[0], axis=0).tolist()
    return (
        cv2.copyMakeBorder(person, *margins, cv2.BORDER_CONSTANT, value=backdrop),
        cv2.copyMakeBorder(labels, *margins, cv2.BORDER_CONSTANT, value=0),
    )


def cut_at_the_chin(person, labels):
    """A twentieth of the face is left."""
    rows = np.flatnonzero((labels == FACE).any(1))
    top = round(0.05 * rows[0] + 0.95 * rows[-1]) if len(rows) else 0
    return person[top:], labels[top:]


def overlap(model, person, labels, garment):
    try:
        trace = model.trace(person, garment)
    except InputError:
        return np.nan
    left, top, width, height = trace.frame
    worn = Image.fromarray(np.isin(labels, WORN_TOP)).crop((left, top, left + width, top + height))
    return mask_iou(cv2.resize(trace.warped_mask[0], (width, height)), np.asarray(worn))


def overlaps(model, viton, count=None):
    """A row for each person, and a column for each way of showing them; NaN where refused."""
    rng, rows = np.random.default_rng(0), []
    for pair in dataroot_pairs(viton, viton / "same_pairs.txt")[:count]:
        labels = np.asarray(Image.open(viton / "test_parse" / f"{pair.person.stem}.png"))
        own = np.asarray(Image.open(pair.person).convert("RGB")), labels
        garment, larger = model.encode_garment(pair.garment, pair.mask), pasted(*own, rng)
        rows.append([overlap(model, *x, garment) for x in (own, larger, cut_at_the_chin(*larger))])
    return np.array(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("bundle", type=Path)
    parser.add_argument("viton", type=Path)
    parser.add_argument("--count", type=int)
    args = parser.parse_args()
    with TryOn.load(args.bundle, threads=1) as model:
        table = overlaps(model, args.viton, args.count)
    for name, column in zip(("as distributed", "pasted", "cut at the chin"), table.T, strict=True):
        print(f"{name:<16} {np.nanmean(column):.3f}, {np.isnan(column).sum()} refused")


if __name__ == "__main__":
    main()
