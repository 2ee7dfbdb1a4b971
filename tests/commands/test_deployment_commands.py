"""`metafit-export plugins` and `triton`: that their options reach the functions behind them."""

from pathlib import Path
from unittest import mock

import pytest

from metafit.cli.export import main


def test_triton_lays_out_a_bundle(bundle, tmp_path):
    assert main(["triton", str(bundle), "-o", str(tmp_path / "repository")]) == 0
    assert (tmp_path / "repository" / "tryon" / "config.pbtxt").is_file()


def test_plugins_takes_its_headers_from_the_environment(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TENSORRT_ROOT", str(tmp_path))
    assert main(["plugins", "-o", str(tmp_path / "plugins.so")]) == 1
    assert f"{tmp_path} has no include/" in capsys.readouterr().err


def test_plugins_reads_each_spelling_of_a_gpu():
    options = ["--gpu", "sm_86", "8.9", "--gpu", "SM120", "--tensorrt-root", "sdk", "--nvcc", "cc"]
    with mock.patch("metafit.plugins.native.build_native_plugins") as build:
        assert main(["plugins", "-o", "out.so", *options]) == 0
    build.assert_called_once_with(Path("out.so"), Path("sdk"), sms=[86, 89, 120], nvcc="cc")
    with pytest.raises(SystemExit):
        main(["plugins", "-o", "out.so", "--gpu", "ampere"])
