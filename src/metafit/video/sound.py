"""A clip's sound for the result: copied if it can be, and otherwise encoded again."""

from collections.abc import Generator, Iterator
from fractions import Fraction
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import OutputContainer
from numpy.typing import NDArray

from metafit.video.clip import Clip, check_length, reading

_RATE = 48_000
_JITTER = _RATE // 25  # A browser's times waver; cutting or padding for less would crackle.
_LEAD_IN = 3  # packets that an AAC decoder needs; any before them were trimmed off, and stay so

Packets = Generator["av.Packet[Any]"]
Samples = NDArray[np.float32]
"""Channels × samples, at 48 kHz. Mono stays mono, and all else becomes stereo."""


def sound_track(output: OutputContainer, codec: str, clip: Clip, start: Fraction) -> Packets:
    """Add a stream for the clip's sound, if it has any, and yield its packets from `start` on."""
    if clip.sound is None:
        return
    copies = codec == "aac" and _is_unbroken_aac(clip.path, clip.sound)
    with reading(clip.path) as container:
        source = container.streams[clip.sound]
        assert isinstance(source, av.AudioStream)
        packets = container.demux(source)
        if copies:
            yield from _copied(output.add_stream_from_template(source), packets, start)
        else:
            frames = (frame for packet in packets for frame in packet.decode())
            yield from _encoded(output, codec, _samples(frames, source.channels == 1, start))


def _is_unbroken_aac(path: Path, index: int) -> bool:
    """Tell whether a track is as phones write it: AAC in MP4 or MOV, with times that run on."""
    with reading(path) as container:
        stream = container.streams[index]
        if "mp4" not in container.format.name or stream.codec_context.name != "aac":
            return False
        packets = (packet for packet in container.demux(stream) if packet.size)
        return all(b.pts == (a.pts or 0) + (a.duration or 0) for a, b in pairwise(packets))


def _copied(
    stream: av.AudioStream, packets: Iterator["av.Packet[Any]"], start: Fraction
) -> Packets:
    for packet in packets:
        packet.decode()  # which finds damage
        if packet.pts is None:
            continue
        packet.pts = packet.dts = packet.pts - round(start / packet.time_base)
        if packet.pts >= -_LEAD_IN * (packet.duration or 0):
            packet.stream = stream
            yield packet


def _encoded(output: OutputContainer, codec: str, sound: Iterator[Samples]) -> Packets:
    if (first := next(sound, None)) is None:
        return
    layout = "mono" if len(first) == 1 else "stereo"
    stream = output.add_stream(codec, _RATE, layout=layout, bit_rate=96_000 * len(first))
    assert isinstance(stream, av.AudioStream)
    position = 0
    for samples in chain([first], sound):
        frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
        frame.sample_rate, frame.time_base, frame.pts = _RATE, Fraction(1, _RATE), position
        position += frame.samples
        yield from stream.encode(frame)
    yield from stream.encode(None)


def _samples(frames: Iterator[av.AudioFrame], mono: bool, start: Fraction) -> Iterator[Samples]:
    """Join frames into one run from `start` on. Gaps become silence, and overlaps are cut."""
    position = 0
    for frame in _resampled(frames, mono):
        samples = np.asarray(frame.to_ndarray(), np.float32)
        due = position if frame.time is None else round((frame.time - start) * _RATE)
        check_length(0, max(due, position) // _RATE)
        if not position or abs(due - position) > _JITTER:
            while position < due:
                length = min(due - position, _RATE)
                yield np.zeros((len(samples), length), np.float32)
                position += length
            samples = samples[:, position - due :]
        if samples.size:
            yield np.ascontiguousarray(samples)
            position += samples.shape[1]


def _resampled(frames: Iterator[av.AudioFrame], mono: bool) -> Iterator[av.AudioFrame]:
    for _, alike in groupby(frames, lambda f: (f.format.name, f.layout.name, f.sample_rate)):
        options = {"rematrix_maxval": "1"}  # or a mix of six channels would clip
        layout = "mono" if mono else "stereo"
        resampler = av.AudioResampler("fltp", layout, _RATE, options=options, threads=1)
        for frame in chain(alike, [None]):
            yield from resampler.resample(frame)
