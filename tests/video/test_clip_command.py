"""metafit-run with a clip."""

import base64
import importlib
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from clips import COLOURS, Onlooker, make_clip
from drawn_photos import scene, shirt
from support import lacking

from metafit.cli.run import main
from metafit.errors import BackendError
from metafit.video import dress_clip

PLAY = """async (content) => {
  const video = Object.assign(document.createElement("video"), { muted: true });
  const bytes = Uint8Array.from(atob(content), (letter) => letter.charCodeAt());
  video.src = URL.createObjectURL(new Blob([bytes]));
  await video.play();
  await new Promise((resolve, reject) => ([video.onended, video.onerror] = [resolve, reject]));
  const [width, height] = [video.videoWidth, video.videoHeight];
  const canvas = new OffscreenCanvas(width, height).getContext("2d");
  canvas.drawImage(video, 0, 0);
  const at = (y, x) => [...canvas.getImageData(x * width, y * height, 1, 1).data.slice(0, 3)];
  const colours = [0.25, 0.75].map((y) => [0.25, 0.75].map((x) => at(y, x)));
  return { size: [height, width], colours, hasSound: video.webkitAudioDecodedByteCount > 0 };
}"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder with a clip and a garment; gives its status and what it said."""
    monkeypatch.chdir(tmp_path)
    make_clip(Path("me.MOV"))
    shirt().save("shirt.png")

    def run(*options, engine="bundle", model=None):
        if model:
            monkeypatch.setattr("metafit.cli.run_clip._load", lambda *_: nullcontext(model))
        usual = ["--person", "me.MOV", "--garment", "shirt.png", "-o", "out.mp4"]
        try:
            status = main(["--engine", str(engine), *usual, *options])
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run


def test_it_says_how_many_frames_were_left_undressed_and_why(run):
    Path("out.mp4").write_bytes(b"an earlier result")
    status, said = run(model=Onlooker(problems={5: "turning", 6: "turning"}.get))
    assert status == 0
    assert "wrote out.mp4: 12 frames, 2 left undressed" in said
    assert "undressed (2 frames, first at 0.2 s): because of turning" in said
    assert Path("out.mp4").read_bytes()[4:8] == b"ftyp"


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        (["-o", "out.png"], 1, "ends in .mp4, .mov or .webm"),
        (["-o", "results/"], 1, "ends in .mp4, .mov or .webm"),
        (["-o", "me.MOV"], 1, "would overwrite the input"),
        (["--person", "shirt.png"], 1, "it is a photo"),
        (["--person", "gone.mp4"], 1, "gone.mp4: No such file"),
        (["--garment", "."], 1, "one garment's photo"),
        (["--person", "."], 1, "one clip and one garment's photo"),
        (["--sheet"], 2, "--sheet is for photos"),
        (["--ray"], 2, "--ray is for photos"),
    ],
)
def test_mistakes_are_named_before_a_bundle_is_opened(options, status, cause, run):
    given, said = run(*options)
    assert (given, cause in said) == (status, True), said
    assert sorted(path.name for path in Path().iterdir()) == ["me.MOV", "shirt.png"]


def test_a_bundle_that_cannot_follow_a_person_says_so_before_loading(run, bundle, monkeypatch):
    monkeypatch.setattr("metafit.pipelines.tryon.TryOn.open", None)
    status, said = run("--fit", "pad", engine=bundle)
    assert (status, "video needs" in said) == (1, True), said
    assert not Path("out.mp4").exists()


def test_clips_in_a_folder_of_people_are_not_skipped_in_silence(run, bundle):
    Path("people").mkdir()
    Path("me.MOV").rename("people/me.MOV")
    scene().save("people/me.png")
    status, said = run("--person", "people", "-o", "results", "--fit", "pad", engine=bundle)
    assert (status, "skipping 1 clip in people, such as me.MOV" in said) == (0, True), said


def test_a_missing_extra_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("metafit.video")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(BackendError, match=r"pip install '\.\[video\]'"):
        importlib.import_module("metafit.video")


def test_chromium_shows_the_result_as_it_shows_the_clip(tmp_path):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("google-chrome") or lacking("Chromium")
    clip = make_clip(
        tmp_path / "a.mp4",
        times=[0, 40, 130],
        tags={"color_range": 2, "color_primaries": 12, "color_trc": 1},  # Display P3
        sound=("aac", 44_100, "stereo"),
        sound_times=(0, 0.2),
        prepare=lambda _, video: video.set_display_rotation(90, hflip=True),
    )
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND"
        page = playwright.chromium.launch(executable_path=chromium, args=[offline]).new_page()
        before = page.evaluate(PLAY, base64.b64encode(clip.read_bytes()).decode())
        assert abs(np.subtract(before["colours"], COLOURS)).max() > 100
        for name in ("out.mp4", "out.webm"):
            dress_clip(Onlooker(), clip, "shirt", tmp_path / name)
            after = page.evaluate(PLAY, base64.b64encode((tmp_path / name).read_bytes()).decode())
            assert (after["size"], after["hasSound"]) == ([64, 48], True)
            assert abs(np.subtract(after["colours"], before["colours"])).max() <= 8
