import shutil

import pytest
from kernel_emulator import build_object, link, stage
from support import lacking


@pytest.fixture(scope="session")
def emulator_objects(tmp_path_factory):
    """The object file of each kernel source, and of the emulator itself."""
    if not shutil.which("g++"):
        lacking("g++")
    folder = stage(tmp_path_factory.mktemp("emulator"))
    return {path.name: build_object(path) for path in [*folder.glob("*.cu"), *folder.glob("*.cpp")]}


@pytest.fixture(scope="session")
def emulator(emulator_objects, tmp_path_factory):
    return link(tmp_path_factory.mktemp("ampere") / "emulator", emulator_objects.values())


@pytest.fixture
def emulated_torch(emulator, monkeypatch):
    """Sends PyTorch's CPU tensors down the GPU path, to the emulator."""
    import torch

    from metafit.plugins import convolution, torch_cuda, torch_ops
    from metafit.plugins.tensors import Step

    def launch(operation, first, second, result, option, *step):
        step = Step(*map(torch_cuda.describe, step)) if step else None
        emulator.launch(
            operation, *map(torch_cuda.describe, (first, second, result)), option, 1, step
        )

    def launch_layer(layer, parameters, *tensors):
        operands = torch_cuda.operands_of(tensors)
        tile = convolution.choose(layer, operands.result, 1)
        emulator.convolve(layer, parameters.numpy(), operands, tile)

    monkeypatch.setattr(torch_cuda, "launch", launch)
    monkeypatch.setattr(torch_cuda, "launch_layer", launch_layer)
    monkeypatch.setattr(torch_ops, "_has_kernel", lambda t: t.dtype in (torch.half, torch.float))
