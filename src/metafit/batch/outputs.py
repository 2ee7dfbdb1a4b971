"""Where a run writes, and the proof beforehand that none of it lands on an input."""

import math
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

from metafit.batch.names import PlainNames, untagged
from metafit.batch.stamps import FORMATS
from metafit.datasets.folders import folded
from metafit.datasets.pairs import Pairs
from metafit.errors import InputError
from metafit.progress import printable, progress
from metafit.sheets import STAGES

PAIRS_ON_A_SHEET = 24


@dataclass(frozen=True)
class Outputs:
    """Making one raises InputError if a file would replace an input or another output."""

    pairs: Pairs
    output: Path
    """The folder of results or, if `single`, the one picture."""
    sheet: Path | None = None
    stages: Path | None = None
    other_inputs: Sequence[Path] = ()
    """Files besides the photos, and folders whose photos are listed."""
    single: bool = False
    suffix: str = ".png"
    """Of a folder's results."""
    stage_names: Sequence[str] = STAGES

    @cached_property
    def names(self) -> PlainNames:
        return PlainNames(self.pairs)

    @property
    def failure_list(self) -> Path:
        return self.output / "metafit-failures.csv"

    def page(self, number: int) -> Path:
        assert self.sheet
        return self.sheet.with_stem(f"{self.sheet.stem}-{number}") if number > 1 else self.sheet

    def stage_files(self, folder: Path | None) -> tuple[Path, ...]:
        return tuple(folder / f"{name}.png" for name in self.stage_names) if folder else ()

    def is_page(self, path: Path) -> bool:
        """Whether it is of this run's sheet, under any number."""
        return self.sheet is not None and self._page_number(path) > 0

    def is_input(self, path: Path) -> bool:
        return _identity(path) in self._inputs

    def __post_init__(self) -> None:
        if self.single:
            stages = self.stage_files(self.stages)
            files, folders = [self.output, *stages], [self.output.parent, self.stages]
        else:
            files, folders = [self.failure_list], [self.output, self.stages]
        for folder in (*folders, self.sheet and self.sheet.parent):
            if folder:
                self._check_folder(folder)

        places = [folded(str(path.parent.resolve() / path.name)) for path in files]
        for path in files:
            if places.count(places[files.index(path)]) > 1 or self._is_written_page(path):
                raise InputError(f"two outputs would share the name {path}")
        if self.sheet and not self.single and self._is_result(self.sheet):
            raise InputError(f"two outputs would share the name {self.sheet}")
        for path in filter(None, (self.output if self.single else None, self.sheet)):
            if path.suffix.lower() not in FORMATS and not path.is_dir():
                raise InputError(f"cannot write {path}: end its name with .png, .jpg or .webp")
        for path in progress(chain(files, self._in_the_way()), "looking at the output folder"):
            if source := self._inputs.get(_identity(path)):
                raise InputError(printable(f"writing {path} would overwrite the input {source}"))
            if path.is_dir():
                raise InputError(printable(f"cannot write {path}: it is a folder"))

    @cached_property
    def _inputs(self) -> dict[tuple[int, int] | None, Path]:
        inputs = {_identity(path): path for path in chain(self.pairs.photos, self.other_inputs)}
        inputs.pop(None, None)
        return inputs

    def _check_folder(self, folder: Path) -> None:
        real = folder.resolve()
        nearest = next(path for path in (real, *real.parents) if path.exists())
        if not nearest.is_dir():
            raise InputError(f"cannot write into {folder}: {nearest} is a file")
        if self.is_input(folder):  # the next run would take the results for photos
            raise InputError(f"{folder} is an input; write somewhere else")

    def _in_the_way(self) -> Iterator[Path]:
        """What is already there under a name that the run may write. Its names are not listed."""
        if self.sheet:
            yield from filter(self._is_written_page, _entries(self.sheet.parent))
        if not self.single:
            yield from (
                p for p in _entries(self.output) if p.suffix == self.suffix and self._wants(p.stem)
            )
            for folder in _entries(self.stages) if self.stages else []:
                yield from self.stage_files(folder) if self._wants(folder.name) else []

    def _wants(self, stem: str) -> bool:
        return bool(self.names.uses(stem) or self.names.uses(untagged(stem)))

    def _is_result(self, path: Path) -> bool:
        folder = path.parent.resolve()
        if self.stages and folder.parent == self.stages.resolve() and self._wants(folder.name):
            return path.stem in self.stage_names
        return folder == self.output.resolve() and self._wants(path.stem)

    def _is_written_page(self, path: Path) -> bool:
        return 0 < self._page_number(path) <= math.ceil(len(self.pairs) / PAIRS_ON_A_SHEET)

    def _page_number(self, path: Path) -> int:
        """Zero if it is no page."""
        if self.sheet is None:
            return 0
        ending = path.stem.rpartition("-")[2]
        for number in (1, int(ending)) if ending.isdecimal() else (1,):
            if folded(self.page(number).name) == folded(path.name):
                return number if path.parent.resolve() == self.sheet.parent.resolve() else 0
        return 0


def pictures_in(folder: Path, suffixes: Collection[str] = FORMATS) -> Iterator[Path]:
    return (path for path in _entries(folder) if path.suffix in suffixes and path.is_file())


def _entries(folder: Path) -> Iterator[Path]:
    """One at a time: there may be millions."""
    if (real := folder.resolve()).is_dir():
        with os.scandir(real) as entries:
            yield from (folder / entry.name for entry in entries)


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for every name of one file, through links and folders that are yet to be made."""
    try:
        status = (path.resolve() if ".." in path.parts else path).stat()
    except (OSError, RuntimeError):
        return None
    return status.st_dev, status.st_ino
