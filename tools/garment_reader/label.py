"""Give training photos without a label the packaged network's mask, where it has no doubt."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

from metafit.images.garment_reader import Kind, read_cloth
from tools.garment_reader.dataset import KINDS, is_held_out, label_of

_MOST_DOUBT = 0.012


def label(data: Path) -> None:
    (data / "labels").mkdir(exist_ok=True)
    for path in sorted(data.glob("train/*/*.jpg")):
        if is_held_out(path) or label_of(path).exists():
            continue
        with Image.open(path) as photo:
            reading = read_cloth(np.asarray(photo.convert("RGB")))
        kind = KINDS[path.parent.name]
        agreed = reading.kind == kind or (reading.kind, kind) == (Kind.TOP, Kind.DRESS)
        if agreed and reading.doubt < _MOST_DOUBT:
            mask = reading.mask.resize(photo.size, Image.Resampling.BILINEAR)
            mask.convert("1", dither=Image.Dither.NONE).save(label_of(path))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds train/")
    label(**vars(parser.parse_args()))
