"""Engines, ONNX Runtime's CUDA provider and `pytorch-cuda` on a real GPU.

A process has one TensorRT library: TensorRT-RTX, which the other tests use, if it is installed.
METAFIT_TEST_TENSORRT=tensorrt picks the other.
"""

import importlib.util
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from metafit import TryOn
from metafit.bundle.manifest import TensorSpec
from metafit.bundle.measures import psnr
from metafit.runtime.session import open_backend

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("real_gpu")]


@pytest.fixture(scope="session")
def library():
    default = "tensorrt-rtx" if importlib.util.find_spec("tensorrt_rtx") else "tensorrt"
    name = os.environ.get("METAFIT_TEST_TENSORRT", default)
    for module in (name.replace("-", "_"), "polygraphy"):
        pytest.importorskip(module)
    return name


@pytest.fixture(scope="session")
def native_library(real_gpu, library, tmp_path_factory):
    from metafit.plugins.native import build_native_plugins

    if not (root := os.environ.get("TENSORRT_ROOT")):
        pytest.skip("TENSORRT_ROOT is not set")
    output = tmp_path_factory.mktemp("native") / "plugins.so"
    build_native_plugins(output, Path(root), sms=[real_gpu.sm])
    return output


@pytest.fixture(params=["python", "native"])
def native_plugins(request):
    return request.getfixturevalue("native_library") if request.param == "native" else None


def reference(op, a, b):
    import torch
    from torch.nn import functional

    a, b = torch.from_numpy(a).double(), torch.from_numpy(b).double()
    height, width = b.shape[2:]
    if op == "Correlation":
        windows = functional.unfold(b, 7, padding=3).unflatten(1, (-1, 49))
        costs = (a.flatten(2)[:, :, None] * windows).mean(1).unflatten(2, (height, width))
        return functional.leaky_relu(costs, 0.25).numpy()
    if op == "ComposeFlow":
        pixels = torch.stack(
            torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy")
        )
        b = (pixels + b) / (torch.tensor([width - 1, height - 1]) / 2)[:, None, None] - 1
    padding = "zeros" if op == "Warp" else "border"
    return functional.grid_sample(a, b.movedim(1, -1), "bilinear", padding, True).numpy()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("op", ["Correlation", "Warp", "ComposeFlow"])
def test_one_layer(library, native_plugins, tmp_path, op, dtype):
    from small_bundles import save_graph, single_stage

    from metafit.engines.tensorrt.builder import EngineBuilder

    attribute, tensors = {
        "Correlation": (", negative_slope=0.25", [(dtype, 24), (dtype, 24), (dtype, 49)]),
        "Warp": (", zero_padding=1", [(dtype, 24), ("float32", 2), (dtype, 24)]),
        "ComposeFlow": ("", [("float32", 2), (dtype, 2), ("float32", 2)]),
    }[op]
    specs = [TensorSpec(n, t, (c, 19, 13)) for n, (t, c) in zip("abc", tensors, strict=True)]
    a, b, c = (f"{s.dtype.removesuffix('32')}[batch,{s.shape[0]},19,13] {s.name}" for s in specs)
    node = f'metafit.{op}<plugin_namespace="metafit", plugin_version="1"{attribute}>'
    graph = save_graph(tmp_path / "only.onnx", f"g ({a}, {b}) => ({c}) {{ c = {node}(a, b) }}")
    builder = EngineBuilder(library, max_batch=3, native_plugins=native_plugins)
    (tmp_path / "only.engine").write_bytes(builder.build(graph))
    bundle = single_stage(
        tmp_path / "only.engine",
        specs[:2],
        specs[2:],
        backend=library,
        gpu=builder.gpu,
        libraries=builder.libraries,
        max_batch=3,
        native_plugins=native_plugins is not None,
    )
    rng = np.random.default_rng(0)
    with closing(open_backend(bundle)) as backend:
        for batch in (1, 3, 2, 3):
            first, second = (rng.normal(size=(batch, *s.shape)).astype(s.dtype) for s in specs[:2])
            items = [{"a": x, "b": y} for x, y in zip(first, second, strict=True)]
            results = [result["c"] for result in backend.run(items, ["c"])]
            tolerance = 4e-3 if specs[2].dtype == "float16" else 1e-4
            np.testing.assert_allclose(results, reference(op, first, second), atol=tolerance)


def check_bundle(folder, cpu_folder, caplog):
    """Building has compared each stage with PyTorch; this adds batches, encodings and threads."""
    rng = np.random.default_rng(0)
    with TryOn.load(cpu_folder) as cpu, TryOn.load(folder) as model:
        assert model.bundle.manifest.executed_at_build
        people, garments = rng.integers(0, 256, (2, 3, *model.size, 3), np.uint8)
        mask = np.zeros(model.size, np.uint8)
        mask[20:70, 10:50] = 255
        shirts = [model.prepare_garment(garment, mask) for garment in garments]
        expected = np.array(cpu.batch(list(zip(people, shirts, strict=True)))) / 127.5
        encoded = model.encode(shirts)

        def worst(call):
            pairs = list(zip(people, encoded if call % 2 else shirts, strict=True))[: 1 + call % 3]
            pictures = np.array(model.batch(pairs)) / 127.5
            return min(map(psnr, pictures, expected))

        with ThreadPoolExecutor(4) as pool:
            assert min(pool.map(worst, range(48))) > 45
    assert "without a CUDA graph" not in caplog.text


@pytest.mark.parametrize(("precision", "max_batch"), [("fp16", 1), ("fp16", 3), ("fp32", 3)])
def test_engine_bundle(library, build, architecture, caplog, precision, max_batch):
    folder = build(architecture, backend=library, precision=precision, max_batch=max_batch)
    check_bundle(folder, build(architecture), caplog)


def test_engine_bundle_with_native_plugins(library, native_library, build, caplog):
    folder = build("pfafn", backend=library, max_batch=3, native_plugins=native_library)
    check_bundle(folder, build("pfafn"), caplog)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_onnxruntime_cuda_bundle(build, architecture, caplog, precision):
    if "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    folder = build(architecture, backend="onnxruntime-cuda", precision=precision, max_batch=3)
    check_bundle(folder, build(architecture), caplog)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_pytorch_cuda_bundle(build, architecture, caplog, precision):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    folder = build(architecture, backend="pytorch-cuda", precision=precision, max_batch=3)
    check_bundle(folder, build(architecture), caplog)
