"""What every narrow network is taken through. Each build compares itself with PyTorch."""

import importlib.util

import pytest
from calibration_support import write_dataroot
from networks import SIZE, narrow_network, traced
from support import lacking

from metafit.bundle import Bundle
from metafit.cli.export import main
from metafit.export.pipeline import matches, optimised
from metafit.graphs.nodes import nodes_of

BUILDS = [
    ("openvino", "fp32"),
    pytest.param("tensorrt-rtx", "fp16", marks=pytest.mark.slow),
    *(
        pytest.param(*build, marks=pytest.mark.slow)
        for build in [("openvino", "int8"), ("onnxruntime", "int8"), ("tensorrt-rtx", "int8")]
    ),
]


def rewrites_matched(architecture):
    model = optimised(traced(narrow_network(architecture)))
    assert not nodes_of(model.graph, "GridSample")
    return {name: count for name, count in matches(model).items() if count}


def assert_it_builds(checkpoint, backend, precision, folder):
    options = [f"--backend={backend}", f"--precision={precision}", "--size={}x{}".format(*SIZE)]
    if backend == "tensorrt-rtx":
        if not importlib.util.find_spec("tensorrt_rtx"):
            lacking("tensorrt-rtx")
        options += ["--gpu=sm_89", "--max-batch=2"]
    if precision == "int8":
        photos = write_dataroot(folder, range(8))
        options += ["--min-psnr=30", *(f"--{name}={path}" for name, path in photos.items())]
    assert main(["build", str(checkpoint), *options, f"-o{folder / 'bundle'}"]) == 0
    network = Bundle.open(folder / "bundle").network
    assert (network.precision, network.fp32_layers) == (precision, ())
