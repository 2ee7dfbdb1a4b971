"""Time every feature through every way in, on small and large photos (Linux).

    python -m benchmarks.end_to_end --engine BUNDLE [--photos DIR] [--rows REGEX]
                                    [--release SOURCE_DIR ITS_BUNDLE]

Times are medians, in ms for each picture. With `--release`, both versions take each row in turns.
The gain is then in CPU time for a replay on one thread, and otherwise in time on the clock.
It exits with 1 if a row of this checkout fails or misses its target.
"""

import argparse
import random
import re
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import groupby, islice
from pathlib import Path

from benchmarks.end_to_end.photos import Photos
from benchmarks.end_to_end.rows import ONE_THREAD, ROWS, TWO_THREADS, TWO_THREADS_TARGET, Row
from benchmarks.end_to_end.version import CHECKOUT, Timing, Version
from metafit.machine import processor_name, usable_cores

_FOLDERS = {"person": "people", "garment": "garments"}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--engine", type=Path, required=True, metavar="BUNDLE")
    add("--release", type=Path, nargs=2, metavar=("SOURCE_DIR", "BUNDLE"))
    add("--photos", type=Path, metavar="DIR", help="with people/ and garments/ (default: drawn)")
    add("--rows", default="", metavar="REGEX", help="such as '^(run|server)' or 'known.*jpeg'")
    add("--rounds", type=int, default=3, help="default: 3, and a third of that for folders")
    add("--scale", type=int, default=1, help="times as many people and requests, for a GPU")
    add("--seed", type=int, default=0, help="picks the photos")
    add(
        "--keep", type=Path, metavar="DIR", help="keep the photos that are made here, for next time"
    )
    return parser.parse_args()


def originals(folder: Path | None, scratch: Path, seed: int) -> dict[str, list[Path]]:
    if folder is None:
        from tools.drawing import poster

        folder = scratch / "drawn"
        for name, pictures in (("people", [poster.person()]), ("garments", poster.tops())):
            (folder / name).mkdir(parents=True)
            for number, picture in enumerate(pictures):
                picture.save(folder / name / f"{number}.jpg", quality=95)
    files = {role: sorted((folder / name).iterdir()) for role, name in _FOLDERS.items()}
    return {role: random.Random(seed).sample(found, len(found)) for role, found in files.items()}


def accepted(versions: list[Version], role: str, files: list[Path]) -> Iterator[Path]:
    return (file for file in files if all(each.accepts(role, file.resolve()) for each in versions))


def in_turns(row: Row, versions: list[Version], photos: Photos, args) -> list[Timing | str]:
    """Give each version's median for one picture, or why it failed."""
    threads = row.threads or max(4, usable_cores())
    requests = args.scale * (3 * threads if row.way == "replay" else 1 if threads == 1 else threads)
    rounds = args.rounds
    if row.way == "run" and row.folders != (1, 1):
        row = row._replace(folders=(args.scale * row.folders[0], row.folders[1]))
        rounds = max(1, rounds // 3)
    warm_ups = row.way != "run" or row.feature == "one pair"
    row, samples, failures = row._replace(threads=threads), {v: [] for v in versions}, {}
    for turn in range(-warm_ups, rounds):
        for version in versions[:: 1 if turn % 2 else -1]:
            try:
                if version not in failures:
                    timing = version.measure(row, photos, threads if turn < 0 else requests)
                    samples[version] += [timing] * (turn >= 0)
            except (RuntimeError, ImportError) as error:
                failures[version] = " ".join(str(error).split())
    return [failures.get(version) or _median(samples[version]) for version in versions]


def _median(samples: list[Timing]) -> Timing:
    each = [(x.seconds / x.pictures, x.cpu_seconds / x.pictures) for x in samples]
    return Timing(*map(statistics.median, zip(*each, strict=True)), 1)


def report(row: Row, ours: Timing | str, release: Timing | str | None = None) -> bool:
    """Print a row, and return whether it is in order."""
    if isinstance(ours, str):
        print(f"{row.name:<52} failed: {ours}", flush=True)
        return False
    line = f"{row.name:<52}{1e3 * ours.seconds:8.1f}{1e3 * ours.cpu_seconds:8.1f}"
    is_met = True
    if isinstance(release, Timing):
        by_cpu = row.way == "replay" and row.threads == 1
        gain = release[by_cpu] / ours[by_cpu]
        line += f"{1e3 * release.seconds:10.1f}{1e3 * release.cpu_seconds:8.1f}{gain:6.2f}×"
        is_met = gain >= row.target
        line += f"  {'meets' if is_met else 'MISSES'} {row.target}×" * bool(row.target)
    print(line + ("    the release fails" if isinstance(release, str) else ""), flush=True)
    return is_met


def main() -> int:
    args = arguments()
    rows = [row for row in ROWS if re.search(args.rows, row.name)]
    copies = [(CHECKOUT / "src", args.engine), *filter(None, [args.release])]
    print(f"{processor_name()}, {usable_cores()} cores")
    print(
        f"{'':<52}{'ms':>8}{'CPU':>8}", f"{'release':>9}{'CPU':>8}{'gain':>7}" * bool(args.release)
    )
    results, in_order = {}, True
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        scratch = Path(name)

        def started(way: str) -> list[Version]:
            stack.close()  # One way's processes end before the next way's start.
            places = (scratch / way / str(number) for number in range(2))
            return [stack.enter_context(Version(*x, next(places))) for x in copies]

        versions, chosen = started("choosing"), originals(args.photos, scratch, args.seed)
        for side, (role, files) in enumerate(chosen.items()):
            most = max((row.folders[side] for row in rows), default=0)
            chosen[role] = list(islice(accepted(versions, role, files), most))
        (made := (args.keep or scratch / "photos").resolve()).mkdir(parents=True, exist_ok=True)
        for way, its_rows in groupby(rows, lambda row: row.way):
            versions = started(way)
            for row in its_rows:
                results[row] = in_turns(row, versions, Photos(chosen, made), args)
                in_order &= report(row, *results[row])
    one, two = (results.get(row, [""])[0] for row in (ONE_THREAD, TWO_THREADS))
    if isinstance(one, Timing) and isinstance(two, Timing):
        gain = one.seconds / two.seconds
        print(f"two threads give {gain:.2f}× one; the target is {TWO_THREADS_TARGET}×")
        in_order &= gain >= TWO_THREADS_TARGET
    return int(not in_order)


if __name__ == "__main__":
    sys.exit(main())
