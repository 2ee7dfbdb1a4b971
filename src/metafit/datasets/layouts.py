"""Where the field's data sets keep their people, garments and masks."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from metafit.errors import InputError

_SPLITS = ("test", "train")
_FOLDERS = [  # of people, of garments, and those that may hold masks
    *(
        (f"{split}_img", f"{split}_{garments}", [f"{split}_edge"])  # PF-AFN, DM-VTON
        for split in _SPLITS
        for garments in ("clothes", "color")
    ),
    ("image", "cloth", ["cloth-mask", "cloth_mask", "cloth_mask-bytedance"]),  # VITON-HD, CP-, GP-
    ("images", "images", ["masks"]),  # Dress Code
    ("image", "image", ["masks"]),  # PASTA-GAN++
]
_CATEGORIES = ("upper_body", "lower_body", "dresses", "upper", "lower")  # Dress Code's, GP-VTON's


class Layout(NamedTuple):
    """The three folders of a data set."""

    people: Path
    garments: Path
    masks: Path
    is_dataroot: bool = False
    """Whether it was recognised as a data set, and not named folder by folder."""

    @property
    def category(self) -> str:
        """The kind of garment that the data set's folder is named for, or ""."""
        name = self.garments.absolute().parent.name
        return name if self.is_dataroot and name in _CATEGORIES else ""

    @property
    def annotations(self) -> Path | None:
        """The folder with `keypoints/` and `parsing/`, if this is laid out as PASTA-GAN++'s is."""
        root = Path(os.path.normpath(self.people / ".."))
        has_both = (root / "keypoints").is_dir() and (root / "parsing").is_dir()
        return root if has_both and self.people.samefile(self.garments) else None


def named_layout(people: Path, garments: Path, masks: Path | None) -> Layout:
    """Make the layout of `--person`, `--garment` and `--mask`. Each must be a folder."""
    layout = Layout(people, garments, masks or garments)
    for option, folder in zip(("--person", "--garment", "--mask"), layout[:3], strict=True):
        if not folder.is_dir():
            raise InputError(f"with --pairs, {option} takes a folder, which {folder} is not")
    return layout


def layouts_in(dataroot: Path, pairs_file: Path) -> list[Layout]:
    """Find the layouts in `dataroot` or else in its subfolders, such as splits.

    Splits use the same names for different photos, so `test_pairs.txt` keeps to `test`.
    """
    if not dataroot.is_dir():
        raise InputError(f"there is no folder {dataroot}")
    found = layouts_directly_in(dataroot) or [
        layout
        for folder in sorted(dataroot.iterdir())
        if os.access(folder, os.X_OK)
        for layout in layouts_directly_in(folder)
    ]
    if not found:
        raise InputError(
            f"{dataroot} is not a data set: expected test_img/ and test_clothes/, image/ and "
            "cloth/, image/ with keypoints/ and parsing/, or images/; for other folders, give "
            "--person and --garment"
        )
    splits = [split for split in _SPLITS if split in re.findall("[a-z]+", pairs_file.stem.lower())]
    if len(splits) == 1:
        found = [f for f in found if splits[0] in str(f.people.relative_to(dataroot))] or found
    return found[:1] if found[0].people.parent == dataroot else found


def layouts_directly_in(root: Path) -> list[Layout]:
    """Find the layouts whose folders lie directly in `root`."""
    found: dict[str, Layout] = {}
    for people, garments, masks in _FOLDERS:
        if (root / people).is_dir() and (root / garments).is_dir():
            mask = next((name for name in masks if (root / name).is_dir()), masks[0])
            layout = Layout(root / people, root / garments, root / mask, is_dataroot=True)
            if garments != "image" or layout.annotations:
                found.setdefault(people, layout)
    return list(found.values())
