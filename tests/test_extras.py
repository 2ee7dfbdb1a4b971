"""The command that a missing library prints leaves a working environment."""

import re
import tomllib
from pathlib import Path

import pytest

from metafit import extras
from metafit.errors import BackendError

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
DECLARED = PROJECT["optional-dependencies"]

CPU = {"onnxruntime": "1.32.0"}
CUDA = {"onnxruntime-gpu": "1.32.0", "cuda-bindings": "13.0.3"}
CUDA_12 = {"onnxruntime-gpu": "1.26.0", "cuda-bindings": "12.9.4"}
COLAB = {"torch": "2.11.0+cu128"}
AFRESH = "pip uninstall -y onnxruntime onnxruntime-gpu && "


def packages(extra):
    for requirement in DECLARED[extra]:
        name, within = re.match(r"([\w-]+)(?:\[(.*?)\])?", requirement).groups()
        if name == "metafit":
            yield from (package for part in within.split(",") for package in packages(part))
        else:
            yield name


@pytest.mark.parametrize("extra", ["cuda", "tensorrt", "tensorrt-rtx"])
@pytest.mark.parametrize("twin", ["", "-cu12"])
def test_a_back_end_with_export_has_one_onnx_runtime(extra, twin):
    names = [*packages("export"), *packages(extra + twin)]
    expected = "onnxruntime-gpu" if extra == "cuda" else "onnxruntime"
    assert [name for name in names if name.startswith("onnxruntime")] == [expected]


@pytest.mark.parametrize(
    ("installed", "extra", "module", "commands"),
    [
        ({}, "serve", "fastapi", ["pip install '.[serve]'"]),
        ({}, "export", "torch", ["pip install '.[export,cpu]'"]),
        ({"torch": "2.13.0"}, "export", "onnxruntime", ["pip install '.[cpu]'"]),
        (CPU, "export", "torch", ["pip install '.[export]'"]),
        (CUDA, "export", "torch", ["pip install '.[export]'"]),
        (CUDA_12, "export", "torch", ["pip install '.[export,kernels-cu12]'"]),
        (CUDA, "cpu", "openvino", ["pip install openvino"]),
        (CUDA_12, "export", "onnxruntime", [f"{AFRESH}pip install '.[cuda-cu12]'"]),
        (CUDA_12, "tensorrt", "tensorrt", ["pip install '.[kernels-cu12]' tensorrt-cu12"]),
        (
            CPU | {"torch": "2.13.0"},
            "tensorrt",
            "tensorrt",
            ["pip install '.[tensorrt]'", "pip install '.[tensorrt-cu12]'"],
        ),
        (COLAB, "tensorrt", "tensorrt", ["pip install '.[tensorrt-cu12]'"]),
        (COLAB, "pytorch-cuda", "cuda", ["pip install '.[pytorch-cuda-cu12]'"]),
        ({"torch": "2.13.0+cu130"}, "tensorrt", "tensorrt", ["pip install '.[tensorrt]'"]),
        (CPU, "cuda", "cuda", [f"{AFRESH}pip install '.[{e}]'" for e in ("cuda", "cuda-cu12")]),
    ],
)
def test_the_remedy_suits_what_is_installed(monkeypatch, installed, extra, module, commands):
    monkeypatch.setattr(extras, "installed_version", installed.get)
    local = installed.get("torch", "").partition("+cu")[2]
    monkeypatch.setattr(extras, "torch_cuda", lambda: int(local[:2]) if local else None)
    with pytest.raises(BackendError) as caught, extras.needs_extra(extra):
        raise ModuleNotFoundError(name=module)
    assert re.findall(r": (pip [^;)]+)", str(caught.value)) == commands
    assert ("3.8 GB" in str(caught.value)) == (extra == "tensorrt")
    for names in re.findall(r"\[(.*?)\]", str(caught.value)):
        assert set(names.split(",")) <= set(DECLARED)


@pytest.mark.parametrize(("stated", "cuda"), [("'12.8'", 12), ("'13.0'", 13), ("None", None)])
def test_pytorchs_cuda_is_read_from_its_files(stated, cuda, tmp_path, monkeypatch):
    """PyPI's builds do not have it in their version."""
    for name, text in {
        "torch-2.10.0.dist-info/METADATA": "Name: torch\nVersion: 2.10.0\n",
        "torch/version.py": f"__version__ = '2.10.0'\ncuda: Optional[str] = {stated}\nhip = '6.4'",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(extras, "bindings_cuda", lambda: None)
    assert extras.installed_cuda() == cuda


def test_each_gpu_extra_has_its_twin():
    assert {f"{name}-cu12" for name in extras.GPU_EXTRAS} == {n for n in DECLARED if "cu12" in n}
