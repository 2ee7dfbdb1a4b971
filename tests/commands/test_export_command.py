import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from networks import SIZE, narrow_network, save_checkpoint

from metafit.building.options import BuildOptions
from metafit.cli.export import main
from metafit.errors import CheckpointError
from metafit.evaluation.verify import verify

pytestmark = pytest.mark.usefixtures("quick_traces")


@pytest.mark.parametrize("command", ["export", "run", "bench", "serve"])
def test_help_imports_nothing_heavy(command):
    program = f"from metafit.cli.{command} import main; main(['--help'])"
    arguments = [sys.executable, "-X", "importtime", "-c", program]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert f"usage: metafit-{command}" in done.stdout
    assert "argparse" in imported
    assert not imported & {"numpy", "PIL", "torch", "onnx", "fastapi", "ray"}


def test_build_from_two_files_then_verify(checkpoint_of, tmp_path, capsys):
    weights, bundle = checkpoint_of("pfafn"), str(tmp_path / "bundle")
    halves = [f"--{half}={weights}/{half}_model_final.pth" for half in ("warp", "gen")]
    assert main(["build", *halves, "--target=cpu", "--size={}x{}".format(*SIZE), "-o", bundle]) == 0
    built = capsys.readouterr()
    assert "exporting pfafn" in built.err
    assert all(f"\n{stage} " in built.out for stage in ("person", "garment", "warp", "generate"))

    assert main(["verify", bundle]) == 0
    assert main(["verify", bundle, "--checkpoint", str(weights)]) == 0
    assert "\ngenerate " in capsys.readouterr().out
    other = save_checkpoint(narrow_network(seed=1), tmp_path / "other")
    assert main(["verify", bundle, "--checkpoint", str(other)]) == 1
    assert "another checkpoint" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["build", "no-such-folder", "--target=cpu"], "no-such-folder is missing"),
        (["build", "--warp=a.pth"], "both --warp and --gen"),
        (["build", "--target=cpu", "--size=100x64"], "multiples of 32"),
        (["build", "--size=4096x4096"], "from 64 to 2048"),
        (["build", "--target=cpu", "--backend=tensorrt"], "--target cpu runs on"),
        (["build", "--target=cpu", "--gpu=sm_86"], "--target tensorrt"),
        (["build", "--target=cpu", "--dataroot=."], "--pairs"),
        (["onnx", "--precision=int8"], "needs calibration"),
    ],
)
def test_errors_are_short_and_leave_nothing(arguments, cause, tmp_path, capsys):
    assert main([*arguments, "-o", str(tmp_path / "out")]) == 1
    message = capsys.readouterr().err
    assert cause in message
    assert len(message.splitlines()) <= 2
    assert list(tmp_path.iterdir()) == []


def test_a_traceback_on_request(tmp_path):
    with pytest.raises(CheckpointError):
        main(["onnx", "no-such-folder", "-o", str(tmp_path / "a.onnx"), "--traceback"])


def test_verify_from_python(bundle, checkpoint_of, tmp_path):
    verdict = verify(str(bundle), checkpoint_of("pfafn"))
    assert verdict.passed
    assert verdict.probe > verdict.probe_floor == 80
    assert [score.stage for score in verdict.stages] == ["person", "garment", "warp", "generate"]
    failed = verify(tmp_path)
    assert not failed.passed
    assert "is not a bundle" in failed.error


@pytest.mark.parametrize("name", ["bundle/manifest.json", "bundle/warp.onnx", "notes.json"])
def test_verifys_figures_replace_no_other_file(bundle, tmp_path, capsys, name):
    shutil.copytree(bundle, tmp_path / "bundle")
    (tmp_path / "notes.json").write_text('{"mine": true}')
    before = (tmp_path / name).read_bytes()
    assert main(["verify", str(tmp_path / "bundle"), f"--json={tmp_path / name}"]) == 1
    assert "is not an earlier report" in capsys.readouterr().err
    assert (tmp_path / name).read_bytes() == before


def test_the_rebuild_command_keeps_only_paths_inside_the_working_folder():
    paths = {"dataroot": Path("/home/ann/photos"), "pairs": Path("../ann/my pairs.txt")}
    options = BuildOptions(Path("/srv/shop"), (Path("weights/pfafn"),), **paths)
    assert options.command() == (
        "metafit-export build weights/pfafn --dataroot photos --pairs 'my pairs.txt' "
        "--pose none -o shop"
    )
