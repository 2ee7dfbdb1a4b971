import json

import pytest

from metafit import TryOn
from metafit.bench.benchmark import Workload
from metafit.bench.timing import WARM_UPS, Latency, interleaved
from metafit.cli.bench import main
from metafit.errors import AccuracyError


def test_percentiles_and_throughput():
    latency = Latency.of([ms / 1000 for ms in range(101)], batch=2)
    assert (latency.p50_ms, latency.p90_ms, latency.p99_ms) == pytest.approx((50, 90, 99))
    assert latency.pictures_per_second == pytest.approx(40)


def test_timers_take_turns_and_warm_ups_do_not_count():
    calls = []

    def timer(name):
        return lambda: calls.append(name) or (9 if calls.count(name) <= WARM_UPS else 1)

    latencies = interleaved({name: timer(name) for name in "ab"}, batch=1, runs=2)
    assert calls == ["a", "b"] * (WARM_UPS + 2)
    assert latencies["b"] == Latency(2, 1000, 1000, 1000, 1)


@pytest.mark.parametrize(
    ("reuse", "encoders"),
    [("none", "person garment"), ("garment", "person"), ("person", "garment"), ("both", "")],
)
def test_only_the_stages_that_run_are_timed(build, reuse, encoders, capsys):
    bundle = build("pfafn", backend="onnxruntime", max_batch=3)
    assert (
        main([f"--engine={bundle}", f"--reuse={reuse}", "--batch=2", "--runs=2", "--json=-"]) == 0
    )
    report = json.loads(capsys.readouterr().out)
    assert list(report["stages"]) == [*encoders.split(), "warp", "generate"]
    assert report["end_to_end"]["runs"] == report["device_only"]["runs"] == 2
    assert report["psnr_db"] > 80
    assert report["peak_host_bytes"] > 10**7
    assert {"device", "onnxruntime", "precision"} <= report["setting"].keys()


def test_the_table_and_a_batch_over_the_limit(bundle, capsys):
    assert main([f"--engine={bundle}", "--runs=1"]) == 0
    table = capsys.readouterr().out
    assert all(word in table for word in ("p99 ms", "end to end", "device only", "peak memory"))
    assert main([f"--engine={bundle}", "--batch=2"]) == 1
    assert "--max-batch 2" in capsys.readouterr().err


def test_a_wrong_picture_is_not_timed(bundle, monkeypatch):
    with TryOn.load(bundle) as model:
        work = Workload.of(model.session, 1, "none")
        right = work()
        monkeypatch.setattr(Workload, "__call__", lambda _: [right[0] // 2])
        with pytest.raises(AccuracyError):
            work.check()


@pytest.mark.slow
def test_compare_runs_every_cpu_peer(build, checkpoint_of, tmp_path, capsys):
    engine, chart, report = f"--engine={build('pfafn')}", tmp_path / "a.svg", tmp_path / "a.json"
    assert main([engine, "--compare", str(checkpoint_of("pfafn-lite"))]) == 1
    assert "another checkpoint; give that one with --compare" in capsys.readouterr().err
    outputs = [f"--chart={chart}", f"--json={report}"]
    assert main([engine, "--compare", str(checkpoint_of("pfafn")), "--runs=2", *outputs]) == 0
    entries, table = json.loads(report.read_text())["entries"], capsys.readouterr().out
    assert len(entries) == 5
    for entry in entries:
        assert entry["psnr_db"] > 90
        assert entry["name"] in table
        assert entry["name"] in chart.read_text()
