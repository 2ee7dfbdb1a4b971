"""On a real Ray cluster, which each run starts for itself on loopback."""

import ipaddress
import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from shop import FOLDERS, inodes, pictures, stock
from support import lacking

from metafit.cli.run import main
from metafit.machine import usable_cores

try:
    import psutil
    import ray  # noqa: F401
except ImportError:
    lacking("the ray extra and psutil")

if usable_cores() < 2:
    lacking("two cores")

PATIENCE = 600  # seconds; only a hang should run into it


def command(bundle, *options):
    return ["--engine", str(bundle), "--threads", "1", *FOLDERS, *options]


# Every Python of the cluster runs this at its start. Once a third of the pictures are there, a
# worker that is about to write another leaves its id in held/, and waits until the gate is gone.
HOLD_WRITERS = """
import os, pathlib, sys, time
here = pathlib.Path(__file__).parent

def hold(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".partial"):
        while (here / "gate").exists() and len(os.listdir(here.parent / "out")) > 32:
            (here / "held" / str(os.getpid())).touch()
            time.sleep(0.1)

sys.addaudithook(hold)
"""


def check_private(cluster):
    sockets = []
    for process in cluster:
        with suppress(psutil.NoSuchProcess):  # Ray ends its idle workers when it likes
            assert "dashboard.py" not in "".join(process.cmdline())
            sockets += process.net_connections()
    assert sockets
    for each in sockets:
        assert ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:")).is_loopback, each


@pytest.mark.slow
def test_two_workers_match_a_local_run_though_one_is_killed(bundle, tmp_path, monkeypatch):
    stock(tmp_path, people=12, garments=8)
    monkeypatch.chdir(tmp_path)
    Path("test_img/p0.jpg").write_text("no photo")
    assert main(command(bundle, "-o", "local")) == 1
    out, held, gate, log = Path("out"), Path("site/held"), Path("site/gate"), Path("log")
    out.mkdir()
    (out / "p1__g0.png").hardlink_to("local/p1__g0.png")

    Path("cachetools.py").write_text("raise ImportError('the working folder was imported')")
    held.mkdir(parents=True)
    gate.touch()
    Path("site/sitecustomize.py").write_text(HOLD_WRITERS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setenv("RAY_worker_niceness", "0")  # or a busy machine starves the workers
    monkeypatch.setenv("RAY_raylet_start_wait_time_s", str(PATIENCE))
    script = (
        "import sys; from metafit.cli.run import main; from metafit.batch import ray_render; "
        "ray_render._FIRST_ROUND = 90; sys.exit(main())"  # so that there is a second
    )
    options = command(bundle, "-o", "out", "--ray", "--workers", "2")
    with (
        log.open("w") as stderr,
        psutil.Popen([sys.executable, "-P", "-c", script, *options], stderr=stderr) as driver,
    ):
        try:
            deadline = time.monotonic() + PATIENCE
            while len(workers := [int(file.name) for file in held.iterdir()]) < 2:
                assert driver.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            cluster = {process.pid: process for process in driver.children(recursive=True)}
            check_private([driver, *cluster.values()])
            assert 16 < len(inodes(out)) < 88
            cluster[workers[0]].kill()
            gate.unlink()
            driver.communicate(timeout=PATIENCE)
        finally:
            gate.unlink(missing_ok=True)
            if driver.poll() is None:
                driver.kill()

    errors = log.read_text()
    assert driver.returncode == 1
    assert "8 of 96 pairs failed" in errors
    assert "Traceback" not in errors
    assert pictures(out) == pictures(Path("local"))
    assert inodes(out)["p1__g0.png"] == inodes(Path("local"))["p1__g0.png"]
    here, there = (Path(folder, "metafit-failures.csv").read_text() for folder in ("local", "out"))
    assert there == here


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
    ("machines", "on_a_gpu", "workers", "threads", "pool"),
    [
        ([{"CPU": 2}], 0, None, None, (1, 2, 0)),
        ([{"CPU": 2}], 0, 2, None, (2, 1, 0)),
        ([{}, {"CPU": 16}, {"CPU": 6}], 0, None, None, (5, 4, 0)),
        ([{"CPU": 8}, {"CPU": 8}], 0, 1, None, (1, 8, 0)),
        ([{"CPU": 6}, {"CPU": 6}], 0, 3, None, (3, 3, 0)),
        ([{"CPU": 4}, {"CPU": 32, "GPU": 4}], 4, None, None, (8, 4, 0.5)),
        ([{"CPU": 64, "GPU": 1}], 4, None, None, (4, 16, 0.25)),
        ([{"CPU": 64, "GPU": 1}], 1, None, None, (1, 64, 1)),
        ([{"CPU": 16, "GPU": 1}], 4, 6, None, (6, 2, 0.1666)),
        ([{"CPU": 16, "GPU": 1}], 4, None, 8, (2, 8, 0.5)),
        ([{"CPU": 2, "GPU": 4}], 4, None, None, (2, 1, 1)),
        ([{"CPU": 2, "GPU": 1}], 4, 3, None, None),
        ([{"CPU": 8}], 4, None, None, None),
        ([{"CPU": 8}], 0, 3, 4, None),
    ],
)
def test_workers_fit_the_machines(machines, on_a_gpu, workers, threads, pool):
    from metafit.batch.ray_render import size_pool
    from metafit.errors import BackendError

    if pool:
        assert size_pool(machines, on_a_gpu, workers, threads) == pool
    else:
        with pytest.raises(BackendError, match="has room for"):
            size_pool(machines, on_a_gpu, workers, threads)
