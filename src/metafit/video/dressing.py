"""`dress_clip`: a video file and a garment in, a video file out."""

from collections import Counter, deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain
from os import PathLike
from pathlib import Path

from metafit.errors import InputError
from metafit.files import replacing_file
from metafit.pipelines.tryon import AnyPhoto, Photo, TryOn
from metafit.progress import counted, counting
from metafit.video.clip import Clip
from metafit.video.pictures import Picture, read_pictures
from metafit.video.writing import FORMATS, write_clip

_FRAMES_AHEAD = 3


@dataclass(frozen=True)
class Undressed:
    """The frames that were left undressed for one reason."""

    code: str
    """The `code` of the InputError that says why."""
    message: str
    frames: int
    first_seconds: float
    """When the first of them is shown in the result."""


@dataclass(frozen=True)
class ClipReport:
    """What became of a clip's frames."""

    frames: int
    undressed: list[Undressed]
    """One entry for each reason, the commonest first."""


def dress_clip(
    model: TryOn,
    clip: str | PathLike[str] | Clip,
    garment: AnyPhoto,
    output: str | PathLike[str],
    mask: Photo | None = None,
) -> ClipReport:
    """Dress the person in a video file, and write an .mp4, .mov or .webm file.

    The result keeps the sound and each frame's time, and no metadata. It replaces `output` only
    once it is whole. Raises InputError if the clip cannot be read, or no frame can be dressed.
    """
    clip = clip if isinstance(clip, Clip) else Clip.survey(Path(clip))
    check_output(output := Path(output), clip.path, garment, mask)
    counts, firsts = Counter[str | None](), dict[str, tuple[str, float]]()

    def dressed(picture: Picture) -> Picture:
        seconds = float(picture.seconds - start)
        pixels = dress(picture.pixels, seconds)
        counts[dress.problem.code if dress.problem else None] += 1
        if dress.problem:
            firsts.setdefault(dress.problem.code, (str(dress.problem), seconds))
        advance()
        return picture._replace(pixels=pixels)

    with ExitStack() as stack:
        dress = stack.enter_context(model.stream(garment, mask))
        draft = stack.enter_context(replacing_file(output))
        advance = stack.enter_context(counting("dressing frames", clip.frames))
        plain = stack.enter_context(closing(read_pictures(clip, model.settings.max_side)))
        first = next(plain)
        start = first.seconds if clip.sound_start is None else min(first.seconds, clip.sound_start)
        decoded = stack.enter_context(closing(_ahead(chain([first], plain))))
        pictures = stack.enter_context(closing(_ahead(map(dressed, decoded))))
        write_clip(draft, FORMATS[output.suffix.lower()], pictures, clip, start)

        undressed = [
            Undressed(code, firsts[code][0], frames, firsts[code][1])
            for code, frames in counts.most_common()
            if code
        ]
        if not counts[None]:
            frames, cause = counted(counts.total(), "frame"), undressed[0]
            message = f"none of the {frames} of {clip.path} could be dressed: {cause.message}"
            raise InputError(message, cause.code, "person")
    return ClipReport(counts.total(), undressed)


def check_output(output: Path, *inputs: object) -> None:
    """Raise InputError if `output` cannot be a video file, or is one of the inputs."""
    if output.suffix.lower() not in FORMATS or (output.exists() and not output.is_file()):
        raise InputError(
            f"cannot write {output}: a clip's result is a file that ends in .mp4, .mov or .webm"
        )
    for path in (Path(each) for each in inputs if isinstance(each, str | PathLike)):
        # Resolved, since new/../a is a once new/ has been made.
        if path.exists() and output.resolve().exists() and output.resolve().samefile(path):
            raise InputError(f"writing {output} would overwrite the input {path}")


def _ahead(pictures: Iterator[Picture]) -> Generator[Picture]:
    """Make pictures in another thread, a few ahead of their use. Closing waits for that thread."""
    thread = ThreadPoolExecutor(1, "metafit-clip")
    try:
        due = deque(thread.submit(next, pictures, None) for _ in range(_FRAMES_AHEAD))
        while picture := due.popleft().result():
            due.append(thread.submit(next, pictures, None))
            yield picture
    finally:
        thread.shutdown(cancel_futures=True)
