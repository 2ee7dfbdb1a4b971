"""`metafit-run` with OpenPose or Graphonomy: joints or labels, of one photo or a folder."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from metafit import __version__
from metafit.batch.results import stale_name
from metafit.batch.stamps import Stamp, content_of, encoded, read_stamp
from metafit.datasets.folders import folded
from metafit.datasets.pairs import photos_at
from metafit.errors import AccuracyError, InputError
from metafit.files import write_atomically
from metafit.images.inputs import read_photo
from metafit.pipelines.annotators import Annotator, BodyParser, JointFinder, coloured
from metafit.pipelines.settings import DEFAULT_MAX_SIDE
from metafit.pipelines.skeletons import Joints, draw_joints, draw_limbs, keypoints_json
from metafit.progress import printable, progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Targets:
    """Each photo's files: its joints or labels, and then any picture of them."""

    files: dict[Path, list[Path]]
    named: bool
    """The user chose the one file's name, and so knows what it replaces."""


def targets(job: str, person: Path, output: str, *, skeleton: bool) -> Targets:
    """Raises InputError if a file would replace a photo, or two would share a name."""
    is_joints, path = job == JointFinder.job, Path(output)
    ending, shown = ("_keypoints.json", "_skeleton.png") if is_joints else (".png", "_color.png")
    if skeleton and not is_joints:
        raise InputError("--skeleton goes with a bundle of OpenPose")
    photos, suffix = photos_at(person), Path(f"a{ending}").suffix
    named = bool(path.suffix) and not (path.is_dir() or output.endswith(("/", os.sep)))
    if named and (person.is_dir() or path.suffix.lower() != suffix):
        raise InputError(f"-o {output}: give a folder or, for one photo, a {suffix} file")
    if named:
        files = {person: [path, path.with_name(path.stem.removesuffix("_keypoints") + shown)]}
    else:
        files = {
            photo: [path / f"{photo.stem}{end}" for end in (ending, shown)] for photo in photos
        }
    files = {photo: each[: 1 if is_joints and not skeleton else 2] for photo, each in files.items()}

    if person.is_dir() and path.is_dir() and path.samefile(person) and (skeleton or not is_joints):
        raise InputError(f"{path} is an input; write somewhere else")
    uses = Counter(folded(file.name) for each in files.values() for file in each)
    for photo, file in ((photo, file) for photo, each in files.items() for file in each):
        if uses[folded(file.name)] > 1:
            raise InputError(printable(f"{photo} and another photo would share {file}; rename one"))
        if file.exists() and photo.exists() and file.samefile(photo):
            raise InputError(printable(f"writing {file} would overwrite the input {photo}"))
    return Targets(files, named)


def annotate(model: Annotator, wanted: Targets, *, resume: bool = True) -> tuple[int, list[str]]:
    """How many photos' files were written, and why each photo that failed did so."""
    written, failures = 0, []
    for photo, files in progress(wanted.files.items(), "annotating", len(wanted.files)):
        stamp = Stamp(f"{__version__} {model.bundle.fingerprint} {(known := content_of(photo))}")
        # OpenPose's JSON has no place for a stamp, but it is quickly made again.
        stamps = {file: read_stamp(file, if_whole=True) for file in files}
        if resume and known and not wanted.named and set(stamps.values()) == {stamp}:
            continue
        try:
            contents = dict(zip(files, _contents(model, photo, len(files), stamp), strict=True))
        except (InputError, AccuracyError) as error:
            failures.append(str(error))
            continue
        unchosen = files[1:] if wanted.named else files
        in_the_way = [f for f in unchosen if f.is_file() and f.read_bytes() != contents[f]]
        if resume and (foreign := [file for file in in_the_way if not stamps[file]]):
            failures.append(f"{foreign[0]} differs, and may be yours; --force renames it *.stale")
            continue
        for file in in_the_way if not wanted.named else (f for f in in_the_way if not stamps[f]):
            file.rename(stale := stale_name(file))
            log.warning("an earlier file is now %s", printable(stale))
        for file, content in contents.items():
            write_atomically(file, content)
        written += 1
    return written, failures


def _contents(model: Annotator, photo: Path, count: int, stamp: Stamp) -> Sequence[bytes]:
    png = partial(encoded, image_format="PNG", stamp=stamp)
    if isinstance(model, BodyParser):
        labels = model(photo)
        return png(Image.fromarray(labels)), png(coloured(labels))
    assert isinstance(model, JointFinder)
    people = model(photo)
    return [keypoints_json(people), *([png(_drawn_on(photo, people))] if count > 1 else [])]


def _drawn_on(photo: Path, people: Joints) -> Image.Image:
    read = read_photo(photo, DEFAULT_MAX_SIDE)
    canvas = np.array(image := read.in_proportion())
    stroke = max(2, max(image.size) // 128)
    for joints in people * [*np.divide(image.size, read.size), 1]:
        draw_limbs(canvas, joints, stroke)
        draw_joints(canvas, joints, stroke + 1)
    return Image.fromarray(canvas)
