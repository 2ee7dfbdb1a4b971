"""An FP16 build returns the layers at fault to FP32, and knows what FP16 sums would cost."""

import dataclasses
import importlib.util
import re

import numpy as np
import onnx_ir as ir
import pytest
import torch
from networks import SIZE, narrow_network, save_checkpoint, sign
from support import lacking

from metafit import TryOn
from metafit.bundle import Bundle
from metafit.calibration.half import fit_into_half, with_half_sums
from metafit.cli.export import main
from metafit.graphs.nodes import Editor, set_signature, signature_of, tidy
from metafit.graphs.ops import apply
from metafit.graphs.walker import execute

pytestmark = pytest.mark.usefixtures("quick_traces")

FP16 = ["--precision=fp16", "--size={}x{}".format(*SIZE)]
ON_RTX = ["--backend=tensorrt-rtx", "--gpu=sm_89"]


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    """The narrow network's function, with one tensor a million times as large."""
    network = narrow_network("pfafn-lite")
    block = network.generator.down[1].blocks[0]
    block.norm1.weight *= 1e6
    block.norm1.bias *= 1e6
    block.conv2.weight /= 1e6
    return str(save_checkpoint(network, tmp_path_factory.mktemp("overflowing")))


def test_layers_that_overflow_go_back_to_fp32(overflowing, tmp_path, capsys):
    assert main(["build", overflowing, "--target=cpu", *FP16, "-o", str(tmp_path / "out")]) == 0
    layers = tuple(f"generator.down.1.blocks.0.conv{number}" for number in (1, 2))
    assert f"2 layers returned to fp32: {', '.join(layers)}" in capsys.readouterr().out
    with TryOn.load(tmp_path / "out") as model:
        assert model.bundle.network.fp32_layers == layers
        assert 60 < model.session.probe_score < 100


def test_in_one_onnx_file_too(overflowing, tmp_path, capsys):
    assert main(["onnx", overflowing, *FP16, "-o", str(tmp_path / "out.onnx")]) == 0
    assert "2 layers returned to fp32" in capsys.readouterr().out


@pytest.mark.slow
def test_the_one_touchy_layer_is_found(tmp_path):
    network = narrow_network()
    block = network.generator.up[3].blocks[1]
    # A large offset that the next layer takes away again leaves FP16 few bits for the signal.
    block.norm1.bias += 3000
    block.conv2.weight.zero_()
    block.conv2.weight[:, :2, 1, 1] = torch.tensor([0.5, -0.5])
    weights = str(save_checkpoint(network, tmp_path / "weights"))
    assert main(["build", weights, "--target=cpu", *FP16, "-o", str(tmp_path / "out")]) == 0
    layers = Bundle.open(tmp_path / "out").network.fp32_layers
    assert {f"generator.up.3.blocks.1.conv{number}" for number in (1, 2)} <= set(layers)
    assert len(layers) < 12


@pytest.mark.slow
def test_engines_hold_their_floor_even_with_sums_in_fp16(checkpoint_of, tmp_path, capsys):
    if not importlib.util.find_spec("tensorrt_rtx"):
        lacking("tensorrt-rtx")
    command = ["build", str(checkpoint_of("pfafn")), *FP16, *ON_RTX, "-o", str(tmp_path / "out")]
    assert main([*command, "--min-psnr=76"]) == 0
    assert float(re.search(r"accumulates in FP16.*: (\S+) dB", capsys.readouterr().out)[1]) >= 76
    assert 0 < len(Bundle.open(tmp_path / "out").network.fp32_layers) < 140


def one_convolution(op_type, x, *parameters, **geometry):
    source = ir.val("x", ir.DataType.FLOAT, x.shape)
    graph = ir.Graph([source], [], nodes=[], opset_imports={"": 18}, name="layer")
    graph.outputs.append(Editor(graph).add(op_type, source, *parameters, **geometry))
    graph.outputs[0].name = "y"
    tidy(model := ir.Model(graph, ir_version=10))
    sign(graph)
    return model, {"x": torch.from_numpy(x)}


@pytest.mark.parametrize("seed", range(12))
def test_sums_in_fp16_are_exact_on_small_whole_numbers(seed):
    random = np.random.default_rng(seed)
    op_type, channels = ("Conv", "ConvTranspose")[seed % 2], int(random.integers(1, 40))
    kernel, (top, left) = random.integers(1, 5, 2), random.integers(0, 2, 2).tolist()
    widths = (channels, 3) if seed % 2 else (3, channels)
    model, inputs = one_convolution(
        op_type,
        random.integers(-2, 3, (1, channels, 9, 10)).astype(np.float32),
        random.integers(-2, 3, (*widths, *kernel)).astype(np.float32),
        pads=[top, left, top, left],
        strides=random.integers(1, 3, 2).tolist(),
        dilations=random.integers(1, 3, 2).tolist(),
    )
    assert torch.equal(with_half_sums(model, inputs, 16)["y"], execute(model.graph, inputs)["y"])


@pytest.mark.parametrize(("channels", "expected"), [(8, 2048), (16, 2050), (32, 2052)])
def test_sums_in_fp16_lose_what_is_small_beside_them(channels, expected):
    x = np.zeros((1, 32, 1, 1), np.float32)
    x[0, ::8, 0, 0] = 2048, 1, 1, 1  # above 2048, FP16 has even numbers only
    model, inputs = one_convolution("Conv", x, np.ones((1, 32, 1, 1), np.float32))
    assert with_half_sums(model, inputs, channels)["y"].item() == expected


@pytest.mark.parametrize(("op_type", "groups"), [("Conv", 1), ("Conv", 4), ("ConvTranspose", 1)])
def test_a_bias_takes_back_the_mean_error_of_its_rounded_weights(op_type, groups):
    rng = np.random.default_rng(0)
    x = np.ones((1, 8, 12, 12), np.float32) * rng.uniform(1, 3, (8, 1, 1)).astype(np.float32)
    weight = rng.standard_normal((8, 8 // groups, 4, 4), np.float32)
    geometry = {"group": groups, "strides": [2, 2], "pads": [1] * 4}
    model, inputs = one_convolution(op_type, x, weight, np.zeros(8, np.float32), **geometry)
    set_signature(model.graph, dataclasses.replace(signature_of(model.graph), outputs=()))
    exact = execute(model.graph, inputs)["y"]
    corrected, _ = fit_into_half(model, model, [inputs], lambda _: 1, 50)

    def mean_error(graph):
        def with_rounded_weight(node, given):
            return apply(node, [given[0], given[1].half().float(), given[2]])

        errors = execute(graph, inputs, with_rounded_weight)["y"] - exact
        return errors[..., 2:-2, 2:-2].mean((2, 3)).abs().max()

    assert mean_error(corrected.graph) < mean_error(model.graph) / 20
