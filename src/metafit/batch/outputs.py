"""Where a run writes, and the proof beforehand that none of it lands on an input."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Self

from metafit.batch.names import folded, result_stems
from metafit.batch.pairs import Pair
from metafit.errors import InputError
from metafit.sheets import STAGES

PAIRS_ON_A_SHEET = 24
FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}


@dataclass(frozen=True, slots=True)
class Target:
    """One pair's files."""

    pair: Pair
    picture: Path
    stages: Path | None

    @property
    def files(self) -> list[Path]:
        stages = [self.stages / f"{name}.png" for name in STAGES] if self.stages else []
        return [*stages, self.picture]


@dataclass(frozen=True)
class Outputs:
    """Making one raises InputError if a file would replace an input or another output."""

    targets: Sequence[Target]
    sheets: Sequence[Path]
    failure_list: Path | None
    other_inputs: Sequence[Path] = ()
    """Files besides the photos, and folders whose photos are listed."""

    @classmethod
    def of_one(
        cls,
        pair: Pair,
        picture: Path,
        sheet: Path | None = None,
        stages: Path | None = None,
        other_inputs: Sequence[Path] = (),
    ) -> Self:
        return cls([Target(pair, picture, stages)], _pages(sheet, 1), None, other_inputs)

    @classmethod
    def in_folder(
        cls,
        pairs: Sequence[Pair],
        folder: Path,
        sheet: Path | None = None,
        stages: Path | None = None,
        other_inputs: Sequence[Path] = (),
    ) -> Self:
        targets = [
            Target(pair, folder / f"{stem}.png", stages / stem if stages else None)
            for pair, stem in zip(pairs, result_stems(pairs), strict=True)
        ]
        return cls(
            targets, _pages(sheet, len(pairs)), folder / "metafit-failures.csv", other_inputs
        )

    def __post_init__(self) -> None:
        photos = {path for target in self.targets for path in target.pair if path}
        inputs = {_identity(path): path for path in chain(photos, self.other_inputs)}
        inputs.pop(None, None)

        places: dict[Path, str] = {}
        written: set[str] = set()
        for path in self._files():
            if path.parent not in places:
                if _identity(path.parent) in inputs:  # the next run would take it for a photo
                    raise InputError(f"{path.parent} is an input; write somewhere else")
                places[path.parent] = _place(path.parent)
            if source := inputs.get(_identity(path)):
                raise InputError(f"writing {path} would overwrite the input {source}")
            if path.is_dir():
                raise InputError(f"cannot write {path}: it is a folder")
            if path != self.failure_list and path.suffix.lower() not in FORMATS:
                raise InputError(f"cannot write {path}: end its name with .png, .jpg or .webp")
            place = folded(f"{places[path.parent]}/{path.name}")
            if place in written:
                raise InputError(f"two outputs would share the name {path}")
            written.add(place)

    def _files(self) -> Iterator[Path]:
        for target in self.targets:
            yield from target.files
        yield from self.sheets
        if self.failure_list:
            yield self.failure_list


def _pages(sheet: Path | None, pairs: int) -> list[Path]:
    if sheet is None:
        return []
    later = range(2, math.ceil(pairs / PAIRS_ON_A_SHEET) + 1)
    return [sheet, *(sheet.with_stem(f"{sheet.stem}-{number}") for number in later)]


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for every name of one file, through links and folders that are yet to be made."""
    try:
        status = (path.resolve() if ".." in path.parts else path).stat()
    except (OSError, RuntimeError):
        return None
    return status.st_dev, status.st_ino


def _place(folder: Path) -> str:
    folder = folder.resolve()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"cannot write into {folder}: {nearest} is a file")
    return str(folder)
