"""The report's own logic, with small commands in place of the GPU's."""

import re
import sys
import tomllib
import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest

from tools import gpu_report
from tools.gpu_report import CHECKOUT, PARTS, Step, anonymous


@pytest.fixture
def someone(monkeypatch):
    monkeypatch.setattr(gpu_report.platform, "node", lambda: "gpu-box7.lab.example")
    monkeypatch.setattr(gpu_report.getpass, "getuser", lambda: "a.user")
    monkeypatch.setattr(Path, "home", lambda: Path("/home/A User"))


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        (f"{CHECKOUT}/src/metafit/bundle.py:3", "./src/metafit/bundle.py:3"),
        ("'/home/A User/secret project/x.py'", "'.../x.py'"),
        ('File "/mnt/client/venv/torch/nn.py", line 2', 'File ".../nn.py", line 2'),
        ("../../client/lib/site.py:10: in f", ".../site.py:10: in f"),
        (r"C:\Users\someone\model.py", ".../model.py"),
        ("--basetemp=/scratch/t1/pytest", "--basetemp=TMP/pytest"),
        ("a.user@gpu-box7.lab.example, GPU-BOX7", "***@***, ***"),
        ("12 GB/s, 3 pictures/s, tests/gpu/conftest.py", None),
    ],
)
def test_no_place_or_name_is_left(someone, text, clean):
    assert anonymous(text, Path("/scratch/t1")) == (clean or text)


def python(script):
    return [sys.executable, "-c", script]


@pytest.fixture
def a_gpu(monkeypatch):
    monkeypatch.setattr(gpu_report, "PROBE", "print('A GPU'); print('pytorch-cuda')")
    monkeypatch.setattr(gpu_report, "_machine", str)


def with_parts(monkeypatch, **parts):
    monkeypatch.setattr(gpu_report, "parts", lambda *_: dict.fromkeys(PARTS, ()) | parts)


def test_every_outcome_is_reported_as_it_was(someone, a_gpu, monkeypatch, tmp_path):
    steps = [
        Step("good", python(f"print('made in {tmp_path}/x on gpu-box7')")),
        Step("bad", python("raise SystemExit(3)")),
        Step("dependent", python(""), after="bad"),
        Step("absent", python(""), lacks="a tool"),
        Step("idle", python("print('4 skipped, 2 deselected in 0.1s')")),
    ]
    with_parts(monkeypatch, job=steps)
    assert gpu_report.main(["-o", str(tmp_path / "report.md")]) == 1
    report = (tmp_path / "report.md").read_text()
    assert report.splitlines()[3] == "Main job: failed."
    assert report.splitlines()[7:12] == [
        "| good | passed |",
        "| bad | failed with status 3 |",
        "| dependent | not run: needs 'bad' |",
        "| absent | not run: needs a tool |",
        "| idle | not run: every test was skipped |",
    ]
    assert "    made in .../x on ***\n" in report
    assert str(tmp_path) not in report


@pytest.mark.parametrize(("lacks", "verdict"), [("", "passed"), ("fastapi", "not run in full")])
def test_the_first_lines_say_what_ran(a_gpu, monkeypatch, tmp_path, capsys, lacks, verdict):
    with_parts(monkeypatch, job=[Step("a", python("")), Step("b", python(""), lacks)])
    assert gpu_report.main(["-o", str(tmp_path / "report.md")]) == 0
    backend, job = (tmp_path / "report.md").read_text().splitlines()[2:4]
    assert backend.startswith("Back end: pytorch-cuda, ")
    assert job == f"Main job: {verdict}."
    assert capsys.readouterr().out.startswith(backend)


def test_steps_import_the_kits_wheels_for_this_python(a_gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_report, "KIT", tmp_path)
    for version, source in ("{}.{}".format(*sys.version_info), ""), ("2.7", "print 1"):
        gpu_report.wheel_folder(version).mkdir()
        with zipfile.ZipFile(gpu_report.wheel_folder(version) / "a.whl", "w") as wheel:
            wheel.writestr("carried.py", source)
    with_parts(monkeypatch, job=[Step("a", python("import carried"))])
    assert gpu_report.main(["-o", str(tmp_path / "report.md")]) == 0


@pytest.mark.parametrize("checkpoint", [None, Path("weights")])
@pytest.mark.parametrize("backend", gpu_report.MEANS)
def test_each_part_can_run_alone(backend, checkpoint, tmp_path):
    options = Namespace(checkpoint=checkpoint, size=None, corners=None)
    parts = gpu_report.parts(backend, tmp_path, options)
    assert tuple(parts) == PARTS
    for steps in parts.values():
        for index, step in enumerate(steps):
            assert step.after in ("", *(earlier.title for earlier in steps[:index]))


def test_a_wrong_picture_or_none_fails_the_comparison(tmp_path):
    from drawn_photos import scene
    from PIL import Image

    from tools.job_checks import compare, compare_composites

    folders = [tmp_path / name for name in ("first", "same", "other")]
    assert not compare(*folders[:2])
    for folder, seed in zip(folders, (0, 0, 1), strict=True):
        folder.mkdir()
        Image.fromarray(np.asarray(scene(seed))).save(folder / "a.png")
    assert compare(*folders[:2])
    assert not compare(*folders[1:])
    assert not compare_composites(*folders[1:])
    with Image.open(folders[1] / "a.png") as picture:
        picture.paste(0, (0, 0, picture.width, picture.height // 100 + 1))  # as a hem that moved
        picture.save(folders[1] / "a.png")
    assert (compare(*folders[:2]), compare_composites(*folders[:2])) == (False, True)


def test_the_server_is_asked_and_its_picture_checked(bundle, tmp_path, capsys):
    pytest.importorskip("fastapi")
    from drawn_photos import scene, shirt
    from PIL import Image

    from metafit import TryOn
    from tools.job_checks import request

    files = [tmp_path / f"{name}.png" for name in ("person", "garment", "expected")]
    with TryOn.load(bundle) as model:
        pictures = scene(), shirt(), model(scene(), shirt())
    for picture, file in zip(pictures, files, strict=True):
        Image.fromarray(np.asarray(picture)).save(file)
    assert request(bundle, *files)
    assert "POST /tryon: 200" in capsys.readouterr().out


def test_a_part_out_of_time_is_stopped(tmp_path):
    outcome, _ = gpu_report.run(Step("slow", python("import time; time.sleep(600)")), 0, tmp_path)
    assert outcome.startswith("failed: its part ran out of time")


def test_a_step_does_not_take_a_folder_of_tests_for_a_library(monkeypatch, tmp_path):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    outcome, output = gpu_report.run(
        Step("path", python("import sys; print(sys.path)")), 600, tmp_path
    )
    assert outcome == "passed"
    assert str(CHECKOUT / "tests") not in output


def test_nothing_in_tests_has_the_name_of_a_library():
    """pytest puts tests/ on the path, where a folder stands in for a library that is absent."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    lists = [project["dependencies"], *project["optional-dependencies"].values()]
    libraries = {re.match(r"[\w-]+", line)[0].replace("-", "_") for ls in lists for line in ls}
    for file in CHECKOUT.glob("src/**/*.py"):
        libraries.update(re.findall(r"^ *(?:from|import) (\w+)", file.read_text(), re.MULTILINE))
    importable = [*CHECKOUT.glob("tests/*"), *CHECKOUT.glob("tests/*/*.py")]
    assert not {path.stem for path in importable} & (libraries | sys.stdlib_module_names)


def test_without_a_gpu_it_says_so_and_writes_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu_report.main(["-o", str(tmp_path / "report.md")]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert not any(tmp_path.iterdir())
