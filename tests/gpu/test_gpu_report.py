"""The report's own logic, with small commands in place of the GPU's."""

import sys
from pathlib import Path

import pytest

from tools import gpu_report
from tools.gpu_report import CHECKOUT, Step, anonymous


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


def test_every_outcome_is_reported_as_it_was(someone, monkeypatch, tmp_path):
    steps = [
        Step("good", python(f"print('made in {tmp_path}/x on gpu-box7')")),
        Step("bad", python("raise SystemExit(3)")),
        Step("dependent", python(""), after="bad"),
        Step("absent", python(""), lacks="a tool"),
        Step("idle", python("print('4 skipped, 2 deselected in 0.1s')")),
    ]
    run = gpu_report.run
    monkeypatch.setattr(gpu_report, "steps", lambda *_: steps)
    monkeypatch.setattr(
        gpu_report, "run", lambda s, m: ("passed", "A GPU\n") if s.title == "GPU" else run(s, m)
    )
    assert gpu_report.main(["-o", str(tmp_path / "report.md")]) == 1
    report = (tmp_path / "report.md").read_text()
    assert report.splitlines()[4:9] == [
        "| good | passed |",
        "| bad | failed with status 3 |",
        "| dependent | not run: needs 'bad' |",
        "| absent | not run: needs a tool |",
        "| idle | not run: every test was skipped |",
    ]
    assert "    made in .../x on ***\n" in report
    assert str(tmp_path) not in report


def test_without_a_gpu_it_says_so_and_writes_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu_report.main(["-o", str(tmp_path / "report.md")]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert not any(tmp_path.iterdir())
