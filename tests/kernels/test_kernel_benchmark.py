"""The benchmark's checks and report, with the emulator for a GPU and a made-up clock."""

from dataclasses import replace

import pytest
import torch

from benchmarks import kernels
from metafit.plugins import torch_cuda

SMALL = {
    str(small): small
    for problem in kernels.PROBLEMS
    for small in [replace(problem, shape=(1, min(problem.shape[1], 8), 3, 5))]
}


@pytest.fixture(autouse=True)
def _made_up_clock(monkeypatch):
    monkeypatch.setattr(kernels, "captured", lambda job: job)
    monkeypatch.setattr(kernels, "time_interleaved", lambda jobs: dict.fromkeys(jobs, 2.0))


@pytest.mark.usefixtures("emulated_torch")
@pytest.mark.parametrize("name", SMALL)
def test_kernel_and_plain_pytorch_pass_the_check(name):
    rows = kernels.measure(SMALL[name], "cpu", compiled=False)[:2]
    assert [(row.contender, row.failure) for row in rows] == [("metafit", None), ("PyTorch", None)]
    moved = sum(tensor.nbytes for tensor in SMALL[name].tensors("cpu"))
    assert rows[0].gigabytes_per_second == pytest.approx(moved / 2e-6 / 1e9)
    assert "2.0" in kernels.format_row(rows[0], 1.0)


@pytest.mark.parametrize("spoilt", [torch.nan, torch.inf, 5.0])
def test_one_wrong_value_is_reported_and_not_timed(monkeypatch, spoilt):
    problem = next(iter(SMALL.values()))

    def launch(operation, first, second, result, option):
        result.copy_(problem.plain(first, second))[0, 3, 1, 1] = spoilt

    monkeypatch.setattr(torch_cuda, "launch", launch)
    ours = kernels.measure(problem, "cpu", compiled=False)[0]
    assert ours.microseconds is None
    assert "wrong result" in kernels.format_row(ours, 1.0)


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="Nothing was measured"):
        kernels.main([])
