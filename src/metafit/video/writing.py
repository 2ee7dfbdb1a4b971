"""Encoding pictures and sound into a file that browsers play, and that says nothing else."""

import heapq
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import av
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter

from metafit.machine import usable_cores
from metafit.video.clip import Clip
from metafit.video.pictures import TICK, Picture
from metafit.video.sound import Packets, sound_track


class Format(NamedTuple):
    """A container and its encoders, by FFmpeg's names."""

    container: str
    video: str
    options: dict[str, str]
    sound: str


# With B-frames, MP4 would not keep the durations of frames that come at uneven times.
_X264 = {"preset": "veryfast", "crf": "18", "bf": "0"}
_VP9 = {"deadline": "realtime", "cpu-used": "6", "row-mt": "1", "crf": "22", "lag-in-frames": "0"}
FORMATS = {
    ".mp4": Format("mp4", "libx264", _X264, "aac"),
    ".mov": Format("mov", "libx264", _X264, "aac"),
    ".webm": Format("webm", "libvpx-vp9", _VP9, "libopus"),
}
_INDEX_FIRST = {"movflags": "+faststart", "movie_timescale": str(TICK.denominator)}
_BT709 = 1
_EXACT = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INP


def write_clip(
    path: Path, kind: Format, pictures: Iterator[Picture], clip: Clip, start: Fraction
) -> None:
    """Write these pictures with `clip`'s sound, from `start` seconds on its clock."""
    container = av.open(f"file:{path}", "w", kind.container, container_options=_INDEX_FIRST)
    try:
        with closing(sound_track(container, kind.sound, clip, start)) as sound:
            video = _video(container, kind, pictures, start, clip.rate)
            # The merge starts both tracks, and so adds both streams, before it gives a packet.
            for packet in heapq.merge(video, sound, key=lambda p: (p.pts or 0) * p.time_base):
                container.mux(packet)
    except BaseException:
        with suppress(av.FFmpegError):  # It would hide the first error.
            container.close()
        raise
    container.close()


def _video(
    container: OutputContainer,
    kind: Format,
    pictures: Iterator[Picture],
    start: Fraction,
    rate: Fraction,
) -> Packets:
    first = next(pictures)
    height, width = (side - side % 2 for side in first.pixels.shape[:2])  # as 4:2:0 needs
    stream = container.add_stream(kind.video, rate, kind.options, time_base=TICK)
    assert isinstance(stream, av.VideoStream)
    stream.height, stream.width, stream.thread_count = height, width, min(usable_cores(), 8)
    stream.colorspace, stream.color_primaries = first.matrix, _BT709
    stream.color_trc, stream.color_range = first.curve, ColorRange.MPEG
    reformatter, durations = VideoReformatter(), deque[Fraction]()

    def frame_of(picture: Picture) -> av.VideoFrame:
        frame = reformatter.reformat(
            av.VideoFrame.from_ndarray(picture.pixels[:height, :width], "rgb24"),
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709 if first.matrix == _BT709 else Colorspace.ITU601,
            dst_color_range=ColorRange.MPEG,
            interpolation=_EXACT,
            threads=1,
        )
        frame.pts, frame.time_base = round((picture.seconds - start) / TICK), TICK
        durations.append(picture.duration)
        return frame

    for frame in chain(map(frame_of, chain([first], pictures)), [None]):
        for packet in stream.encode(frame):
            packet.duration = round(durations.popleft() / TICK)
            yield packet
