"""A clip that cannot be dressed gets a clear error, and leaves nothing behind."""

import os
import resource
import signal
import threading

import av
import numpy as np
import pytest
from clips import Onlooker, make_clip, quarters

from metafit.errors import InputError
from metafit.video import clip as limits
from metafit.video import dress_clip, dressing, pictures

NOISE = np.random.default_rng(0).integers(0, 256, (12, 48, 64, 3), np.uint8)
DOLBY_UNIT = bytes([62 << 1, 1, 25, *[4] * 8, 0x80])  # HEVC's NAL type 62, with nothing to apply
KINDS = {
    "index_last.mp4": {},
    "index_first.mp4": {"options_of_file": {"movflags": "faststart"}},
    "fragments.mp4": {"options_of_file": {"movflags": "frag_every_frame+empty_moov"}},
    "a.mkv": {},
    "recording.webm": {"codec": "libvpx", "options_of_file": {"live": "1"}},
    "a.avi": {},
    "a.ts": {"codec": "libx265"},  # whose decoder says nothing of half a frame
    "a.m2ts": {},
}


def noisy_clip(path, options_of_file=None, **options):
    return make_clip(path, NOISE, container_options=options_of_file, **options)


def assert_refused(clip, match, model=None, error=InputError):
    (output := clip.with_name("out.mp4")).write_bytes(b"an earlier result")
    before = sorted(clip.parent.iterdir())
    with pytest.raises(error, match=match) as caught:
        dress_clip(model or Onlooker(), clip, "shirt", output)
    assert sorted(clip.parent.iterdir()) == before
    assert not any(thread.name.startswith("metafit-clip") for thread in threading.enumerate())
    assert output.read_bytes() == b"an earlier result"
    return caught.value


@pytest.mark.parametrize("name", KINDS)
def test_a_clip_that_is_cut_short_is_refused_before_any_frame_is_dressed(name, tmp_path):
    whole = (clip := noisy_clip(tmp_path / name, **KINDS[name])).read_bytes()
    dress_clip(Onlooker(), clip, "shirt", tmp_path / "out.mp4")
    for share in (0.3, 0.62, 0.95):
        clip.write_bytes(whole[: int(share * len(whole))])
        assert_refused(clip, f"{name}: it is .*damaged or cut short", model := Onlooker())
        assert not model.seconds


@pytest.mark.parametrize("name", ["h264.mp4", "hevc.mp4", "h264.mkv", "h264.ts"])
def test_a_hole_in_the_middle_is_found(name, tmp_path):
    clip = noisy_clip(tmp_path / name, codec="libx265" if "hevc" in name else "libx264")
    content = bytearray(clip.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 4096] = bytes(4096)
    clip.write_bytes(content)
    assert_refused(clip, "damaged or cut short")


