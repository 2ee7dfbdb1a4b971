"""A clip's frames as a player shows them: upright, with square pixels, in sRGB, of one size."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain, groupby
from typing import NamedTuple

import av
import numpy as np
from av.filter import Graph

from metafit.bundle.signature import Size
from metafit.errors import InputError
from metafit.images.decode import Pixels
from metafit.images.turns import turned_pixels
from metafit.machine import usable_cores
from metafit.video.clip import DECODER_OPTIONS, Clip, check_length, check_size, damaged, reading
from metafit.video.colours import to_srgb

TICK = Fraction(1, 90_000)
"""The unit of a result's times, in seconds."""

_EXACT = "bicubic+accurate_rnd+full_chroma_int"  # The default darkens by up to 3 levels.
_UNSPECIFIED, _BT709, _BT601, _SRGB = 2, 1, 6, 13  # code points of ITU-T H.273
_BT601_MATRICES = (5, _BT601)
_VIDEO_CURVES = (_BT709, _UNSPECIFIED, _BT601, 14, 15)
_UNSUPPORTED_MATRICES = {
    8: "YCgCo",
    10: "BT.2020 with constant luminance",
    11: "SMPTE ST 2085",
    12: "a chromaticity-derived matrix",
    13: "a chromaticity-derived matrix",
    14: "ICtCp",
    15: "Dolby Vision's IPT",
}


class Picture(NamedTuple):
    """One frame, and when it is shown."""

    pixels: Pixels
    seconds: Fraction
    """On the file's own clock. Each picture's is at least a tick after the last one's."""
    duration: Fraction
    matrix: int
    """The YCbCr matrix to store it with. Players differ slightly by it, so the clip's is kept."""
    curve: int
    """The transfer curve to tag it with. Apple's players show BT.709 brighter than sRGB."""


def _orientation(frame: av.VideoFrame) -> int:
    """Give the EXIF orientation that means the same as the frame's display matrix."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    transposed = abs(b) > abs(a)
    across, down = (c < 0, b < 0) if transposed else (a < 0, d < 0)
    return int((1, 2, 4, 3)[across + 2 * down] + 4 * transposed)


def read_pictures(clip: Clip, max_side: int) -> Generator[Picture]:
    """Decode a clip. All pictures have the first one's size, with no side over `max_side`."""
    with reading(clip.path) as container:
        stream = container.streams[clip.video]
        assert isinstance(stream, av.VideoStream)
        frames = _decoded(stream, container.demux(stream), 1 / clip.rate)
        if (first := next(frames, None)) is None:
            raise damaged("no frame can be decoded")
        # Only the first is asked: reading a frame's side data ties it into a reference cycle.
        turn, aspect = _orientation(first), stream.sample_aspect_ratio or Fraction(1)
        own = _shown_size(first, aspect)
        canvas = _scaled(own, min(Fraction(max_side, max(own)), Fraction(1)))
        check_size(*canvas)
        for _, alike in groupby(chain([first], frames), _kind):
            for picture in _converted(alike, canvas, aspect):
                yield picture._replace(pixels=turned_pixels(picture.pixels, turn))


def _decoded(
    stream: av.VideoStream, packets: Iterable["av.Packet[av.VideoStream]"], usual: Fraction
) -> Iterator[av.VideoFrame]:
    """Decode frames, and give them rising times in ticks. `usual` is a frame's usual duration."""
    decoder, unit = stream.codec_context, stream.time_base or TICK
    decoder.thread_type, decoder.thread_count = "AUTO", min(usable_cores(), 8)
    decoder.options = dict(DECODER_OPTIONS)
    if decoder.name != "h264":  # which marks damaged frames, and would stop at harmless faults too
        decoder.options["err_detect"] = "explode"
    stated = decoder.colorspace, decoder.color_range
    # AVI has only the times of decoding, which B-frames put ahead of the times of showing.
    delay = decoder.reorder_depth * usual if stream.container.format.name == "avi" else 0
    first = last = None
    for number, frame in enumerate(f for packet in packets for f in packet.decode()):
        if frame.is_corrupt:
            raise damaged(f"frame {number + 1} has errors")
        check_size(frame.height, frame.width)
        if not number:
            _check_colours(frame)
        if (stamp := frame.best_effort_timestamp) is not None:
            time = round((stamp * unit - delay) / TICK)
        else:
            time = 0 if last is None else last + round(usual / TICK)
        if last is not None and (last - time) * TICK > 1:
            raise damaged(f"its clock jumps back at frame {number + 1}")
        frame.pts = last = time if last is None else max(time, last + 1)
        first = last if first is None else first
        check_length(number, (last - first) * TICK)
        frame.duration = max(1, round((frame.duration * unit or usual) / TICK))
        frame.time_base = TICK
        if decoder.name == "vp8" and stated[0] != _UNSPECIFIED:  # Its decoder always says BT.601.
            frame.colorspace, frame.color_range = stated
        if frame.colorspace == _UNSPECIFIED:  # Guess as Chromium does.
            frame.colorspace = _BT709 if frame.height >= 720 and decoder.name != "vp9" else _BT601
        yield frame


