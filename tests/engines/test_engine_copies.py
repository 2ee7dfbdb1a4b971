"""The layouts that spare TensorRT-RTX its copies. The engines are built, not executed."""

import re

import numpy as np
import onnx_ir as ir
import pytest
from small_graphs import PLUGIN, built_layers, flow_level, save

from metafit.engines.tensorrt.layout import avoid_copies
from metafit.plugins.tensorrt.formats import MemoryFormat


@pytest.mark.parametrize(("dtype", "batch"), [("float16", 1), ("float16", "batch"), ("float", 1)])
def test_a_flow_level_has_no_copy(builder, tmp_path, caplog, dtype, batch):
    with built_layers(caplog) as layers:
        builder(max_batch=1 if batch == 1 else 2).build(flow_level(tmp_path, "", dtype, batch))
    warps = [at for at, (_, text) in enumerate(layers) if "[ONNX Layer: warp]" in text]
    assert len(warps) == (1 if batch == 1 else 2)
    for at in warps:
        assert "[ONNX Layer: match]" in layers[at + 1][1]
        assert "Dimensions: [16,56,3,3]" in layers[at + 2][1]  # The convolution's weights.


@pytest.mark.parametrize("flow_is_read", [True, False])
def test_both_results_of_a_step_are_dense(builder, tmp_path, caplog, flow_is_read):
    """Each could be a view into a concatenation. One that nothing reads still needs its memory."""
    text = f"""g (float[1,8,8,6] x, float[1,2,8,6] flow) => (float[1,?,8,6] y) {{
        [step] warped, stepped = metafit.ComposeFlowWarp<{PLUGIN}>(x, flow, flow)
        joined = Concat<axis=1>(warped, {"stepped" if flow_is_read else "flow"})
        y = Conv<pads=[1,1,1,1]>(joined, w) }}"""
    with built_layers(caplog) as layers:
        builder().build(save(tmp_path, text, "float", w=(8, 10, 3, 3)))
    [listed] = (text.partition("Outputs")[2] for kind, text in layers if kind == "custom_layer")
    assert re.findall(r"Strides: \[(\d+),", listed) == [str(8 * 8 * 6), str(2 * 8 * 6)]


def test_without_the_flags_it_has_two(builder, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(
        "metafit.engines.tensorrt.network.avoid_copies", lambda nodes: dict.fromkeys(nodes, 1)
    )
    with built_layers(caplog) as layers:
        builder().build(flow_level(tmp_path))
    kinds = [kind for kind, _ in layers]
    level = ["custom_layer", "kgen", "custom_layer", "runtime_function", "correlation"]
    assert kinds[kinds.index("custom_layer") :][:5] == level


@pytest.mark.parametrize(
    ("reader", "private", "padded"),
    [
        ("", True, True),
        ("Conv(costs, w2)", True, True),
        ("Neg(warped)", False, True),
        ("Neg(costs)", True, False),
        ("Conv(costs, y)", True, False),
        ("Conv(y, costs)", True, False),
        ("Conv<group=7>(costs, w2)", True, False),
    ],
)
def test_no_other_node_meets_a_changed_tensor(tmp_path, reader, private, padded):
    graph = ir.load(flow_level(tmp_path, reader)).graph
    warp, match = avoid_copies([graph.node("warp"), graph.node("match")]).values()
    assert warp == MemoryFormat.HWC | private * MemoryFormat.private(2)
    assert (
        match
        == MemoryFormat.HWC
        | private * MemoryFormat.PRIVATE_FIRST
        | padded * MemoryFormat.PADDED_COSTS
    )


def test_nor_does_the_engines_caller(tmp_path):
    graph = ir.load(flow_level(tmp_path)).graph
    nodes = [graph.node("warp"), graph.node("match")]
    graph.outputs.extend(node.outputs[0] for node in nodes)
    assert list(avoid_copies(nodes).values()) == [MemoryFormat.HWC] * 2


def test_widened_convolutions_keep_the_numbers(tmp_path):
    """Pad stands in for the plugin. A third convolution shares the weights, and not the costs."""
    import onnxruntime

    def run(model, x, zeros):
        model = model.clone()
        node = model.graph.node("match")
        node.op_type, node.domain = "Pad", ""
        feed = {"x": x, "pads": np.array([0, 0, 0, 0, 0, zeros, 0, 0])}
        return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString()).run(None, feed)

    outputs = ", ".join(f"float[1,4,?,?] {name}" for name in "abc")
    text = f"""g (float[1,49,5,4] x, int64[8] pads) => ({outputs}) {{
        [match] costs = metafit.Correlation(x, pads)
        a = Conv(costs, w)  b = Conv<pads=[1,1,1,1]>(costs, w)  c = Conv(x, w) }}"""
    model = ir.load(save(tmp_path, text, "float", w=(4, 49, 3, 3)))
    x = np.random.default_rng(0).normal(size=(1, 49, 5, 4)).astype(np.float32)
    before = run(model, x, 0)
    [layout] = avoid_copies([model.graph.node("match")]).values()
    assert layout.cost_channels == 56
    for new, old in zip(run(model, x, 7), before, strict=True):
        np.testing.assert_allclose(new, old, atol=1e-4)
