"""Small video files as cameras write them, and a model that only records what it is shown."""

from contextlib import nullcontext
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np

from metafit.errors import InputError

COLOURS = np.uint8([[(200, 40, 40), (40, 180, 60)], [(50, 60, 210), (222, 170, 138)]])
BEEP_SECONDS = 0.3
_MATRICES = {1: "itu709", 6: "itu601", 9: "bt2020"}
_QUICK = {
    "libx264": {"preset": "veryfast", "crf": "12"},
    "libx265": {"preset": "ultrafast", "crf": "12", "x265-params": "log-level=none"},
    "libvpx": {"deadline": "realtime", "b": "2M"},
    "libvpx-vp9": {"deadline": "realtime", "crf": "8"},
}


def quarters(size=(48, 64), colours=COLOURS):
    height, width = size
    return colours[np.arange(height) * 2 // height][:, np.arange(width) * 2 // width]


def colours_of(pixels):
    """The middle of each quarter."""
    height, width = pixels.shape[:2]
    return pixels[[height // 4, 3 * height // 4]][:, [width // 4, 3 * width // 4]].astype(int)


def make_clip(
    path,
    pictures=None,
    times=None,
    *,
    codec="libx264",
    pix_fmt="yuv420p",
    matrix=1,
    tags=None,
    options=None,
    sound=None,
    sound_times=(0, 0.5),
    prepare=lambda container, video: None,
    **opening,
):
    """`times` are in milliseconds. `sound` is (codec, rate, layout), with a beep at 0.3 s.

    `sound_times` are when it starts and stops, perhaps several times. `tags` set the encoder.
    """
    times = range(0, 480, 40) if times is None else times
    pictures = [quarters()] * len(times) if pictures is None else pictures
    tags = {"colorspace": matrix, "color_range": 1} | (tags or {})
    with av.open(str(path), "w", **opening) as container:
        unit = Fraction(1, 25 if path.suffix == ".avi" else 1000)
        video = container.add_stream(codec, 25, _QUICK.get(codec, {}) | (options or {}))
        video.time_base = video.codec_context.time_base = unit
        video.height, video.width = pictures[0].shape[:2]
        video.pix_fmt = pix_fmt
        for name, value in tags.items():
            setattr(video.codec_context, name, value)
        audio = sound and container.add_stream(sound[0], sound[1], layout=sound[2])
        extra = prepare(container, video) or []
        packets = []
        for pixels, time in zip(pictures, times, strict=False):
            frame = av.VideoFrame.from_ndarray(
                pixels, "rgb48le" if pixels.itemsize > 1 else "rgb24"
            )
            frame = frame.reformat(
                format=pix_fmt,
                dst_colorspace=_MATRICES[matrix],
                dst_color_range=tags["color_range"] or 1,
            )
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            packets += video.encode(frame)
        packets += video.encode(None)
        if sound:
            packets += _sound_packets(audio, sound_times)
        container.mux([*extra, *sorted(packets, key=lambda p: p.dts * p.time_base)])
    return path


def _sound_packets(audio, sound_times):
    rate, packets = audio.rate, []
    clock = np.arange(round(sound_times[0] * rate), round(sound_times[-1] * rate))
    beep = 0.5 * np.sin(clock / rate * 6000) * (abs(clock / rate - BEEP_SECONDS - 0.025) < 0.025)
    samples = np.tile(np.float32(beep), (audio.channels, 1))
    for at in range(0, len(clock), 480):
        frame = av.AudioFrame.from_ndarray(
            samples[:, at : at + 480].copy(), "fltp", audio.layout.name
        )
        frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), int(clock[at])
        packets += audio.encode(frame)
    packets += audio.encode(None)
    gaps = np.reshape(sound_times[1:-1], (-1, 2))
    return [p for p in packets if not any(a <= p.pts * p.time_base < b for a, b in gaps)]


def played(path):
    """A result's pictures, their times, its length, and when its beep begins."""
    with av.open(str(path)) as container:
        video, frames = container.streams.video[0], list(container.decode(video=0))
        end = video.duration and float((video.start_time + video.duration) * video.time_base)
    with av.open(str(path)) as container:
        sound = list(container.decode(audio=0)) if container.streams.audio else []
    loud = (f.time + at / f.rate for f in sound for at in np.nonzero(f.to_ndarray()[0] > 0.1)[0])
    exact = 0x4 | 0x2000 | 0x40000  # bicubic, with full chroma and accurate rounding
    return SimpleNamespace(
        frames=frames,
        pictures=[frame.to_ndarray(format="rgb24", interpolation=exact) for frame in frames],
        times=[frame.time for frame in frames],
        end=end,
        beep=next(loud, None),
    )


class Onlooker:
    """A model whose stream returns each frame as it is. `problems` maps a frame to its code."""

    def __init__(self, max_side=2048, problems=lambda number: None):
        self.settings, self._problems = SimpleNamespace(max_side=max_side), problems
        self.problem, self.seen, self.seconds = None, None, []

    def stream(self, garment, mask=None):
        return nullcontext(self)

    def __call__(self, frame, seconds):
        code = self._problems(len(self.seconds))
        self.problem = code and InputError(f"because of {code}", code, "person")
        self.seen = frame
        self.seconds.append(seconds)
        return frame
