"""Files as phones and browsers make them come out looking and sounding the same."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from av.stream import Disposition
from clips import BEEP_SECONDS, COLOURS, Onlooker, colours_of, make_clip, played, quarters

from metafit.video import dress_clip


def result_of(clip, suffix=".mp4", **options):
    report = dress_clip(Onlooker(**options), clip, "shirt", output := clip.with_name(f"o{suffix}"))
    result = played(output)
    assert report.frames == len(result.frames)
    return result


def assert_colours(result, expected=COLOURS, within=3):
    for picture in result.pictures:
        assert abs(colours_of(picture) - expected).max() <= within


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_turned_clip_is_dressed_and_stored_upright(degrees, mirrored, tmp_path):
    def turn(_, video):
        video.set_display_rotation(degrees, hflip=mirrored)  # anticlockwise, and then mirrored

    result = result_of(make_clip(tmp_path / "a.MOV", prepare=turn))
    upright = np.rot90(quarters(), degrees // 90)[:, :: -1 if mirrored else 1]
    assert result.pictures[0].shape == upright.shape
    assert result.frames[0].rotation == 0
    assert_colours(result, colours_of(upright))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("601.mp4", {"matrix": 6}),
        ("full.mp4", {"tags": {"color_range": 2}}),
        ("untagged.mp4", {"matrix": 6, "tags": {"colorspace": 2, "color_range": 0}}),
        (
            "untagged_hd.mp4",
            {"tags": {"colorspace": 2, "color_range": 0}, "pictures": [quarters((720, 32))]},
        ),
        ("hevc.mov", {"codec": "libx265", "pix_fmt": "yuv420p10le"}),
        ("444.mkv", {"pix_fmt": "yuv444p"}),
        ("vp9.webm", {"codec": "libvpx-vp9"}),
        ("chromium.webm", {"codec": "libvpx", "tags": {"color_range": 2}}),
        ("ntsc.mp4", {"matrix": 6, "tags": {"color_primaries": 6, "color_trc": 6}}),
        ("webcam.avi", {"codec": "mjpeg", "matrix": 6, "tags": {"color_range": 2, "qmax": 2}}),
        ("b_frames.avi", {}),
        ("camcorder.mts", {"format": "mpegts"}),
        ("no suffix", {"format": "mp4"}),
    ],
)
def test_colours_are_kept_and_tagged(name, options, tmp_path):
    result = result_of(make_clip(tmp_path / name, **options))
    assert_colours(result)
    frame = result.frames[0]
    assert frame.colorspace == options.get("matrix", 1)
    assert {frame.color_range, frame.color_primaries, frame.color_trc} == {1}
    assert frame.format.name == "yuv420p"
    assert np.diff(result.times) == pytest.approx(0.04)


def test_a_curve_that_ffmpeg_cannot_convert_is_left_as_it_is(tmp_path):
    assert_colours(result_of(make_clip(tmp_path / "a.mp4", tags={"color_trc": 9})))


def linear(levels):
    return np.where(levels <= 10, levels / 255 / 12.92, ((levels / 255 + 0.055) / 1.055) ** 2.4)


def signal(light, curve):
    """sRGB's linear light as BT.2020, with white at 203 nits, by ITU-R BT.2087 and BT.2100."""
    to_2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
    light = light @ np.transpose(to_2020)
    if curve == 16:
        power = (light * 203 / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    if curve == 18:
        scene = 0.203 * light * (0.203 * light @ [0.2627, 0.678, 0.0593])[..., None] ** (-1 / 6)
        bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)
    return 1.055 * light ** (1 / 2.4) - 0.055


def wide_clip(path, light, curve):
    pictures = [quarters(colours=np.rint(65535 * signal(light, curve)).astype(np.uint16))]
    tags = {"color_primaries": 9, "color_trc": curve}
    return make_clip(path, pictures, pix_fmt="yuv420p10le", matrix=9, tags=tags)


@pytest.mark.parametrize("curve", [16, 18, 13], ids=["PQ", "HLG", "SDR"])
def test_hdr_and_wide_colours_become_srgb(curve, tmp_path):
    colours = np.array([[(170, 60, 60), (60, 160, 70)], [(60, 70, 180), (118, 118, 118)]])
    result = result_of(wide_clip(tmp_path / "a.mov", linear(colours), curve))
    assert_colours(result, colours, within=4)
    assert (result.frames[0].color_primaries, result.frames[0].color_trc) == (1, 13)