def test_one_changed_bit_is_found_where_there_is_a_checksum(tmp_path):
    content = bytearray((clip := noisy_clip(tmp_path / "a.mkv")).read_bytes())
    content[len(content) // 2] ^= 1
    clip.write_bytes(content)
    assert_refused(clip, "missing or altered")


def test_a_cut_between_two_frames_is_found(tmp_path):
    clip = noisy_clip(tmp_path / "a.mp4", {"movflags": "faststart"})
    with av.open(str(clip)) as container:
        os.truncate(clip, container.streams.video[0].index_entries[10].pos)
    assert_refused(clip, "damaged or cut short")


def test_damaged_sound_is_not_copied(tmp_path):
    clip = make_clip(tmp_path / "a.mp4", sound=("aac", 48_000, "stereo"))
    with av.open(str(clip)) as container, clip.open("r+b") as file:
        file.seek((entry := container.streams.audio[0].index_entries[15]).pos)
        file.write(b"\x55" * entry.size)
    assert_refused(clip, "damaged or cut short")


@pytest.mark.parametrize(("matrix", "name"), [(8, "YCgCo"), (14, "ICtCp"), (15, "Dolby Vision")])
def test_colours_that_cannot_be_converted_are_refused_by_name(matrix, name, tmp_path):
    assert_refused(
        make_clip(tmp_path / "a.mp4", codec="libx265", tags={"colorspace": matrix}), name
    )


def test_dolby_vision_is_refused_only_without_ordinary_hdr_underneath(tmp_path):
    def dolby_clip(name, **tags):
        plain = make_clip(tmp_path / "plain.mp4", codec="libx265", tags=tags)
        with av.open(str(plain)) as source, av.open(str(tmp_path / name), "w") as output:
            stream = output.add_stream_from_template(source.streams.video[0])
            for old in filter(lambda packet: packet.size, source.demux()):
                packet = av.Packet(bytes(old) + len(DOLBY_UNIT).to_bytes(4) + DOLBY_UNIT)
                packet.pts, packet.dts, packet.is_keyframe = old.pts, old.dts, old.is_keyframe
                packet.stream, packet.time_base = stream, old.time_base
                output.mux(packet)
        return tmp_path / name

    assert_refused(dolby_clip("5.mp4", colorspace=2), "Dolby Vision profile 5")
    phones = dolby_clip("8.mp4", colorspace=9, color_primaries=9, color_trc=18)
    assert dress_clip(Onlooker(), phones, "shirt", tmp_path / "out.mp4").frames == 12


@pytest.mark.parametrize(
    "text",
    [
        "",
        "not a video",
        "ffconcat version 1.0\nfile real.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nreal.ts\n#EXT-X-ENDLIST\n",
    ],
    ids=["empty", "text", "concat", "playlist"],
)
@pytest.mark.parametrize("name", ["list.mp4", "list.m3u8"])
def test_a_list_of_other_files_is_not_followed(text, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_clip(tmp_path / "real.ts")
    (clip := tmp_path / name).write_text(text)
    assert_refused(clip, "it is not an MP4")
    if "concat" in text or ("EXTM3U" in text and "m3u8" in name):
        with av.open(name) as followed:  # as FFmpeg does by default
            assert next(followed.decode(video=0)).width == 64


def test_a_name_is_never_taken_for_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_clip(tmp_path / "real.ts")
    with pytest.raises(InputError, match="No such file"):
        dress_clip(Onlooker(), "concat:real.ts", "shirt", "out.mp4")
    (tmp_path / "real.ts").rename("12:30.ts")
    dress_clip(Onlooker(), "12:30.ts", "shirt", "new/12:31 %d.mp4")
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["12:31 %d.mp4"]


def test_files_that_are_no_clips_are_named_for_what_they_are(tmp_path):
    with av.open(str(song := tmp_path / "song.mp4"), "w") as container:
        audio, frame = container.add_stream("aac"), av.AudioFrame("s16", "stereo", 4096)
        frame.sample_rate = 48_000
        container.mux([*audio.encode(frame), *audio.encode(None)])
    assert_refused(song, "no moving pictures")
    assert_refused(tmp_path / "me.JPG", "it is a photo")
    os.mkfifo(pipe := tmp_path / "pipe.mp4")
    assert_refused(pipe, "not a pipe")


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"times": [0, 3_601_000]}, "over the limit of 60 minutes"),
        ({"times": range(21)}, "over the limit of .* 20 frames"),
        ({"pictures": [quarters((64, 96))]}, "96×64 is over the limit"),
        ({"pictures": [quarters((8, 64))]}, "under 16 pixels"),
    ],
)
def test_the_limits_hold_before_any_frame_is_dressed(options, match, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MOST_FRAMES", 20)
    monkeypatch.setattr(limits, "MOST_PIXELS", 64 * 64)
    assert_refused(make_clip(tmp_path / "a.mkv", **options), match, model := Onlooker())
    assert not model.seconds


def test_no_input_is_overwritten(tmp_path):
    content = (clip := make_clip(tmp_path / "a.mp4")).read_bytes()
    (tmp_path / "link.mp4").symlink_to(clip)
    for output in ("a.mp4", "link.mp4", "new/../a.mp4"):
        with pytest.raises(InputError, match="would overwrite the input"):
            dress_clip(Onlooker(), clip, "shirt", tmp_path / output)
    assert clip.read_bytes() == content


def test_undressed_frames_are_counted_by_cause(tmp_path):
    model = Onlooker(problems={2: "turned", 5: "gone", 6: "gone"}.get)
    report = dress_clip(model, make_clip(tmp_path / "a.mp4"), "shirt", tmp_path / "out.mp4")
    assert report.frames == 12
    causes = [(cause.code, cause.frames, cause.first_seconds) for cause in report.undressed]
    assert causes == [("gone", 2, 0.2), ("turned", 1, 0.08)]


def test_it_fails_if_no_frame_is_dressed(tmp_path):
    model = Onlooker(problems=lambda number: "gone" if number else "turned")
    error = assert_refused(make_clip(tmp_path / "a.mp4"), "none of the 12 frames.*of gone", model)
    assert error.code == "gone"


def test_ctrl_c_stops_every_thread(tmp_path):
    def interrupt(number):
        if number == 20:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    clip, model = make_clip(tmp_path / "a.mp4", times=range(200)), Onlooker(problems=interrupt)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert_refused(clip, None, model, KeyboardInterrupt)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert len(model.seconds) < 30


def test_a_full_disk_is_blamed_on_the_output(tmp_path):
    clip, limit = noisy_clip(tmp_path / "a.mp4"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limit[1]))
    try:
        error = assert_refused(clip, "File too large", error=OSError)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert error.filename == str(tmp_path / "out.mp4")


def test_decoding_runs_beside_the_network_but_only_a_few_frames_ahead(tmp_path, monkeypatch):
    decoded, leads, enough = [], [], threading.Event()

    def counting(*arguments):
        for picture in pictures.read_pictures(*arguments):
            decoded.append(None)
            if len(decoded) == 3:
                enough.set()
            yield picture

    def network(number):
        assert enough.wait(30)
        leads.append(len(decoded) - number)

    monkeypatch.setattr(dressing, "read_pictures", counting)
    clip = make_clip(tmp_path / "a.mp4", times=range(60))
    dress_clip(Onlooker(problems=network), clip, "shirt", tmp_path / "out.mp4")
    assert leads[0] >= 3
    assert max(leads) <= 4
