"""Measure `garment_mask` against a set's own masks, on its photos and on other backdrops.

    python benchmarks/masks.py DATAROOT [--margins] [--worst worst.png]
    python benchmarks/masks.py DATAROOT --time-against OTHER_CHECKOUT/src

DATAROOT holds test_clothes/ and test_edge/. The halves take every other garment, and show how
much a mean owes to chance. A refusal counts as an IoU of 0. `--time-against` takes any folder
of photos, and times this metafit and another in turns, each on one thread.
"""

import argparse
import io
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from scipy import ndimage

import metafit
from metafit.errors import InputError
from metafit.images import garment_mask
from metafit.sheets import sheet

Mask = NDArray[np.bool_]

BACKDROPS = ("original", "white+shadow", "grey", "grey+shadow", "colour+shadow", "graded+shadow")


def restaged(photo: Image.Image, truth: Mask, backdrop: str, seed: int) -> Image.Image:
    """The garment on a random backdrop of that kind, with sensor noise, as a JPEG."""
    if backdrop == "original":
        return photo
    random = np.random.default_rng([seed, BACKDROPS.index(backdrop)])
    kind, _, shadow = backdrop.partition("+")
    grey, colour = np.full(3, random.uniform(90, 240)), random.uniform(30, 250, 3)
    scene = np.ones((*truth.shape, 3)) * {"white": np.full(3, 255.0), "colour": colour}.get(
        kind, grey
    )
    if kind == "graded":
        y, x = np.indices(truth.shape) / len(truth) - random.uniform(0.2, 0.6, (2, 1, 1))
        angle = random.uniform(0, 2 * np.pi)
        ramp = np.hypot(x, y) if random.random() < 0.4 else x * np.cos(angle) + y * np.sin(angle)
        start = colour if random.random() < 0.5 else grey
        end = start * random.uniform(0.6, 0.85) + random.uniform(-20, 20, 3)
        scene = start + (end - start) * ((ramp - ramp.min()) / np.ptp(ramp))[..., None]
    if shadow:
        cast = ndimage.shift(truth * 1.0, (random.uniform(0, 10), random.uniform(-8, 8)), order=1)
        cast = ndimage.gaussian_filter(cast, random.uniform(2, 8)) * random.uniform(0.1, 0.45)
        scene *= 1 - cast[..., None]
    opacity = ndimage.gaussian_filter(truth * 1.0, random.choice([0, 0.5, 0.8]))[..., None]
    scene += (np.asarray(photo) - scene) * opacity
    scene += random.normal(0, random.choice([0, 1.5, 3]), scene.shape)
    file = io.BytesIO()
    Image.fromarray(scene.round().clip(0, 255).astype(np.uint8)).save(
        file, "JPEG", quality=int(random.integers(70, 96))
    )
    return Image.open(file)


def with_margins(photo: Image.Image, truth: Mask, seed: int) -> tuple[Image.Image, Mask]:
    """Off centre, in a frame two to three times as wide and as high."""
    random = np.random.default_rng(seed)
    margins = (random.uniform(0.5, 1, (2, 2)) * np.array(truth.shape)[:, None]).astype(int)
    pixels = np.pad(np.asarray(photo), [*margins, (0, 0)], constant_values=255)
    return Image.fromarray(pixels), np.pad(truth, margins)


def cases(
    dataroot: Path, backdrop: str, margins: bool = False
) -> Iterator[tuple[Image.Image, Mask]]:
    for seed, path in enumerate(sorted((dataroot / "test_clothes").iterdir())):
        truth = np.asarray(Image.open(dataroot / "test_edge" / path.name).convert("L")) >= 128
        photo = Image.open(path).convert("RGB")
        if margins:
            photo, truth = with_margins(photo, truth, seed)
        yield restaged(photo, truth, backdrop, seed), truth


def measure(photo: Image.Image, truth: Mask) -> tuple[float, float, list[Image.Image]]:
    """The IoU, the share of cloth lost, and the photo beside its errors: red missed, cyan extra."""
    try:
        found = np.asarray(garment_mask(photo)) > 0
    except InputError:
        found = np.zeros_like(truth)
    errors = Image.fromarray(np.dstack([truth, found, found]).astype(np.uint8) * 255)
    pictures = [ImageOps.pad(picture, (192, 256)) for picture in (photo, errors)]
    return (
        (found & truth).sum() / (found | truth).sum(),
        (truth & ~found).sum() / truth.sum(),
        pictures,
    )


_TIMER = """
import contextlib, sys, time, cv2
from metafit.errors import InputError
from metafit.images import garment_mask
cv2.setNumThreads(1)
for path in sys.stdin:
    start = time.process_time()
    with contextlib.suppress(InputError):
        garment_mask(path.strip())
    print(time.process_time() - start, flush=True)
"""


def compare_times(photos: list[Path], other: Path) -> None:
    """Print the processor time from a file to its mask. The first photo also loads libraries."""
    times: dict[Path, list[float]] = {Path(metafit.__file__).parents[1]: [], other: []}
    with ExitStack() as stack:
        timers = {
            source: stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-c", _TIMER],
                    env={**os.environ, "PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for source in times
        }
        for photo in photos:
            for source, timer in timers.items():
                print(photo, file=timer.stdin, flush=True)
                times[source].append(1000 * float(timer.stdout.readline()))
    print("| Source | First, ms | Median of the rest | Mean | Slowest |")
    print("|---" * 5 + "|")
    for source, (first, *rest) in times.items():
        figures = first, np.median(rest), np.mean(rest), max(rest)
        print(f"| {source} | {' | '.join(f'{figure:.1f}' for figure in figures)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataroot", type=Path)
    parser.add_argument("--worst", type=Path, help="write each backdrop's five worst cases here")
    parser.add_argument("--margins", action="store_true", help="make each garment small")
    parser.add_argument("--time-against", type=Path, metavar="SRC", help="another metafit's src/")
    options = parser.parse_args()
    if options.time_against:
        clothes = options.dataroot / "test_clothes"
        photos = (clothes if clothes.is_dir() else options.dataroot).rglob("*.jpg")
        compare_times(sorted(photos), options.time_against)
        return

    print("| Backdrop | One half | Other half | All | Lowest | Most lost | Refused |")
    print("|---" * 7 + "|")
    rows = []
    for backdrop in BACKDROPS:
        results = [measure(*case) for case in cases(options.dataroot, backdrop, options.margins)]
        scores, losses = np.array([result[:2] for result in results]).T
        figures = scores[::2].mean(), scores[1::2].mean(), scores.mean(), scores.min(), losses.max()
        cells = backdrop, *(f"{figure:.3f}" for figure in figures), str((scores == 0).sum())
        print(f"| {' | '.join(cells)} |")
        rows.append([picture for index in scores.argsort()[:5] for picture in results[index][2]])
    if options.worst:
        sheet(rows).save(options.worst)


if __name__ == "__main__":
    main()