@pytest.mark.parametrize("curve", [16, 18], ids=["PQ", "HLG"])
def test_hdr_highlights_are_not_clipped(curve, tmp_path):
    whites = np.array([[0.7, 1], [2, 4.5]])[..., None].repeat(3, 2)
    levels = colours_of(result_of(wide_clip(tmp_path / "a.mov", whites, curve)).pictures[0])
    assert levels[..., 1].ravel() == pytest.approx([208, 225, 240, 249], abs=3)


@pytest.mark.parametrize(
    ("size", "aspect", "max_side", "expected"),
    [
        ((49, 65), 1, 2048, (48, 64)),
        ((48, 48), Fraction(4, 3), 2048, (48, 64)),
        ((48, 64), Fraction(2, 3), 2048, (72, 64)),
        ((90, 160), 1, 100, (56, 100)),
    ],
)
def test_the_result_has_square_pixels_and_even_sides(size, aspect, max_side, expected, tmp_path):
    tags = {"sample_aspect_ratio": Fraction(aspect)}
    clip = make_clip(tmp_path / "a.mp4", [quarters(size)], pix_fmt="yuv444p", tags=tags)
    result = result_of(clip, max_side=max_side)
    assert result.pictures[0].shape[:2] == expected
    assert_colours(result)


def test_a_recording_may_lack_a_duration_and_change_its_size(tmp_path):
    options = {"codec": "libvpx", "matrix": 6}
    parts = [
        make_clip(tmp_path / f"{at}.webm", [quarters(size)] * 2, [80 * at, 80 * at + 40], **options)
        for at, size in enumerate([(48, 64), (96, 128), (64, 48)])
    ]
    with av.open(str(clip := tmp_path / "a.webm"), "w", options={"live": "1"}) as joined:
        for part in parts:
            with av.open(str(part)) as source:
                if not joined.streams:
                    joined.add_stream_from_template(source.streams.video[0])
                for packet in filter(lambda packet: packet.size, source.demux()):
                    packet.stream = joined.streams[0]
                    joined.mux(packet)
    with av.open(str(clip)) as container:
        assert container.duration is None
    pictures = result_of(clip).pictures
    assert [picture.shape[:2] for picture in pictures] == [(48, 64)] * 6
    assert abs(colours_of(pictures[3]) - COLOURS).max() < 8
    assert abs(colours_of(pictures[5][:, 14:50]) - COLOURS).max() < 8
    assert pictures[5][:, :8].max() < 8


