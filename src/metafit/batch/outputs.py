"""Where a run writes, and the checks beforehand that it would destroy nothing."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from metafit.batch.names import PlainNames, plain_stem
from metafit.batch.reading import PhotoReader
from metafit.batch.stamps import SHEET_MARK, STAMP_MARK
from metafit.datasets.folders import folded
from metafit.datasets.pairs import Pair, Pairs
from metafit.errors import InputError
from metafit.files import check_replaceable
from metafit.images.encode import FORMATS
from metafit.progress import printable


@dataclass(frozen=True)
class Outputs:
    """The files that a run will write."""

    output: Path
    """The folder of results or, if `single`, the one picture."""
    single: bool = False
    suffix: str = ".png"
    """The ending of a folder's results."""
    sheet: Path | None = None
    stages: Path | None = None
    stage_names: Sequence[str] = ()
    arguments: Sequence[Path] = ()
    """The photos, folders of photos and pairs file that the user named."""
    side_files: Callable[[Path], Sequence[Path]] = lambda _: ()
    """Gives the further files that are read with a photo, such as its annotations."""

    def inputs(self, pair: Pair) -> list[Path]:
        """List the files that the pair's result is made from."""
        person, garment = self.side_files(pair.person), self.side_files(pair.garment)
        return [pair.person, *person, *filter(None, pair[1:3]), *garment]

    def picture(self, pair: Pair) -> Path:
        """Return the path of the pair's result, unless that needs a suffix."""
        return self.output if self.single else self.output / f"{plain_stem(pair)}{self.suffix}"

    def stage_files(self, picture: Path) -> list[Path]:
        """List the paths of a result's stages."""
        folder = Path(self.stages or "", "" if self.single else picture.stem)
        return [folder / f"{name}.png" for name in self.stage_names]

    def check(self, pairs: Pairs) -> None:
        """Raise InputError if a file would replace an input, another output or a user's file."""
        names, inputs = (
            PlainNames(pairs),
            [*pairs.photos, *self._side_files(pairs), *self.arguments],
        )
        stages = self.stage_files(self.output) if self.single else []
        named = list(filter(None, [self.output if self.single else None, self.sheet, *stages]))
        folders = [] if self.single else list(filter(None, [self.output, self.stages]))
        check_apart(named, [*folders, *(path.parent for path in named)], inputs)
        for path in named:
            if path.suffix.lower() not in FORMATS:
                raise InputError(f"cannot write {path}: end its name with .png, .jpg or .webp")
        for path in stages:
            check_replaceable(path, "picture of a stage", STAMP_MARK)
        if self.sheet:
            check_replaceable(self.sheet, "sheet", SHEET_MARK)
        targets = [Path(os.path.realpath(path)) for path in inputs if path.is_symlink()]
        for path in [] if self.single else [*inputs, *targets, *named]:
            if self._may_write(path, names):
                raise InputError(printable(f"a result would overwrite {path}; write elsewhere"))

    def _side_files(self, pairs: Pairs) -> Iterable[Path]:
        owners, hash_of = dict[Path, Path](), PhotoReader().hash
        for photo in pairs.photos:
            for twin in {owners.setdefault(file, photo) for file in self.side_files(photo)}:
                if twin != photo and hash_of(twin) != hash_of(photo):
                    both = printable(f"{twin} and {photo}")
                    raise InputError(f"{both} would share their annotations; rename one")
        return owners

    def _may_write(self, path: Path, names: PlainNames) -> bool:
        if self.stages and path.stem in self.stage_names:
            folder = path.parent.resolve()
            return folder.parent == self.stages.resolve() and names.is_wanted(folder.name)
        is_wanted = path.suffix.lower() == self.suffix and names.is_wanted(path.stem)
        return is_wanted and path.parent.resolve() == self.output.resolve()


def check_apart(files: Iterable[Path], folders: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Raise InputError if a file or folder to write is an input, or two files share a name."""
    sources = {identity: path for path in inputs if (identity := _identity(path))}
    for folder in folders:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        if not nearest.is_dir():
            raise InputError(f"cannot write into {folder}: {nearest} is a file")
        if _identity(folder) in sources:  # the next run would take the results for photos
            raise InputError(f"{folder} is an input; write somewhere else")
    taken = set()
    for path in files:
        if source := sources.get(_identity(path)):
            raise InputError(printable(f"writing {path} would overwrite the input {source}"))
        if (name := folded(os.path.realpath(path))) in taken:
            raise InputError(printable(f"two outputs would share the name {path}"))
        taken.add(name)


def _identity(path: Path) -> tuple[int, ...]:
    """Identify a file under any of its names, even through links or folders yet to be made."""
    try:
        status = (path.resolve() if ".." in path.parts else path).stat()
    except (OSError, RuntimeError):
        return ()
    return status.st_dev, status.st_ino
