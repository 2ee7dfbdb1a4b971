"""A build that is interrupted, killed or crashes changes nothing, and leaves nothing for long."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from networks import SIZE
from support import lacking

from metafit.cli.export import main
from metafit.engines.tensorrt.child import ChildBuilder
from metafit.files import replacing_folder, sha256

pytestmark = pytest.mark.usefixtures("quick_traces")

# Runs in the builder's process, and acts from inside a plugin's callback, as a signal would land.
MEDDLER = """
import os, time
from metafit.plugins.tensorrt import reports
def reported(callback):
    def wrapper(*arguments):
        if callback.__name__ == "configure_plugin":
            os.kill({victim}, {number})
            time.sleep(30)
        return callback(*arguments)
    return wrapper
reports.reported = reported
"""


@pytest.mark.parametrize(
    ("victim", "number", "status", "message"),
    [
        ("os.getppid()", signal.SIGINT, 130, "interrupted"),
        ("os.getppid()", signal.SIGTERM, 143, "building the warp engine"),
        ("os.getpid()", signal.SIGSEGV, 1, "TensorRT's builder was ended by SIGSEGV"),
    ],
)
def test_a_signal_inside_tensorrt_ends_the_build(
    victim, number, status, message, bundle, checkpoint_of, tmp_path, monkeypatch, capsys
):
    if not importlib.util.find_spec("tensorrt_rtx"):
        lacking("tensorrt-rtx")
    old = shutil.copytree(bundle, tmp_path / "bundle")
    child = sys.modules[ChildBuilder.__module__]
    meddler = MEDDLER.format(victim=victim, number=int(number))
    paths, _, serve = child._PROGRAM.partition("; from ")
    monkeypatch.setattr(child, "_PROGRAM", f"{paths}{meddler}from {serve}")
    monkeypatch.setattr("metafit.building.build.fit_into_half", lambda model, *_: (model, ()))
    monkeypatch.setattr("metafit.building.build.Trials.half_sums", lambda *_: None)
    others = set(psutil.Process().children())
    command = ["build", str(checkpoint_of("pfafn")), "--backend=tensorrt-rtx", "--gpu=sm_89"]
    try:
        ended = main([*command, "--size={}x{}".format(*SIZE), "-o", str(old)])
    except SystemExit as stop:
        ended = stop.code
    assert ended == status
    assert message in capsys.readouterr().err
    assert set(psutil.Process().children()) <= others
    assert list(tmp_path.iterdir()) == [old]
    assert sha256(old / "manifest.json") == sha256(bundle / "manifest.json")


def test_the_builder_runs_neither_the_users_script_nor_their_folder(tmp_path):
    """multiprocessing would run a script with no `__main__` guard again, and import from here."""
    if not importlib.util.find_spec("tensorrt_rtx"):
        lacking("tensorrt-rtx")
    (tmp_path / "script.py").write_text(
        "from metafit.engines.tensorrt.child import ChildBuilder\n"
        "builder = ChildBuilder('tensorrt-rtx', gpu='sm_89', precision='int8')\n"
        "print(builder.gpu)\n"
        "builder.close()"
    )
    (folder := tmp_path / "downloads").mkdir()
    for module in ("linecache", "multiprocessing", "pickle"):
        (folder / f"{module}.py").write_text("raise SystemExit(9)")
    paths = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, tmp_path / "script.py"]
    ran = subprocess.run(
        command, cwd=folder, env=os.environ | paths, capture_output=True, text=True
    )
    assert (ran.returncode, ran.stdout) == (0, "sm_89\n")
    assert "more launches than fp16" in ran.stderr


def test_an_interruption_that_a_library_drops_still_keeps_the_old_folder(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/old").touch()
    with (
        pytest.raises(KeyboardInterrupt),
        replacing_folder(tmp_path / "out"),
        suppress(KeyboardInterrupt),
    ):
        signal.raise_signal(signal.SIGINT)
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "old"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_killed_builds_draft_is_swept_up_and_a_running_ones_is_not(tmp_path):
    program = (
        "import pathlib, sys; from metafit.files import replacing_folder\n"
        "with replacing_folder(pathlib.Path(sys.argv[1])) as draft:\n"
        "    (draft / 'warp.onnx').touch(); print(flush=True); input()"
    )
    (mine := tmp_path / ".metafit-notes.partial").mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", program, tmp_path / "other"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    ) as other:
        other.stdout.readline()
        with replacing_folder(tmp_path / "out"):
            assert len(list(tmp_path.glob(".*/warp.onnx"))) == 1
        other.kill()
    with replacing_folder(tmp_path / "out"):
        pass
    assert sorted(tmp_path.iterdir()) == [mine, tmp_path / "out"]
