"""How long `metafit-run` takes to write the first picture of a huge run, and its memory by then.

    python -m benchmarks.first_picture BUNDLE PERSON GARMENT [--side 2032] [--listed]

Copies of the two photos fill the folders. A run of one pair is the yardstick. Linux only.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

COMMAND = "import sys; from metafit.cli.run import main; sys.exit(main())"


def first_picture(args, side, folder):
    """Seconds, and the peak of resident megabytes."""
    options = ["--engine", args.bundle, "-o", folder / "out", "-q"]
    names = []
    for role in ("person", "garment"):
        photo = getattr(args, role)
        names.append([f"{number:06}{photo.suffix}" for number in range(side)])
        (folder / role).mkdir()
        for name in names[-1]:
            shutil.copy(photo, folder / role / name)
        options += [f"--{role}", folder / role]
    if args.listed:
        with (folder / "pairs.txt").open("w") as file:
            file.writelines(f"{person} {garment}\n" for person, garment in product(*names))
        options += ["--pairs", folder / "pairs.txt"]

    start, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, "-c", COMMAND, *options]) as run:
        while not any(folder.glob("out/*.png")):
            assert run.poll() is None, "it ended without a picture"
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{run.pid}/status").read_text()):
                peak = int(found[1]) * 1024
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        run.terminate()
    return seconds, peak / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("bundle", "person", "garment"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--side", type=int, default=2032, help="photos in each folder")
    parser.add_argument("--listed", action="store_true", help="name every pair in a pairs file")
    args = parser.parse_args()
    for side in (1, args.side):
        with tempfile.TemporaryDirectory() as folder:
            seconds, megabytes = first_picture(args, side, Path(folder))
        print(f"{side**2:>11,} pairs: first picture after {seconds:.1f} s, {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
