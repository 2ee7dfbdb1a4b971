"""A folder of results that many runs write to: what each is named, and which are up to date.

A picture is replaced only by one of the same photos. If its photos have been edited, or it is
damaged or unknown, it is renamed `*.stale`. If it is of other photos, the new one gets a suffix.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from metafit.batch.names import Task, with_hash
from metafit.batch.outputs import Outputs
from metafit.batch.reading import PhotoReader
from metafit.batch.stamps import Stamp, digest, read_stamp, recipe, save_result, set_aside, stamped
from metafit.bundle import Bundle
from metafit.files import write_atomically
from metafit.pipelines.settings import Settings
from metafit.sheets import Picture


class Results:
    """Finds and writes results. A `hashes` argument has those of the pair's `Outputs.inputs`."""

    def __init__(
        self, outputs: Outputs, reader: PhotoReader, bundle: Bundle, settings: Settings
    ) -> None:
        options = [item for item in vars(settings).items() if not isinstance(item[1], Path)]
        self.outputs, self.reader = outputs, reader
        self._recipe, self._mode = recipe(bundle, options), settings.mode

    def current(self, task: Task, hashes: Sequence[str]) -> Path | None:
        """Return the path of the task's picture, if all its files are whole and up to date."""
        stamp, files = self._place(task, hashes)
        return files[0] if all(read_stamp(file) == stamp for file in files) else None

    def save(self, task: Task, hashes: Sequence[str], pictures: Sequence[Picture]) -> Path:
        """Write a result and its stages, and return the result's path."""
        stamp, files = self._place(task, hashes)
        write = write_atomically if self.outputs.single else save_result
        for file, picture in zip(files, pictures, strict=True):
            write(file, stamped(picture, file.suffix, stamp))
        return files[0]

    def set_aside_outdated(self, task: Task, hashes: Sequence[str]) -> None:
        """Rename the outdated files of a pair that failed, which would pass for this run's."""
        stamp, files = self._place(task, hashes)
        for file in files if all(hashes) else []:  # A missing photo leaves its results true.
            if read_stamp(file) not in (None, stamp):
                set_aside(file)

    def origin(self, path: Path) -> str:
        """Locate an input from the results, so that a project can move. A pipe has no location."""
        if path in self.reader.piped:
            return self.reader.hash(path)
        real, start = Path(os.path.realpath(path.parent), path.name), self.outputs.output.resolve()
        return os.path.relpath(real, start) if real.drive == start.drive else str(real)

    def _place(self, task: Task, hashes: Sequence[str]) -> tuple[Stamp, list[Path]]:
        # In another mode, a picture of the same photos shows other clothes.
        subject = digest(task.pair.mode or self._mode, *hashes)
        origin = digest(*map(self.origin, task.pair[:2]))
        picture = self.outputs.picture(task.pair)
        earlier = None if self.outputs.single else read_stamp(picture)
        is_taken = earlier and earlier.subject != subject and earlier.origin != origin
        if task.name_is_shared or is_taken:
            picture = with_hash(picture, subject)
        return Stamp(subject, self._recipe, origin), [picture, *self.outputs.stage_files(picture)]
