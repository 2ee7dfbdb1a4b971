"""People in their own garments, whose photos are the right answer, and those photos' labels."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from metafit.bundle.signature import Size
from metafit.datasets.folders import Finder, folded
from metafit.datasets.pairs import Pair
from metafit.errors import InputError
from metafit.images.decode import Decoded, decode
from metafit.images.sources import blaming

_NUMBERED = re.compile(r"\d{5,}_\d+")  # as in VITON, VITON-HD and Dress Code
_LIP_TOP = (5, 6, 7)  # upper clothes, dress and coat
_TOP_LABELS: dict[str, dict[str, tuple[int, ...]]] = {
    "test_img": {"test_parse": _LIP_TOP, "test_label": (4,)},
    "train_img": {"train_parse": _LIP_TOP, "train_label": (4,)},
    "image": {"image-parse-v3": _LIP_TOP, "image-parse": _LIP_TOP},
    "images": {"label_maps": (4,)},
}
"""For a folder of people: the folders of labels that may be beside it, and the top's numbers."""
_LABEL_DETAIL = 1024


def is_named_alike(pair: Pair) -> bool:
    """Tell whether the garment is named as data sets name the one that the person wears."""
    return folded(pair.garment.stem) in _own_stems(pair.person)


def not_their_own(pairs: Sequence[Pair]) -> dict[Pair, str]:
    """Find the pairs whose names show that the person wears something else, and say how."""
    find, reasons = Finder(), {}
    garments = Counter(key[:2] for key in {(p.person, p.mode, p.garment) for p in pairs})
    for pair in pairs:
        if is_named_alike(pair):
            continue
        person, garment = pair.person, pair.garment
        # Where both kinds share a folder, the person's photo is no garment of that name.
        stems = _own_stems(person) - {folded(person.stem) * (person.parent == garment.parent)}
        if any(find.has_stem(garment.parent, stem) for stem in stems) or all(
            _NUMBERED.fullmatch(path.stem) for path in (person, garment)
        ):
            reasons[pair] = f"by their names, {person.name} does not wear {garment.name}"
        elif garments[person, pair.mode] > 1:
            reasons[pair] = f"{person.name} is listed with several garments, and wears only one"
    return reasons


def worn_top(person: Path) -> Image.Image | None:
    """Read the mask of the top that a person wears from the data set's labels, if it has them."""
    folder = person.absolute().parent
    for name, numbers in _TOP_LABELS.get(folder.name, {}).items():
        stem = re.sub("_0$", "_4", person.stem) if name == "label_maps" else person.stem
        if (file := folder.with_name(name) / f"{stem}.png").exists():
            size = decode(person, 1, lambda photo: photo.size)
            with blaming("labels", file):
                return decode(file, _LABEL_DETAIL, partial(_mask_of, numbers, size))
    return None


def _own_stems(person: Path) -> set[str]:
    return {folded(person.stem), re.sub("_0$", "_1", folded(person.stem))}


def _mask_of(numbers: Sequence[int], photo: Size, labels: Decoded) -> Image.Image:
    if not math.isclose(*np.divide(labels.size, photo), rel_tol=0.02):
        raise InputError("they are {}x{}, and the photo is {}x{}".format(*labels.size, *photo))
    if labels.image.mode not in ("L", "P"):
        raise InputError("they are colours, and not a number for each pixel")
    if not (worn := np.isin(np.asarray(labels.image), numbers)).any():
        raise InputError(f"no pixel has a top's number ({', '.join(map(str, numbers))})")
    return labels.upright(Image.fromarray(worn * np.uint8(255)))
