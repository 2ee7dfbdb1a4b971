"""Count what `garment_mask` accepts of the home photos, and draw the tops' masks for judging."""

import argparse
from collections import Counter
from pathlib import Path

from PIL import Image, ImageOps

from metafit.errors import InputError
from metafit.images import garment_mask
from metafit.images.garment_reader import Kind
from metafit.sheets import sheet
from tools.garment_reader.dataset import KINDS, is_held_out

_COLUMNS = 12


def measure(data: Path, split: str, pictures: Path | None) -> None:
    paths = sorted(data.glob(f"{split}/*/*.jpg"))
    outcomes: dict[Kind, Counter[str]] = {kind: Counter() for kind in KINDS.values()}
    tops = []
    for path in filter(is_held_out, paths) if split == "train" else paths:
        kind = KINDS[path.parent.name]
        try:
            mask = garment_mask(path)
        except InputError as error:
            outcomes[kind][error.code] += 1
            continue
        outcomes[kind]["accepted"] += 1
        if kind == Kind.TOP:
            photo = Image.open(path).convert("RGB")
            tinted = Image.blend(photo, Image.new("RGB", photo.size, "magenta"), 0.6)
            tops.append(ImageOps.pad(Image.composite(photo, tinted, mask), (144, 192)))
    for kind, counts in outcomes.items():
        print(f"{kind.name.lower()}, {counts.total()} photos: {dict(counts.most_common())}")
    if pictures:
        sheet([tops[i : i + _COLUMNS] for i in range(0, len(tops), _COLUMNS)]).save(pictures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("split", help="test, validation, or train for its held-out photos")
    parser.add_argument("--pictures", type=Path, help="write the accepted tops here")
    measure(**vars(parser.parse_args()))
