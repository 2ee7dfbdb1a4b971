"""The one download that a build makes."""

import pytest

from metafit.errors import CheckpointError
from metafit.models.blazepose import pose_files


def test_it_runs_no_pip_from_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "pip.py").write_text("open('ran', 'w')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    with pytest.raises(CheckpointError, match=r"pip could not download.*mediapipe"):
        pose_files()
    assert not (tmp_path / "ran").exists()
