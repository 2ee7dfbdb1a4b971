"""On a real Ray cluster, which each run starts for itself on loopback."""

import ipaddress
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from shop import FOLDERS, inodes, pictures, stock
from support import lacking

from metafit.cli.run import main

try:
    import psutil
    import ray  # noqa: F401
except ImportError:
    lacking("the ray extra and psutil")

if (os.cpu_count() or 1) < 2:
    lacking("two cores")


def command(bundle, *options):
    return ["--engine", str(bundle), "--threads", "1", *FOLDERS, *options]


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def test_two_workers_match_a_local_run_though_one_is_killed(bundle, tmp_path, monkeypatch):
    stock(tmp_path, people=20, garments=12)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_worker_niceness", "0")  # or a busy machine starves the workers
    Path("test_img/p7.jpg").write_text("no photo")
    assert main(command(bundle, "-o", "local")) == 1
    out = Path("out")
    out.mkdir()
    (out / "p0__g0.png").hardlink_to("local/p0__g0.png")

    script = "import sys; from metafit.cli.run import main; sys.exit(main())"
    options = command(bundle, "-o", "out", "--ray", "--workers", "2")
    with psutil.Popen([sys.executable, "-c", script, *options], stderr=subprocess.PIPE) as driver:
        try:
            wait_for(lambda: len(inodes(out)) > 80, driver)
            cluster = driver.children(recursive=True)
            workers = [process for process in cluster if "_Worker" in "".join(process.cmdline())]
            assert len(workers) == 2
            max(workers, key=lambda worker: worker.cpu_times().user).kill()  # surely at work
            assert len(inodes(out)) < 228, "the run was over before the kill"

            alive = [process for process in (driver, *cluster) if process not in workers]
            sockets = [each for process in alive for each in process.net_connections()]
            assert sockets
            for each in sockets:
                address = ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:"))
                assert address.is_loopback, each
            assert not any("dashboard.py" in "".join(process.cmdline()) for process in alive)
            errors = driver.communicate(timeout=600)[1].decode()
        finally:
            if driver.poll() is None:
                driver.kill()

    assert driver.returncode == 1
    assert "12 of 240 pairs failed" in errors
    assert "Traceback" not in errors
    assert pictures(out) == pictures(Path("local"))
    assert inodes(out)["p0__g0.png"] == inodes(Path("local"))["p0__g0.png"]
    here, there = (Path(folder, "metafit-failures.csv").read_text() for folder in ("local", "out"))
    assert there.replace(f"photo {Path.cwd()}/", "photo ") == here


def test_a_wrong_address_is_named(bundle, tmp_path, monkeypatch, capsys):
    stock(tmp_path, people=1, garments=1)
    monkeypatch.chdir(tmp_path)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert main(command(bundle, "-o", "out", "--ray", address)) == 1
        assert f"no Ray cluster answers at {address}" in capsys.readouterr().err
        assert main(command(bundle, "-o", "out", "--ray", f"ray://{address}")) == 1
        assert "HOST:PORT" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("machines", "on_gpu", "workers", "threads", "pool"),
    [
        ([{"CPU": 2}], False, None, None, (1, 2)),
        ([{"CPU": 2}], False, 2, None, (2, 1)),
        ([{}, {"CPU": 16}, {"CPU": 6}], False, None, None, (5, 4)),
        ([{"CPU": 8}, {"CPU": 8}], False, 1, None, (1, 8)),
        ([{"CPU": 6}, {"CPU": 6}], False, 3, None, (3, 3)),
        ([{"CPU": 4}, {"CPU": 32, "GPU": 4}], True, None, None, (4, 1)),
        ([{"CPU": 8}], True, None, None, None),
        ([{"CPU": 8}], False, 3, 4, None),
    ],
)
def test_workers_fit_the_machines(machines, on_gpu, workers, threads, pool):
    from metafit.batch.ray_render import size_pool
    from metafit.errors import BackendError

    if pool:
        assert size_pool(machines, on_gpu, workers, threads) == pool
    else:
        with pytest.raises(BackendError, match="has room for"):
            size_pool(machines, on_gpu, workers, threads)
