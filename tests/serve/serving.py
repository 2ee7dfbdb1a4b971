"""A real `metafit-serve` on a free loopback port."""

import contextlib
import subprocess
import sys
import threading
import time

import httpx
from drawn_photos import shirt, shirt_mask

HOSTILE_ID = "<img src=x onerror=alert(1)> & 100%?"
PATIENCE = 90  # seconds; only a hang should run into it


def make_catalog(folder):
    shirt((20, 60, 160)).save(folder / "blue.png")
    shirt_mask().save(folder / "blue_mask.png")
    shirt((20, 120, 60)).save(folder / f"{HOSTILE_ID}.png")
    (folder / "torn.jpg").write_bytes(b"not a photo")
    return folder


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def client_of(url):
    """A connection for each request: the server may close an idle one just as it is reused."""
    return httpx.Client(
        base_url=url, headers={"Connection": "close"}, trust_env=False, timeout=PATIENCE
    )


def metric(client, name):
    """The value of `metafit_NAME`, with any labels as /metrics writes them."""
    lines = client.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"metafit_{name} "))


@contextlib.contextmanager
def running_server(bundle, *flags, first=""):
    """Yields the process and its URL. `process.printed` gathers its later lines.

    `first` is Python that runs before it.
    """
    program = f"{first}\nimport sys; from metafit.cli.serve import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "--engine", bundle, "--port", "0", *flags]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        reader = threading.Thread(target=lambda: [*map(process.printed.append, process.stdout)])
        try:
            printed, process.printed = "", []
            while "serving on " not in printed:
                line = process.stdout.readline()
                assert line, printed
                printed += line
            reader.start()
            yield process, printed.split()[-1]
        finally:
            process.kill()
            if reader.ident:
                reader.join()
