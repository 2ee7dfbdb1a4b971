"""The single file that `metafit-export onnx` writes, as a stock runtime sees it."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from graphs import Draft, op_counts, run
from networks import SIZE, narrow_network

from metafit.bundle.measures import psnr
from metafit.cli.export import main
from metafit.errors import BuildError
from metafit.export.precision import convert_to_half, emulate_half
from metafit.graphs.nodes import nodes_of
from metafit.models.drawn_probe import figure_and_shirt
from metafit.models.warping import WarpingNetwork

pytestmark = pytest.mark.usefixtures("quick_traces")


@pytest.fixture
def export(architecture, checkpoint_of, tmp_path):
    def export(*flags):
        file = tmp_path / "tryon.onnx"
        size = "{}x{}".format(*SIZE)
        assert not main(
            ["onnx", str(checkpoint_of(architecture)), "--size", size, "-o", str(file), *flags]
        )
        onnx.checker.check_model(file, full_check=True)
        return file

    return export


def pair(architecture, mirrored=False):
    pixels = {
        name: np.flip(x, 1).copy() if mirrored else x for name, x in figure_and_shirt(SIZE).items()
    }
    inputs = zip(("person", "garment", "mask"), WarpingNetwork.inputs(pixels).values(), strict=True)
    expected = narrow_network(architecture).answer(pixels)["tryon"]
    return {name: value.numpy() for name, value in inputs}, expected


def test_custom_nodes_carry_a_function_and_a_plugin_namespace(export, architecture):
    file = export()
    model = ir.load(file)
    assert op_counts(model)["Correlation"] == 5
    assert model.opset_imports[""] < 20
    assert [value.name for value in model.graph.outputs] == ["tryon"]
    for node in (node for node in model.graph if node.domain):
        assert node.attributes["plugin_namespace"].value == "metafit"
        assert node.op_identifier() in model.functions
    inputs, expected = pair(architecture)
    [tryon] = onnxruntime.InferenceSession(file).run(["tryon"], inputs)
    assert psnr(tryon[0], expected) > 100
    assert b"site-packages" not in file.read_bytes()
    assert b"CastLike" not in file.read_bytes()
    assert model.metadata_props["input.mask"] == "mask, 0 or 1, of the garment photo; NCHW"


def test_a_portable_file_has_no_custom_node_and_takes_a_batch(export, architecture):
    file = export("--portable", "--dynamic-batch", "--all-outputs")
    model = onnx.load(file)
    assert not model.functions
    assert b"CastLike" not in file.read_bytes()
    assert {node.domain for node in model.graph.node} == {""}
    inputs, expected = zip(pair(architecture), pair(architecture, mirrored=True), strict=True)
    batch = {name: np.concatenate([item[name] for item in inputs]) for name in inputs[0]}
    tryon, *others = onnxruntime.InferenceSession(file).run(None, batch)
    assert psnr(tryon, expected) > 100
    answer = narrow_network(architecture).answer(figure_and_shirt(SIZE))
    names = ["flow", "warped_garment", "warped_mask", "blend_mask"]
    assert [value.name for value in model.graph.output] == ["tryon", *names]
    assert all(psnr(made[0], answer[name]) > 80 for name, made in zip(names, others, strict=True))


def test_fp16_has_half_convolutions_and_float_flows_and_reaches_60_db(export, architecture):
    model = ir.load(export("--precision", "fp16"))
    half, single = ir.DataType.FLOAT16, ir.DataType.FLOAT
    convolutions = nodes_of(model.graph, "Conv", "ConvTranspose", "Correlation")
    assert {value.dtype for node in convolutions for value in node.inputs} == {half}
    flows = [node.inputs[1] for node in nodes_of(model.graph, "Warp")]
    flows += [node.outputs[0] for node in nodes_of(model.graph, "ComposeFlow")]
    assert {value.dtype for value in (*flows, *model.graph.inputs, *model.graph.outputs)} == {
        single
    }

    inputs, expected = pair(architecture)
    [as_stock] = run(model, inputs).values()
    emulate_half(model)
    [rounded] = run(model, inputs).values()
    assert 60 < psnr(rounded[0], expected) < 100
    assert psnr(as_stock[0], expected) > 60


def chain_of_convolutions(*biases):
    draft = Draft(0)
    x = draft.input("x", 1, 1, 1, 1)
    for bias in biases:
        x = draft.add("Conv", x, np.ones((1, 1, 1, 1), np.float32), np.array([bias], np.float32))
    model = draft.model(x)
    convert_to_half(model)
    return model


@pytest.mark.parametrize(("biases", "expected"), [((2048, -2048), 0), ((6e4, 6e4, -6e4), np.inf)])
def test_emulation_really_rounds_between_nodes(biases, expected):
    model = chain_of_convolutions(*biases)
    emulate_half(model)
    [result] = run(model, {"x": np.full((1, 1, 1, 1), 0.5, np.float32)}).values()
    assert result.item() == expected


def test_a_weight_that_fp16_cannot_hold_is_refused():
    with pytest.raises(BuildError, match="overflows FP16"):
        chain_of_convolutions(1e5)
