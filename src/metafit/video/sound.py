"""A clip's sound as one unbroken run of samples, on the pictures' clock."""

from collections.abc import Generator, Iterator
from fractions import Fraction
from itertools import chain, groupby

import av
import numpy as np
from numpy.typing import NDArray

from metafit.video.clip import Clip, check_length, reading

RATE = 48_000
_JITTER = RATE // 25  # A browser's times waver; cutting or padding for less would crackle.

Samples = NDArray[np.float32]
"""Channels × samples, at `RATE`. Mono stays mono, and all else becomes stereo."""


def read_sound(clip: Clip, start: Fraction) -> Generator[Samples]:
    """Decode the sound from `start` seconds on. Gaps become silence, and overlaps are cut."""
    if clip.sound is None:
        return
    with reading(clip.path) as container:
        stream = container.streams[clip.sound]
        assert isinstance(stream, av.AudioStream)
        position = 0
        for frame in _resampled(container.decode(stream), stream.channels == 1):
            samples = np.asarray(frame.to_ndarray(), np.float32)
            due = position if frame.time is None else round((frame.time - start) * RATE)
            check_length(0, max(due, position) // RATE)
            if not position or abs(due - position) > _JITTER:
                while position < due:
                    length = min(due - position, RATE)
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
        resampler = av.AudioResampler("fltp", layout, RATE, options=options, threads=1)
        for frame in chain(alike, [None]):
            yield from resampler.resample(frame)
