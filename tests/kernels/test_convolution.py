"""The convolution kernel against float64, from an ONNX graph: emulated, and on a GPU."""

from contextlib import nullcontext

import numpy as np
import pytest
from kernel_emulator import build_object, link, stage

torch = pytest.importorskip("torch")
pytest.importorskip("cuda.bindings.driver")
ir = pytest.importorskip("onnx_ir")

from metafit.errors import InputError  # noqa: E402
from metafit.graphs.fusion import LAYER  # noqa: E402
from metafit.graphs.walker import execute  # noqa: E402
from metafit.plugins import convolution  # noqa: E402
from metafit.plugins.tensors import DeviceTensor  # noqa: E402
from metafit.runtime.gpu.pytorch_cuda import load_fused  # noqa: E402


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("emulated_torch")
    elif not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU, and PyTorch with CUDA")
    return torch.device(request.param)


class Graph:
    """A graph under construction, with FP16 values drawn from `seed`."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": 18})
        self.inputs = {}

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def given(self, *shape):
        name = f"input_{len(self.inputs)}"
        self.inputs[name] = torch.tensor(self.random.normal(size=shape)).half()
        self.graph.inputs.append(ir.val(name, ir.DataType.FLOAT16, shape))
        return self.graph.inputs[-1]

    def constant(self, *shape, low=-1.0, high=1.0):
        tensor = ir.tensor(self.random.uniform(low, high, shape).astype(np.float16))
        value = ir.val(f"constant_{len(self.graph.initializers)}", const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def add(self, op_type, *inputs, **attributes):
        self.graph.append(node := ir.node(op_type, inputs, attributes))
        return node.outputs[0]

    def check(self, outputs, device):
        """Compare with the graph's own nodes in float64, and return the op types after fusion."""
        from metafit.graphs.ops import apply

        def exactly(node, given):
            result = apply(node, [x.double() for x in given])
            node.outputs[0].shape = ir.Shape(result.shape)
            return result

        self.graph.outputs.extend(outputs)
        expected = execute(self.graph, self.inputs, exactly)
        run = load_fused(ir.Model(self.graph, ir_version=10), device)
        layout = self.pick(torch.channels_last, torch.contiguous_format)
        made = run({name: x.to(device, memory_format=layout) for name, x in self.inputs.items()})
        for name, result in expected.items():
            torch.testing.assert_close(made[name].cpu().double(), result, atol=4e-3, rtol=2e-3)
        return [node.op_type for node in self.graph]


