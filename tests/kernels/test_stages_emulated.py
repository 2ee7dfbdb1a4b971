"""A whole FP16 network as `pytorch-cuda` runs it, with the kernels' own source emulated."""

from collections import Counter

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("cuda.bindings.driver")
pytest.importorskip("onnxscript")

from networks import SIZE, narrow_network, traced  # noqa: E402

from metafit.bundle.measures import psnr  # noqa: E402
from metafit.export.pipeline import optimised, stage_graphs  # noqa: E402
from metafit.plugins import torch_cuda  # noqa: E402
from metafit.runtime.gpu.pytorch_cuda import load_fused  # noqa: E402


@pytest.mark.slow
@pytest.mark.parametrize("corners", ["aligned", "unaligned"])
def test_the_kernels_give_the_networks_picture(request, monkeypatch, corners):
    network = narrow_network(corners=corners)
    pixels = network.probe(SIZE)
    expected = network.answer(pixels)["tryon"]
    stages = stage_graphs(optimised(traced(network)), "pytorch-cuda", half=True)
    request.getfixturevalue("emulated_torch")  # Only now, or the module would use the kernels too.
    emulate, results = torch_cuda.launch, Counter()

    def launch(operation, first, second, result, *others):
        results[operation, torch_cuda.memory_format(result) == torch.channels_last] += 1
        emulate(operation, first, second, result, *others)

    monkeypatch.setattr(torch_cuda, "launch", launch)
    tensors = {name: torch.tensor(array)[None] for name, array in pixels.items()}
    for stage in stages:
        tensors |= load_fused(stage.model, torch.device("cpu"))(tensors)
    assert results.total() == 16
    assert results["correlation", True] == 5  # Only channels-last maps reach the tensor cores.
    assert psnr(tensors["tryon"][0].numpy(), expected) > 50