def _check_colours(frame: av.VideoFrame) -> None:
    """Raise InputError if FFmpeg would fail to convert a frame to RGB, or get it wrong."""
    name = _UNSUPPORTED_MATRICES.get(frame.colorspace)
    # A phone's Dolby Vision is ordinary HDR underneath, and is tagged as that.
    if frame.colorspace == _UNSPECIFIED and "DOVI_RPU_BUFFER" in frame.side_data:
        name = "Dolby Vision profile 5"
    if name:
        raise InputError(f"its colours are stored as {name}; export it as SDR, HLG or HDR10")


def _kind(frame: av.VideoFrame) -> tuple[object, ...]:
    """List what may change within a clip, and then needs new filters."""
    colours = frame.colorspace, frame.color_range, frame.color_primaries, frame.color_trc
    return frame.height, frame.width, frame.format.name, frame.interlaced_frame, *colours


def _converted(
    frames: Iterator[av.VideoFrame], canvas: Size, aspect: Fraction
) -> Iterator[Picture]:
    """Convert frames of one kind to sRGB, and fit them to `canvas` with black bars."""
    first = next(frames)
    own = _shown_size(first, aspect)
    height, width = _scaled(own, min(map(Fraction, canvas, own)))
    if canvas[0] - height <= 2 and canvas[1] - width <= 2:
        height, width = canvas
    convert = to_srgb(first.color_primaries, first.color_trc)
    matrix = _BT601 if first.colorspace in _BT601_MATRICES else _BT709
    curve = _BT709 if first.color_trc in _VIDEO_CURVES else _SRGB

    graph = Graph()
    graph.threads = min(usable_cores(), 4)
    source = (
        f"video_size={first.width}x{first.height}:pix_fmt={first.format.name}:time_base={TICK}"
        f":colorspace={first.colorspace}:range={first.color_range}"
    )
    graph.link_nodes(
        graph.add("buffer", source),
        *([graph.add("bwdif", "mode=send_frame")] if first.interlaced_frame else []),
        graph.add("setparams", "color_primaries=unknown:color_trc=unknown"),  # scale refuses some
        graph.add("scale", f"{width}:{height}:flags={_EXACT}"),
        graph.add("format", "gbrp16le" if convert else "gbrp"),  # twice as fast as going straight
        graph.add("scale"),
        graph.add("format", "rgb48le" if convert else "rgb24"),
        graph.add("pad", f"{canvas[1]}:{canvas[0]}:-1:-1"),
        graph.add("buffersink"),
    ).configure()
    for frame in chain([first], frames, [None]):
        graph.vpush(frame)
        with suppress(av.BlockingIOError, av.EOFError):
            while made := graph.vpull():
                pixels, unit = made.to_ndarray(), made.time_base or TICK
                pixels = convert(pixels) if convert else np.ascontiguousarray(pixels, np.uint8)
                yield Picture(pixels, (made.pts or 0) * unit, made.duration * unit, matrix, curve)


def _shown_size(frame: av.VideoFrame, aspect: Fraction) -> Size:
    """Give a frame's size once its pixels, `aspect` times as wide as high, are made square."""
    if aspect < 1:
        return round(frame.height / aspect), frame.width
    return frame.height, round(frame.width * aspect)


def _scaled(size: Size, factor: Fraction) -> Size:
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))