def check_random_layer(seed, device, groups=1):
    g = Graph(seed)
    batch, channels = g.pick(1, 1, 3), g.pick(1, 3, 8, 24, 49, 72)
    filters = 32 * groups - g.pick(0, 0, 8, 13, 30)
    size, stride = g.pick((1, 1), (3, 1), (3, 1), (3, 2), (5, 1), (7, 3), (4, 2), (2, 2))
    doubles, padding = size == 4, 1 if size == 4 else int(g.random.integers(size))
    sides = [max(size - 2 * padding, g.pick(1, 2, 5, 7)) for _ in range(2)]
    counts = (channels, filters) if doubles else (filters, channels)
    bound = 1 / np.sqrt(channels * size**2)
    parameters = [g.constant(*counts, size, size, low=-bound, high=bound), g.constant(filters)]
    x = g.add(
        "ConvTranspose" if doubles else "Conv",
        g.given(batch, channels, *sides),
        *parameters[: g.pick(1, 2, 2)],
        strides=[stride] * 2,
        pads=[padding] * 4,
    )
    sides = [2 * n if doubles else (n + 2 * padding - size) // stride + 1 for n in sides]
    if min(sides) > 1 and g.pick(True, False):
        x = g.add("Add", g.given(batch, filters, *g.pick(sides, sides, [1, 1])), x)

    def activated(value):
        kind = g.pick("Relu", "LeakyRelu", None)
        return (
            g.add(kind, value, **{"alpha": 0.1} if kind == "LeakyRelu" else {}) if kind else value
        )

    x = activated(x)
    norm = [*(g.constant(filters) for _ in range(3)), g.constant(filters, low=0.5, high=2)]
    second = g.pick(("BatchNormalization", x, *norm), ("Add", x, g.constant(1, filters, 1, 1)), ())
    outputs = [x, activated(g.add(*second))][g.pick(0, 1) :] if second else [x]
    assert g.check(outputs, device) == [LAYER]


@pytest.mark.parametrize("tile", convolution.TILES, ids=lambda tile: tile.kernel.name)
def test_random_layers_match_float64_in_every_tile(tile, device, monkeypatch):
    monkeypatch.setattr(convolution, "choose", lambda *_: tile)
    for turn in range(40 if device.type == "cuda" else 8):
        seed = 100 * convolution.TILES.index(tile) + turn
        check_random_layer(seed, device, tile.groups * (1 + turn % 2))


@pytest.mark.parametrize(("sm", "barrier"), [(75, True), (80, False)])
@pytest.mark.usefixtures("emulated_torch")
def test_turing_agrees_and_a_missing_barrier_shows(
    sm, barrier, emulator, emulator_objects, tmp_path, monkeypatch
):
    source = stage(tmp_path) / "convolution.cu"
    if not barrier:
        source.write_text(source.read_text().replace("__syncthreads();", ""))
    objects = emulator_objects | {source.name: build_object(source, sm)}
    other = link(tmp_path / "emulator", objects.values())
    convolve = type(emulator).convolve
    monkeypatch.setattr(type(emulator), "convolve", lambda _, *given: convolve(other, *given))
    monkeypatch.setattr(convolution, "choose", lambda *_: convolution.TILES[2])
    with nullcontext() if barrier else pytest.raises(AssertionError, match="not close"):
        check_random_layer(1, torch.device("cpu"))


def test_two_convolutions_that_are_added_and_padded_results_feed_each_other(device):
    g = Graph(0)
    x = g.given(2, 5, 4, 3)
    first, second = (g.add("Conv", x, g.constant(11, 5, 1, 1)) for _ in range(2))
    last = g.add("Conv", g.add("Add", first, second), g.constant(3, 11, 1, 1, low=-0.2, high=0.2))
    assert g.check([last], device) == [LAYER] * 3


@pytest.mark.parametrize(
    "attributes",
    [{"group": 2}, {"dilations": [2, 2]}, {"strides": [1, 2]}, {"pads": [0, 0, 1, 1]}],
    ids=str,
)
def test_other_convolutions_are_left_to_pytorch(attributes, device):
    g = Graph(0)
    weight = g.constant(4, 4 // attributes.get("group", 1), 3, 3, low=-0.2, high=0.2)
    assert g.check([g.add("Conv", g.given(1, 4, 6, 6), weight, **attributes)], device) == ["Conv"]


def test_a_result_that_is_broadcast_or_read_elsewhere_is_not_fused_further(device):
    g = Graph(0)
    pooled = g.add("Conv", g.given(1, 8, 1, 1), g.constant(8, 8, 1, 1))
    shared = g.add("Conv", g.given(1, 8, 3, 3), g.constant(8, 8, 1, 1))
    outputs = [g.add("Add", pooled, shared), g.add("Relu", shared)]
    assert sorted(g.check(outputs, device)) == ["Add", LAYER, LAYER, "Relu"]


def test_an_overflow_stays_visible_behind_a_relu(device):
    g = Graph(0)
    g.graph.outputs.append(
        g.add("Relu", g.add("Conv", g.given(1, 8, 2, 2), g.constant(8, 8, 1, 1)))
    )
    run = load_fused(ir.Model(g.graph, ir_version=10), device)
    [result] = run({"input_0": torch.full((1, 8, 2, 2), torch.inf, device=device).half()}).values()
    assert not result.isfinite().any()


def test_tensors_past_32_bit_offsets_are_refused():
    huge = DeviceTensor(256, (64, 512, 256, 256), "float16", 512)
    with pytest.raises(InputError, match="split the batch"):
        convolution.argument(convolution.Layer(512, 1), 256, (huge, None, huge, None))
