"""Measure a model on real photos in VITON's layout: python -m tools.evaluate DATASET."""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from metafit.models.checkpoint import load_checkpoint
from metafit.models.lite import BUILT_IN
from metafit.models.network import Network
from tools.drawing.canvas import Array
from tools.training import data

TOP_LABELS = (5, 6, 7)
KEPT_LABELS = {"face": (13,), "hair": (2,), "background": (0,)}
PAIRS_PER_SHEET = 24


def read_pairs(path: Path) -> list[list[str]]:
    return [line.split() for line in path.read_text().splitlines()]


def _labels(dataset: Path, person: str) -> Array:
    return np.array(Image.open((dataset / "test_parse" / person).with_suffix(".png")))


@torch.no_grad()
def dress(network: Network, dataset: Path, person: str, garment: str) -> dict[str, Tensor]:
    def read(folder: str, name: str, mode: str) -> list[Array]:
        return [np.array(Image.open(dataset / folder / name).convert(mode))]

    inputs = {
        "person": data.pictures(read("test_img", person, "RGB")),
        "garment": data.pictures(read("test_clothes", garment, "RGB")),
        "mask": data.masks(read("test_edge", garment, "L")).round(),
    }
    return {**inputs, **network(**inputs)}


def overlaps(network: Network, dataset: Path) -> Array:
    """For each person in their own garment, the IoU of the warped mask and the worn top."""
    scores = []
    for person, garment in read_pairs(dataset / "same_pairs.txt"):
        warped = dress(network, dataset, person, garment)["warped_mask"][0, 0].numpy() > 0.5
        worn = np.isin(_labels(dataset, person), TOP_LABELS)
        scores.append((warped & worn).sum() / (warped | worn).sum())
    return np.array(scores)


def _pixels(picture: Tensor) -> Array:
    return ((picture[0].permute(1, 2, 0) + 1) * 127.5).round().clamp(0, 255).byte().numpy()


def cross_dress(network: Network, dataset: Path) -> tuple[list[Array], dict[str, Array]]:
    """Person | garment | result strips, and the mean change in grey levels of what should stay."""
    strips: list[Array] = []
    changes: dict[str, list[float]] = {part: [] for part in KEPT_LABELS}
    for person, garment in read_pairs(dataset / "cross_pairs.txt"):
        result = dress(network, dataset, person, garment)
        before, shown, after = (_pixels(result[name]) for name in ("person", "garment", "tryon"))
        strips.append(np.hstack([before, shown, after]))
        change, labels = np.abs(after.astype(float) - before), _labels(dataset, person)
        for part, wanted in KEPT_LABELS.items():
            region = np.isin(labels, wanted)
            changes[part].append(change[region].mean() if region.any() else np.nan)
    return strips, {part: np.array(values) for part, values in changes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--weights", type=Path, default=BUILT_IN)
    parser.add_argument("--sheets", type=Path, metavar="DIR", help="write contact sheets here")
    arguments = parser.parse_args()
    network = load_checkpoint(arguments.weights).network
    strips, changes = cross_dress(network, arguments.dataset)
    rows = {"warped mask IoU": overlaps(network, arguments.dataset)}
    rows |= {f"change in {part}": values for part, values in changes.items()}
    print(f"{'':22}{'all':>8}{'1st half':>10}{'2nd half':>10}")
    for name, values in rows.items():
        first, second = map(np.nanmean, np.array_split(values, 2))
        print(f"{name:22}{np.nanmean(values):8.3f}{first:10.3f}{second:10.3f}")
    if arguments.sheets:
        arguments.sheets.mkdir(parents=True, exist_ok=True)
        strips += [np.zeros_like(strips[0])] * (-len(strips) % PAIRS_PER_SHEET)
        sheets = np.reshape(strips, (-1, PAIRS_PER_SHEET // 3, 3, *strips[0].shape))
        for number, sheet in enumerate(sheets):
            picture = np.vstack([np.hstack(row) for row in sheet])
            Image.fromarray(picture).save(arguments.sheets / f"cross-{number}.png")


if __name__ == "__main__":
    main()
