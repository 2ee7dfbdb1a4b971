"""Each of the build's and the benchmark's own checks catches a fault that no other does."""

import pytest
from networks import SIZE

from metafit.building.build import build_bundle
from metafit.building.options import BuildOptions
from metafit.cli.bench import main as bench
from metafit.cli.export import main
from metafit.errors import AccuracyError
from metafit.export import pipeline
from metafit.graphs.nodes import nodes_of
from metafit.runtime.host import HostBackend

pytestmark = pytest.mark.usefixtures("quick_traces")


def spoil_batches(monkeypatch, spoil):
    """Single pairs stay right."""
    run = HostBackend.run

    def spoiled(self, items, *arguments, **options):
        results = run(self, items, *arguments, **options)
        return spoil(results) if len(items) > 2 else results

    monkeypatch.setattr(HostBackend, "run", spoiled)


def test_a_full_batch_whose_last_item_is_its_neighbours_fails_the_build(
    checkpoint_of, tmp_path, monkeypatch
):
    spoil_batches(monkeypatch, lambda results: [*results[:-1], results[-2]])
    options = {"backend": "onnxruntime", "size": SIZE, "max_batch": 3}
    with pytest.raises(AccuracyError, match=r"back end is at fault.*in stage warp"):
        build_bundle(BuildOptions(tmp_path / "bundle", (checkpoint_of("pfafn"),), **options))


def test_a_wrong_onnx_file_is_not_written(checkpoint_of, tmp_path, monkeypatch, capsys):
    def drop_an_activation(model):
        nodes_of(model.graph, "Relu")[-1].op_type = "Identity"

    monkeypatch.setattr(pipeline, "REWRITES", (drop_an_activation,))
    size, file = "--size={}x{}".format(*SIZE), tmp_path / "tryon.onnx"
    assert main(["onnx", str(checkpoint_of("pfafn")), size, "-o", str(file)]) == 1
    assert "from PyTorch's, under 80 dB" in capsys.readouterr().err
    assert not file.exists()


def test_a_batch_under_the_floor_is_not_timed(build, monkeypatch, capsys):
    def by_a_quarter_level(results):  # too little for the check of the 8-bit picture
        return [{**r, "tryon": r["tryon"] + 0.002} if "tryon" in r else r for r in results]

    bundle = build("pfafn", backend="onnxruntime", max_batch=3)
    spoil_batches(monkeypatch, by_a_quarter_level)
    assert bench([f"--engine={bundle}", "--batch=3", "--runs=1"]) == 1
    assert "60 dB from PyTorch's, under 80 dB" in capsys.readouterr().err
