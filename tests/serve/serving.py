"""A real `metafit-serve` on a free loopback port."""

import contextlib
import subprocess
import sys

from drawn_photos import shirt, shirt_mask

HOSTILE_ID = "<img src=x onerror=alert(1)> & 100%?"
PATIENCE = 300  # seconds; only a hang should run into it


def make_catalog(folder):
    shirt((20, 60, 160)).save(folder / "blue.png")
    shirt_mask().save(folder / "blue_mask.png")
    shirt((20, 120, 60)).save(folder / f"{HOSTILE_ID}.png")
    (folder / "torn.jpg").write_bytes(b"not a photo")
    return folder


@contextlib.contextmanager
def running_server(bundle, *flags):
    """Yields the process and its URL."""
    program = "import sys; from metafit.cli.serve import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "--engine", bundle, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            printed = ""
            while "serving on " not in printed:
                line = process.stderr.readline()
                assert line, printed
                printed += line
            yield process, printed.split()[-1]
        finally:
            process.kill()