def test_interlaced_fields_are_not_left_as_a_comb(tmp_path):
    pictures = np.full((6, 64, 128, 3), 30, np.uint8)
    for field in range(12):
        pictures[field // 2, field % 2 :: 2, 8 * field : 8 * field + 16] = 220
    clip = make_clip(tmp_path / "a.ts", pictures, options={"x264-params": "tff=1"})
    result = result_of(clip)
    assert result.times == pytest.approx(np.arange(6) * 0.04)
    assert result.end == pytest.approx(0.24)
    assert abs(np.diff(result.pictures[3].astype(int), axis=0))[4:-4].max() < 60  # 190 as stored


@pytest.mark.parametrize("suffix", [".mp4", ".MOV", ".webm"])
@pytest.mark.parametrize("seed", range(2))
def test_each_frame_keeps_its_own_time(seed, suffix, tmp_path):
    times = 7000 + np.random.default_rng(seed).choice([8, 33, 34, 67, 900], 20).cumsum()
    result = result_of(make_clip(tmp_path / "a.mkv", times=times.tolist()), suffix)
    assert result.times == pytest.approx((times - times[0]) / 1000, abs=1e-4)
    assert suffix == ".webm" or result.end == pytest.approx(result.times[-1] + 0.04, abs=2e-3)
    assert_colours(result, within=5)


def test_frames_that_share_a_time_are_both_kept(tmp_path):
    clip = make_clip(tmp_path / "a.mkv", times=[0, 40, 40, 80], codec="libvpx")
    assert result_of(clip).times == pytest.approx([0, 0.04, 0.04, 0.08], abs=1e-4)


def test_what_an_edit_list_hides_stays_hidden(tmp_path):
    """A phone trims a clip without encoding it again, so the frames before the cut remain."""
    pictures = [255 - quarters()] * 5 + [quarters()] * 12
    sound = {"sound": ("aac", 48_000, "stereo"), "sound_times": (-0.2, 0.5)}
    result = result_of(make_clip(tmp_path / "a.mov", pictures, range(-200, 480, 40), **sound))
    assert result.times == pytest.approx(np.arange(12) * 0.04)
    assert result.beep == pytest.approx(BEEP_SECONDS, abs=0.003)
    assert_colours(result)
    with av.open(str(tmp_path / "o.mp4")) as container:
        assert next(container.demux(audio=0)).pts / 48_000 > -0.07


@pytest.mark.parametrize(
    ("name", "sound", "sound_times", "first_frame", "suffix"),
    [
        ("a.mp4", ("aac", 44_100, "stereo"), (0, 0.5), 0, ".mp4"),
        ("a.mp4", ("aac", 48_000, "5.1"), (0, 0.5), 0, ".webm"),
        ("a.mkv", ("libopus", 48_000, "mono"), (0, 0.5), 0, ".mp4"),
        ("late_sound.mov", ("pcm_s16le", 16_000, "mono"), (0.2, 0.5), 0, ".mov"),
        ("late_picture.mp4", ("aac", 48_000, "stereo"), (0, 0.5), 200, ".mp4"),
        ("both_late.mkv", ("pcm_s24le", 96_000, "stereo"), (0.1, 0.5), 160, ".mp4"),
        ("late_sound.mp4", ("aac", 44_100, "mono"), (0.2, 0.5), 0, ".mp4"),
        ("both_late.mov", ("aac", 44_100, "stereo"), (0.2, 0.5), 120, ".mp4"),
        ("gap.mp4", ("aac", 48_000, "stereo"), (0, 0.1, 0.2, 0.5), 0, ".mp4"),
        ("b_frames.avi", ("pcm_s16le", 48_000, "mono"), (0, 0.5), 0, ".mp4"),
        ("gap.mkv", ("libopus", 48_000, "stereo"), (0, 0.1, 0.2, 0.5), 0, ".mp4"),
    ],
)
def test_the_sound_stays_in_step(name, sound, sound_times, first_frame, suffix, tmp_path):
    times = range(first_frame, 480, 40)
    clip = make_clip(tmp_path / name, times=times, sound=sound, sound_times=sound_times)
    result = result_of(clip, suffix)
    assert result.beep - result.times[0] == pytest.approx(0.3 - first_frame / 1000, abs=0.003)
    start = min(sound_times[0], first_frame / 1000)
    assert result.beep == pytest.approx(BEEP_SECONDS - start, abs=0.01)


def test_sound_that_an_edit_list_splices_stays_in_step(tmp_path):
    clip = make_clip(tmp_path / "a.mp4", sound=("aac", 48_000, "mono"), sound_times=(0.1, 0.5))
    content = bytearray(clip.read_bytes())
    # It has two edits, a silence and the sound. Now both play sound, with 0.12 s cut between them.
    entries = content.rindex(b"elst") + 8
    assert struct.unpack_from(">i4xi", content, entries) == (2, -1)
    struct.pack_into(">i", content, entries + 8, 0)
    struct.pack_into(">i", content, entries + 20, 9_600)
    clip.write_bytes(content)
    assert result_of(clip).beep == pytest.approx(0.1, abs=0.025)


@pytest.mark.parametrize("suffix", [".mp4", ".mov"])
def test_a_phones_sound_is_copied_without_its_metadata(suffix, tmp_path):
    def label(container, _):
        container.streams.audio[0].metadata["handler_name"] = "Secret"

    def sound_of(path):
        with av.open(str(path)) as container:
            return [(packet.pts, bytes(packet)) for packet in container.demux(audio=0)]

    clip = make_clip(tmp_path / "a.mov", sound=("aac", 44_100, "stereo"), prepare=label)
    dress_clip(Onlooker(), clip, "shirt", output := tmp_path / f"o{suffix}")
    assert sound_of(output) == sound_of(clip)
    assert b"Secret" in clip.read_bytes()
    assert b"Secret" not in output.read_bytes()


@pytest.mark.parametrize("name", ["a.mov", "a.mp4"])
def test_the_location_other_tracks_and_cover_art_are_dropped(name, tmp_path):
    def add_extras(container, video):
        container.metadata.update(location="+48.8584+002.2945/", make="Secret", title="Secret")
        video.metadata.update(handler_name="Secret", timecode="01:02:03:04")  # which adds a track
        cover = container.add_stream("png", width=32, height=32, pix_fmt="rgb24")
        cover.disposition = Disposition.attached_pic
        return [*cover.encode(av.VideoFrame(32, 32, "rgb24")), *cover.encode(None)]

    clip = make_clip(tmp_path / name, prepare=add_extras)
    with av.open(str(clip)) as container:
        assert len(container.streams) > 1
        assert "location" in container.metadata
    assert_colours(result_of(clip))
    with av.open(str(tmp_path / "o.mp4")) as container:
        assert len(container.streams) == 1
        assert "location" not in container.metadata
    content = (tmp_path / "o.mp4").read_bytes()
    assert b"Secret" not in content
    assert content.index(b"moov") < content.index(b"mdat")  # so that it plays while it loads
