"""The report's own logic, with small commands in place of the GPU's."""

import re
import sys
import tomllib
from pathlib import Path

import pytest

from tools import gpu_report
from tools.gpu_report import CHECKOUT, JOB, PARTS, Step, anonymous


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
    run = gpu_report.run
    monkeypatch.setattr(
        gpu_report, "run", lambda s, t: ("passed", "A GPU\n") if s.title == "GPU" else run(s, t)
    )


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
    with_parts(monkeypatch, tests=steps)
    assert gpu_report.main(["-o", str(tmp_path / "report.md")]) == 1
    report = (tmp_path / "report.md").read_text()
    assert report.splitlines()[3] == "Main job: not run."
    assert report.splitlines()[7:12] == [
        "| good | passed |",
        "| bad | failed with status 3 |",
        "| dependent | not run: needs 'bad' |",
        "| absent | not run: needs a tool |",
        "| idle | not run: every test was skipped |",
    ]
    assert "    made in .../x on ***\n" in report
    assert str(tmp_path) not in report


@pytest.mark.parametrize(
    ("absent", "means"),
    [
        (set(), "engines of TensorRT."),
        ({"tensorrt"}, "engines of TensorRT-RTX."),
        ({"tensorrt", "tensorrt_rtx"}, "CUDA graph. No engine is built, for want of tensorrt."),
        ({"onnxscript"}, "CUDA graph. No engine is built, for want of onnxscript."),
        ({"msgspec"}, "CUDA graph. No engine is built, for want of msgspec."),
    ],
)
def test_the_first_lines_say_which_path_ran(a_gpu, monkeypatch, tmp_path, capsys, absent, means):
    monkeypatch.setattr(gpu_report, "_lacking", lambda *names: ", ".join(absent & set(names)))
    monkeypatch.setattr(gpu_report, "_lacking_ort", lambda: "onnxruntime-gpu")
    monkeypatch.setattr(gpu_report, "_machine", str)
    with_parts(monkeypatch, job=[Step(JOB, python(""))])
    assert gpu_report.main(["-o", str(tmp_path / "report.md")]) == 0
    path, job = (tmp_path / "report.md").read_text().splitlines()[2:4]
    assert path.endswith(means)
    assert job == "Main job: passed."
    assert capsys.readouterr().out.startswith(path)


@pytest.mark.parametrize("backend", gpu_report.MEANS)
def test_each_part_can_run_alone(backend, tmp_path):
    parts = gpu_report.parts(backend, tmp_path, tmp_path)
    assert tuple(parts) == PARTS
    for steps in parts.values():
        for index, step in enumerate(steps):
            assert step.after in ("", *(earlier.title for earlier in steps[:index]))
    assert ("--engine" in parts["job"][-1].command) == (backend != "pytorch")


def test_a_part_out_of_time_is_stopped():
    outcome, _ = gpu_report.run(Step("slow", python("import time; time.sleep(600)")), 0)
    assert outcome.startswith("failed: its part ran out of time")


def test_a_step_does_not_take_a_folder_of_tests_for_a_library(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    outcome, output = gpu_report.run(Step("path", python("import sys; print(sys.path)")), 600)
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
