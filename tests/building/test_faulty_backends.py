"""A build names a faulty back end, and gives one that only rounds too much a more exact graph."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest
import torch
from networks import SIZE, save_checkpoint

from metafit.building import build, builder
from metafit.building.options import BuildOptions
from metafit.errors import AccuracyError, BackendError
from metafit.export import pipeline
from metafit.export.rewrites import winograd
from metafit.graphs.nodes import nodes_of
from metafit.models.lite import PfafnLite
from metafit.runtime.session import open_backend

pytestmark = pytest.mark.usefixtures("quick_traces")


@pytest.fixture
def built(checkpoint_of, tmp_path):
    def built(weights=None, **options):
        weights = (weights or checkpoint_of("pfafn-lite"),)
        options = {"size": SIZE, "corners": "aligned"} | options
        return build.build_bundle(BuildOptions(tmp_path / "bundle", weights, **options))

    return built


@pytest.fixture
def on_a_gpu(monkeypatch):
    """`on_a_gpu(spoil)` makes each GPU back end the CPU's emulation, with its results spoiled."""

    def on_a_gpu(spoil):
        compiler = SimpleNamespace(gpu="sm_89", libraries={}, can_run_here=True)
        compiler.build = lambda file: file.read_bytes()
        graphs, loads = pipeline.stage_graphs, []

        def open_compiler(backend, **_):
            return nullcontext(compiler if backend == "tensorrt" else None)

        def opened(bundle, **_):
            loads.append(bundle)
            backend = open_backend(bundle.with_network(bundle.network, backend="onnxruntime"))
            run = backend.run
            backend.run = lambda *call: [{k: spoil(k, x) for k, x in r.items()} for r in run(*call)]
            return backend

        monkeypatch.setattr(build, "open_compiler", open_compiler)
        monkeypatch.setattr(builder, "has_gpu", lambda: True)
        monkeypatch.setattr(builder, "open_backend", opened)
        monkeypatch.setattr(
            builder, "stage_graphs", lambda m, _, **o: graphs(m, "onnxruntime", **o)
        )
        return loads

    return on_a_gpu


@pytest.mark.parametrize(
    ("backend", "spoiled", "message"),
    [
        ("tensorrt", "flow", "tensorrt engine is at fault.*in stage warp"),
        ("pytorch-cuda", "picture", "pytorch-cuda back end is at fault.*picture is not tryon"),
    ],
)
def test_a_faulty_engine_is_named_and_no_layers_are_searched_for(
    built, on_a_gpu, backend, spoiled, message
):
    loads = on_a_gpu(lambda name, x: np.roll(x, 1, 1) if name == spoiled else x)
    with pytest.raises(AccuracyError, match=message):
        built(backend=backend)
    assert len(loads) == 1


def test_a_sound_engine_is_not(built, on_a_gpu):
    on_a_gpu(lambda name, x: x)
    bundle = built(backend="tensorrt").bundle
    assert bundle.manifest.executed_at_build
    assert bundle.network.fp32_layers == ()


def test_a_gpu_that_fails_is_not_replaced_by_the_emulation(built, on_a_gpu, monkeypatch, tmp_path):
    def failing(*_, **__):
        raise BackendError("cuDNN failed")

    on_a_gpu(None)
    monkeypatch.setattr(builder, "open_backend", failing)
    with pytest.raises(BackendError, match="cuDNN failed"):
        built(backend="onnxruntime-cuda", precision="fp32")
    assert not (tmp_path / "bundle").exists()

    monkeypatch.setattr(builder, "has_gpu", lambda: False)
    assert not built(backend="onnxruntime-cuda", precision="fp32").bundle.manifest.executed_at_build


def test_a_network_that_winograd_takes_under_the_floor_is_built_without_it(built, monkeypatch):
    exact = winograd._transforms

    def coarse(tile, scale):
        transforms = exact(tile, scale)
        return replace(transforms, back=transforms.back * np.float32(1.001))

    monkeypatch.setattr(winograd, "_transforms", coarse)
    monkeypatch.setattr(winograd.use_winograd, "__defaults__", (1, {2: 1}, 2**20))
    result = built(backend="onnxruntime")
    assert min(result.scores).value > 95
    assert pipeline.matches(ir.load(result.bundle.folder / "warp.onnx")).keys() == {
        "expand_instance_norms",
        "transpose_upsampling",
    }


@pytest.mark.slow
def test_a_fresh_network_whose_flat_maps_openvino_normalises_badly(built, tmp_path):
    torch.manual_seed(0)
    network = PfafnLite((8,) * 5, (8,) * 5, (16, 16, 16, 16, 16))
    weights = save_checkpoint(network, tmp_path / "weights")
    result = built(weights, backend="openvino", size=(256, 192), min_psnr=90)
    stage = ir.load(result.bundle.folder / "generate.onnx")
    assert not nodes_of(stage.graph, "InstanceNormalization")
