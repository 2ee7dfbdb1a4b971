"""`metafit-run` with a network that takes one photo, such as OpenPose or Graphonomy."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from metafit.batch.outputs import check_apart
from metafit.batch.pools import map_ahead, thread_pool
from metafit.batch.reading import PhotoReader
from metafit.batch.stamps import Stamp, digest, read_stamp, recipe, save_result, stamped
from metafit.datasets.pairs import photos_at
from metafit.errors import AccuracyError, InputError
from metafit.files import write_atomically
from metafit.machine import pool_threads
from metafit.pipelines.annotators import Annotator
from metafit.pipelines.protocol import Pipeline
from metafit.progress import progress


class Targets(NamedTuple):
    """Each photo's files: its joints or labels, and then any picture of them."""

    files: dict[Path, list[Path]]
    endings: Sequence[str]
    named: bool
    """Whether the user named the first file, which may then replace anything but the photo."""


def targets(pipeline: type[Pipeline[Any]], person: Path, output: str, *, skeleton: bool) -> Targets:
    """Name each photo's files. Raise InputError if one would replace a photo or another file."""
    path, endings = Path(output), list(pipeline.endings)
    if skeleton:
        if not pipeline.skeleton_ending:
            raise InputError("--skeleton goes with a bundle of OpenPose")
        endings.append(pipeline.skeleton_ending)

    photos, suffix = photos_at(person), Path(f"a{endings[0]}").suffix
    files = {photo: [path / f"{photo.stem}{ending}" for ending in endings] for photo in photos}
    if named := bool(path.suffix) and not (path.is_dir() or output.endswith(("/", os.sep))):
        if person.is_dir() or path.suffix.lower() != suffix:
            raise InputError(f"-o {output}: give a folder or, for one photo, a {suffix} file")
        stem = path.name.removesuffix(endings[0]).removesuffix(path.suffix)
        files = {person: [path, *(path.with_name(stem + ending) for ending in endings[1:])]}
    written = [file for each in files.values() for file in each]
    folders = {file.parent for file in written if file.suffix != ".json"}
    check_apart(written, folders, [person, *photos])
    return Targets(files, endings, named)


def annotate(
    model: Annotator[Any], wanted: Targets, *, resume: bool = True
) -> tuple[int, list[str]]:
    """Write the files. Return how many photos were annotated, and why each failure failed."""
    reader, threads = PhotoReader(wanted.files), min(pool_threads(), 4 * model.concurrency)

    def write(photo: Path) -> bool | str:
        """Return whether the photo's files were written, or else why it failed."""
        files = wanted.files[photo]
        try:
            with reader.open(photo) as read:
                stamp = Stamp(digest(read.hash), recipe(model.bundle))
                # OpenPose's JSON has no stamp, so it is always made again, which is quick.
                if resume and all(read_stamp(file) == stamp for file in files):
                    return False
                result = model(read)
                made = [model.pipeline.file(ending, read, result) for ending in wanted.endings]
        except (InputError, AccuracyError) as error:
            return str(error)
        contents = {
            file: each if isinstance(each, bytes) else stamped(each, ".png", stamp)
            for file, each in zip(files, made, strict=True)
        }
        if wanted.named:
            write_atomically(files[0], contents.pop(files[0]))
        if resume and (own := [file for file, new in contents.items() if _is_users(file, new)]):
            return f"{own[0]} may hold your own changes; --force renames it *.stale"
        for file, content in contents.items():
            save_result(file, content)
        return True

    with thread_pool(threads) as pool:
        done = map_ahead(pool, write, wanted.files, 2 * threads)
        outcomes = list(progress(done, "annotating", len(wanted.files)))
    return outcomes.count(True), [cause for cause in outcomes if isinstance(cause, str)]


def _is_users(file: Path, content: bytes) -> bool:
    """Tell whether `file` may have been corrected by hand, and so should stay in use."""
    return file.is_file() and not read_stamp(file) and file.read_bytes() != content
