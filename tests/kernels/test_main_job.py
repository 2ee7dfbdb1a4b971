"""The GPU report's main job on the CPU: emulated kernels, and a graph that replays recorded ops."""

import io
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from metafit.models.generator import ResidualGenerator  # noqa: E402
from metafit.models.pfafn import Pfafn  # noqa: E402
from metafit.plugins import torch_cuda  # noqa: E402
from tools import job_inputs, main_job  # noqa: E402

SIZE = (64, 64)


def _first(result):
    return result[0] if isinstance(result, tuple) else result


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it runs no Python of the network again, and writes the same tensors."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        call = partial(op, *arguments, **options or {})
        result = call()
        assert op is not torch.ops.aten._local_scalar_dense.default, "a capture cannot wait"
        if isinstance(_first(result), torch.Tensor) and not op.is_view:
            self.steps.append(lambda: _first(result).copy_(_first(call())))
        return result

    def replay(self):
        for step in self.steps:
            step()


@pytest.fixture
def launches(emulated_torch, monkeypatch):
    """Puts all of the GPU's path on the CPU, and counts the launches."""
    counts, capturing, emulate = Counter(), [], torch_cuda.launch

    def launch(operation, *arguments):
        if capturing and operation != "correlation":  # That one is an op, and recorded as such.
            capturing[0].steps.append(partial(launch, operation, *arguments))
        elif counts["captures"]:  # Warming up computes nothing that is kept.
            counts[operation] += 1
            emulate(operation, *arguments)

    @contextmanager
    def capture(graph):
        capturing.append(graph)
        with graph:
            yield
        capturing.clear()
        counts["captures"] += 1

    monkeypatch.setattr(main_job, "GPU", "cpu")
    monkeypatch.setattr(torch_cuda, "launch", launch)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    return counts


@pytest.fixture
def network():
    return job_inputs.randomise(Pfafn((8,) * 5, 8, (16, 8, 8), ResidualGenerator((8,) * 5)))


@pytest.mark.parametrize(("corners", "other"), [("aligned", "unaligned"), ("unaligned", "aligned")])
def test_one_graph_with_three_kernels_dresses_each_pair(launches, network, corners, other):
    network.corners = corners
    pairs = dict(list(job_inputs.drawn_pairs(SIZE).items())[:2])
    pairs["drawn_1"][2][:] = 255  # A mask up to the frame shows what lies beyond it.
    jobs = main_job.graph_jobs(network, pairs)
    pictures = {name: main_job.as_picture(job()) for name, job in jobs.items()}
    assert launches == {"captures": 1, "correlation": 10, "warp": 22, "compose_flow": 18}
    assert main_job.check(pictures, network, pairs)
    network.corners = other
    assert not main_job.check(pictures, network, pairs)


def test_a_picture_that_is_not_finite_is_no_picture():
    with pytest.raises(SystemExit, match="NaN"):
        main_job.as_picture(np.full((1, 3, 2, 2), np.nan, np.float16))


def test_a_bundle_passes_with_its_own_checkpoint_alone(
    bundle, checkpoint_of, network, tmp_path, monkeypatch, capsys
):
    from networks import SIZE

    monkeypatch.setattr(job_inputs, "reference_data", lambda: None)
    monkeypatch.setattr(job_inputs, "drawn_pairs", partial(job_inputs.drawn_pairs, SIZE))
    options = [f"--engine={bundle}", f"-o{tmp_path / 'pictures'}", "--runs=1"]
    assert main_job.main([str(checkpoint_of("pfafn")), *options]) == 0
    assert len({file.read_bytes() for file in tmp_path.glob("pictures/*.png")}) == 6
    assert "1.0x  PyTorch, eager" in capsys.readouterr().out
    job_inputs.write_checkpoint(network, tmp_path)
    assert main_job.main([str(tmp_path), *options]) == 1


def test_the_floor_is_the_builds():
    from metafit.bundle.measures import PSNR

    assert PSNR.floors["fp16"] == main_job.FLOOR_DB


def test_pillow_reads_the_png():
    from PIL import Image

    picture = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    np.testing.assert_array_equal(Image.open(io.BytesIO(main_job.png(picture))), picture)
