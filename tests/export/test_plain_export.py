"""The correlation op in a module that is not ours, under a plain `torch.onnx.export`."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from support import lacking
from torch import nn

from metafit.errors import BackendError, InputError
from metafit.plugins import torch_onnx
from metafit.plugins.onnx_nodes import function_of
from metafit.plugins.torch_ops import correlation

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Matcher(nn.Module):
    """Concatenates two cost volumes, which TensorRT-RTX would like to make views with gaps."""

    def __init__(self):
        super().__init__()
        self.encode, self.head = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(98, 8, 3, padding=1)

    def forward(self, first, second):
        a, b = self.encode(first), self.encode(second)
        return self.head(torch.cat([correlation(a, b), correlation(b, a)], 1))


def pictures(batch=2, height=12, width=10):
    return tuple(
        torch.randn(2, batch, 3, height, width, generator=torch.Generator().manual_seed(0))
    )


def custom_nodes(model):
    return [node for node in model.graph.node if node.domain == "metafit"]


def assert_runs(model, module, inputs):
    session = onnxruntime.InferenceSession(model)
    [made] = session.run(
        None, {x.name: t.numpy() for x, t in zip(session.get_inputs(), inputs, strict=True)}
    )
    np.testing.assert_allclose(made, module(*inputs).detach(), atol=1e-5)


@pytest.fixture(scope="module", params=[True, False], ids=["dynamo", "torchscript"])
def exported(request, tmp_path_factory):
    module, file = Matcher().eval(), tmp_path_factory.mktemp("plain") / "matcher.onnx"
    axes, names = {0: "batch", 2: "height", 3: "width"}, ["first", "second"]
    free = {"dynamic_shapes" if request.param else "dynamic_axes": dict.fromkeys(names, axes)}
    torch.onnx.export(module, pictures(), file, input_names=names, dynamo=request.param, **free)
    return module, file


def test_stock_onnx_runtime_runs_it_at_any_batch_and_size(exported):
    module, file = exported
    onnx.checker.check_model(file, full_check=True)
    assert len(custom_nodes(onnx.load(file))) == 2
    for shape in ((1, 12, 10), (3, 9, 17)):
        assert_runs(file, module, pictures(*shape))


def test_tensorrt_takes_the_node_as_our_plugin_and_gives_it_dense_tensors(exported, tmp_path):
    try:
        from metafit.engines.tensorrt.builder import EngineBuilder
        from metafit.engines.tensorrt.network import ParsedStage
        from metafit.engines.tensorrt.strides import copy_strided_tensors

        builder = EngineBuilder("tensorrt-rtx", gpu="sm_89", precision="fp32", max_batch=3)
    except BackendError as error:
        lacking(f"TensorRT-RTX ({error})")
    model = onnx.load(exported[1])
    for value in model.graph.input:  # Our builder's profiles free only the batch.
        for axis, side in zip(value.type.tensor_type.shape.dim[2:], (12, 10), strict=True):
            axis.dim_value = side
    onnx.save(model, file := tmp_path / "fixed.onnx")
    stage = ParsedStage(file, linear_io=True)
    stage._model = ir.load(file)  # as exported, with none of our builder's changes
    engine, layers = builder._build(stage)
    stage.check_engine(engine)
    assert "LayerType: custom_layer" in layers
    assert not copy_strided_tensors(stage.custom_nodes, layers)


@pytest.mark.slow
def test_an_exported_program_keeps_the_node_through_optimising_and_saving(tmp_path):
    module = Matcher().eval()
    program = torch.onnx.export(torch.export.export(module, pictures()), optimize=False)
    assert_runs(program.model_proto.SerializeToString(), module, pictures())
    program.optimize()
    program.save(file := tmp_path / "saved.onnx")
    assert len(custom_nodes(onnx.load(file))) == 2
    assert_runs(file, module, pictures())

    # When this fails, the exporter keeps functions, and the workaround can go.
    assert torch_onnx.attach_function_on_saving.cache_info().currsize
    function = function_of("Correlation", program.model.opset_imports[""])
    program.model.functions[function.identifier()] = function
    program.optimize()
    assert not custom_nodes(program.model_proto)


class Bare(nn.Module):
    def forward(self, a, b):
        return correlation(a, b)


@pytest.mark.parametrize(
    ("types", "plugins"),
    [
        ((torch.half, torch.half), onnx.TensorProto.FLOAT16),
        ((torch.half, torch.float), onnx.TensorProto.FLOAT),
        ((torch.double, torch.double), onnx.TensorProto.FLOAT),
    ],
)
def test_the_node_gets_a_type_that_the_plugin_takes(types, plugins, tmp_path):
    inputs = tuple(x.to(dtype) for x, dtype in zip(pictures(), types, strict=True))
    file = tmp_path / "bare.onnx"
    torch.onnx.export(Bare(), inputs, file, input_names=["a", "b"], dynamo=False, opset_version=15)
    [node] = custom_nodes(onnx.load(file))
    assert onnx.helper.get_node_attr_value(node, "result_type") == plugins
    given = {"a": inputs[0].numpy(), "b": inputs[1].numpy()}
    [costs] = onnxruntime.InferenceSession(file).run(None, given)
    torch.testing.assert_close(torch.from_numpy(costs), correlation(*inputs), atol=2e-3, rtol=0)


def test_real_tensors_get_real_costs_while_an_export_is_running(monkeypatch):
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    assert correlation(*torch.ones(2, 1, 1, 1, 1)).sum() == 1


def test_an_opset_that_is_too_old_is_named(tmp_path):
    with pytest.raises(InputError, match="opset_version=15 or more"):
        torch.onnx.export(Bare(), pictures(), tmp_path / "a.onnx", dynamo=False, opset_version=13)
