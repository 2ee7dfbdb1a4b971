"""Opening a video file safely, and checking that it is whole and within the limits."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition

from metafit.errors import InputError
from metafit.files import is_stream
from metafit.images import PHOTO_SUFFIXES
from metafit.images.sources import blaming
from metafit.video.structure import is_whole

LONGEST_SECONDS = 3600
MOST_FRAMES = 216_000
MOST_PIXELS = 8192 * 4320
SHORTEST_SIDE = 16

# FFmpeg goes by content, and would follow a playlist named clip.mp4 to other files and hosts.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts", "protocol_whitelist": "none"}
# Decoders allocate beyond the picture's edges. A header may also understate the size.
DECODER_OPTIONS = {"max_pixels": str(MOST_PIXELS * 9 // 8)}
_GUESS_TIMES = 1  # AVFMT_FLAG_GENPTS, which PyAV sets, and which misorders an AVI's B-frames
_STILLS = Disposition.attached_pic | Disposition.timed_thumbnails | Disposition.still_image


@dataclass(frozen=True)
class Clip:
    """A video file whose structure has been checked. Make one with `Clip.survey`."""

    path: Path
    video: int
    """The index of the stream of pictures."""
    sound: int | None
    sound_start: Fraction | None
    """When the sound begins, in seconds on the file's own clock."""
    frames: int
    rate: Fraction
    """Frames a second, on average, and at least 1."""

    @classmethod
    def survey(cls, path: Path) -> "Clip":
        """Read through a file without decoding it. Raises InputError if it cannot be used."""
        with reading(path) as container:
            video, sound = _video_of(container), _sound_of(container)
            check_size(video.height or SHORTEST_SIDE, video.width or SHORTEST_SIDE)
            check_length(video.frames, (video.duration or 0) * (video.time_base or 0))
            if not is_whole(path, container.format.name):
                raise damaged("part of the file is missing or altered")
            listed = sum(entry.size > 0 and not entry.is_discard for entry in video.index_entries)
            frames, seconds = _measure(container, video)
            if frames < listed:
                raise damaged(f"only {frames} of its {listed} frames are there")
            rate = (frames - 1) / seconds if seconds else Fraction(30)
            rate = max(rate.limit_denominator(1001), Fraction(1))
            start = None
            if sound and sound.start_time is not None and sound.time_base:
                start = sound.start_time * sound.time_base
            return cls(path, video.index, sound.index if sound else None, start, frames, rate)


@contextmanager
def reading(path: Path) -> Iterator[InputContainer]:
    """Open a clip. Any failure in the block becomes an InputError that names the file."""
    with blaming("person clip", path):
        if path.suffix.lower() in PHOTO_SUFFIXES:
            raise InputError("it is a photo; its result is a picture, such as out.png")
        if is_stream(path):
            raise InputError("a clip is read more than once, so give a file, not a pipe or device")
        try:
            with path.open("rb") as file:
                try:
                    options = _OPTIONS | DECODER_OPTIONS
                    container = av.open(file, "r", options=options, metadata_errors="replace")
                except (av.FFmpegError, OSError) as error:
                    kinds = "an MP4, MOV, WebM, MKV, AVI or MPEG-TS video"
                    raise InputError(f"it is not {kinds}, or is damaged or cut short") from error
                container.flags &= ~_GUESS_TIMES
                with container:
                    yield container
        except av.FFmpegError as error:
            raise damaged(str(error.strerror)) from error
        except OSError as error:
            raise InputError(error.strerror or str(error)) from error


def damaged(sign: str) -> InputError:
    """Make the error for a clip that shows this sign of damage."""
    return InputError(f"it is damaged or cut short ({sign})")


def check_size(height: int, width: int) -> None:
    """Raise InputError if a frame is too large or too small."""
    if height * width > MOST_PIXELS:
        cause = f"{width}×{height} is over the limit of 8K (8192×4320); scale it down first"
        raise InputError(cause, "photo_too_large")
    if min(height, width) < SHORTEST_SIDE:
        raise InputError(f"{width}×{height} is under {SHORTEST_SIDE} pixels on a side")


def check_length(frames: int, seconds: Fraction | int) -> None:
    """Raise InputError if a clip is too long."""
    if frames > MOST_FRAMES or seconds > LONGEST_SECONDS:
        limit = f"{LONGEST_SECONDS // 60} minutes or {MOST_FRAMES:,} frames"
        raise InputError(f"it is over the limit of {limit}; cut it into parts", "photo_too_large")


def _video_of(container: InputContainer) -> av.VideoStream:
    moving = [stream for stream in container.streams.video if not stream.disposition & _STILLS]
    if not moving:
        raise InputError("it has no moving pictures")
    video = max(moving, key=lambda stream: Disposition.default in stream.disposition)
    if not video.codec_context:
        raise InputError("its video codec is unknown; export it as H.264")
    return video


def _sound_of(container: InputContainer) -> av.AudioStream | None:
    # Beside its AAC, an iPhone records spatial audio that FFmpeg cannot decode.
    known = [stream for stream in container.streams.audio if stream.codec_context]
    if container.streams.audio and not known:
        raise InputError("its sound's codec is unknown; export it with AAC, or without sound")
    return max(known, key=lambda stream: Disposition.default in stream.disposition, default=None)


def _measure(container: InputContainer, video: av.VideoStream) -> tuple[int, Fraction]:
    """Count the frames, and the seconds from the first to the last. A header may have neither."""
    frames, span, seconds = 0, list[int](), Fraction()
    for packet in container.demux():
        if packet.is_corrupt:
            raise damaged("a packet is incomplete")
        if packet.stream is video and packet.size and not packet.is_discard:
            frames += 1
            if (time := packet.dts if packet.pts is None else packet.pts) is not None:
                span = [min([time, *span]), max([time, *span])]
                seconds = (span[1] - span[0]) * packet.time_base
            check_length(frames, seconds)
    if not frames:
        raise InputError("it has no frames")
    return frames, seconds
