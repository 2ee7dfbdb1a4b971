import math
import subprocess
import sys

import numpy as np
import pytest

from metafit import machine
from metafit.machine import peak_memory_bytes

CHILD = "from metafit.machine import peak_memory_bytes; print(peak_memory_bytes())"


def test_peak_memory_is_not_inherited_from_the_parent():
    held = np.ones(300_000_000, np.uint8)
    assert peak_memory_bytes() > held.nbytes
    assert 1e6 < int(subprocess.check_output([sys.executable, "-c", CHILD])) < held.nbytes


V2_STAT = "anon 300\nfile 600\nshmem 20\nanon_thp 200\nactive_anon 300\n"
V1_STAT = "cache 9\nrss 9\ntotal_cache 600\ntotal_rss 300\ntotal_rss_huge 200\ntotal_shmem 20\n"
V1_OWN = "5:cpu,cpuacct:/docker/ab\n4:memory:/docker/ab\n1:name=systemd:/docker/ab\n0::/\n"


@pytest.mark.parametrize(
    ("own", "limits", "spare"),
    [
        ("0::/\n", {"memory.max": 1000}, 680),
        ("0::/\n", {"memory.max": "max"}, math.inf),
        ("0::/pod/box\n", {"pod/memory.max": 900, "pod/box/memory.max": "max"}, 580),
        ("0::/pod/box\n", {"pod/memory.max": 900, "pod/box/memory.max": 500}, 180),
        (V1_OWN, {"memory/memory.limit_in_bytes": 1000}, 680),
        (V1_OWN, {"memory/docker/ab/memory.limit_in_bytes": 800}, 480),
        (None, {}, math.inf),
    ],
)
def test_a_containers_spare_memory_ignores_cached_files(tmp_path, monkeypatch, own, limits, spare):
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    if own:
        (tmp_path / "own").write_text(own)
    for name, limit in limits.items():
        (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{limit}\n")
        file.with_name("memory.stat").write_text(V1_STAT if own == V1_OWN else V2_STAT)
    assert machine.spare_container_bytes() == spare


@pytest.mark.parametrize(
    ("own", "files", "cores", "threads"),
    [
        ("0::/\n", {"cpu.max": "250000 100000"}, 3, 3),
        ("0::/\n", {"cpu.max": "max 100000"}, 64, 64),
        ("0::/pod/box\n", {"pod/cpu.max": "50000 100000", "pod/box/cpu.max": "max 100000"}, 1, 1),
        (V1_OWN, {"cpu/cpu.cfs_quota_us": 1200000, "cpu/cpu.cfs_period_us": 100000}, 12, 12),
        (V1_OWN, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64, 64),
        ("0::/\n", {"memory.max": 10**9, "memory.stat": "anon 450000000"}, 64, 5),
        ("0::/\n", {"memory.max": 10**9, "memory.stat": "anon 990000000"}, 64, 1),
    ],
)
def test_a_containers_limits_bound_the_threads(tmp_path, monkeypatch, own, files, cores, threads):
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (machine.usable_cores(), machine.pool_threads()) == (cores, threads)
