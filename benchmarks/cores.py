"""What a second core is worth, for one pair and for a batch, with the cores' placement.

    python -m benchmarks.cores BUNDLE [--beside OTHER_SRC OTHER_BUNDLE]

`--beside` times one pair of another checkout in turns with this one. The encoders always run.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from benchmarks.placement import placement, round_trip_ns
from metafit.bundle import Bundle
from metafit.machine import wall_clock
from metafit.runtime.probe import read_probe
from metafit.runtime.session import open_backend

WARM_UPS = 4  # The encoders' two ways have both been tried by then.
OTHER = """
import sys, numpy
from metafit import TryOn
model, probe = TryOn.load(sys.argv[1], threads=2, fit="pad"), numpy.load(f"{sys.argv[1]}/probe.npz")
pixels = {name: probe[name] for name in probe if name.endswith("_pixels")}
for _ in sys.stdin:
    print(model.session.backend.timer([pixels], ["picture"])(), flush=True)
"""


def other_checkout(stack, source, bundle):
    child = subprocess.Popen(
        [sys.executable, "-c", OTHER, bundle],
        env=os.environ | {"PYTHONPATH": source},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    stack.enter_context(child)

    def seconds():
        print(file=child.stdin, flush=True)
        return float(child.stdout.readline())

    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--beside", nargs=2, metavar=("OTHER_SRC", "OTHER_BUNDLE"))
    parser.add_argument("--runs", type=int, default=7)
    args = parser.parse_args()
    bundle = Bundle.open(args.bundle)
    work = [read_probe(bundle)[0]], [bundle.network.signature.delivered]

    with ExitStack() as stack:
        one, two = (stack.enter_context(closing(open_backend(bundle, threads=n))) for n in (1, 2))
        two.warm_up()
        pool = stack.enter_context(ThreadPoolExecutor(2))
        both = wall_clock(lambda: list(pool.map(lambda _: two.run(*work), range(2))))
        timers = {
            "one core": one.timer(*work),
            "two cores, one pair": two.timer(*work),
            "two cores, a batch": lambda: both() / 2,
        }
        if args.beside:
            timers["two cores, the other checkout"] = other_checkout(stack, *args.beside)
        for timer in (*timers.values(), *[timers["two cores, one pair"]] * WARM_UPS):
            timer()

        rounds = {}
        for _ in range(args.runs):
            before = placement(round_trip_ns())
            seconds = [timer() for timer in timers.values()]
            where = before if placement(round_trip_ns()) == before else "moving"
            rounds.setdefault(where, []).append(seconds)

    for where, rows in rounds.items():
        print(f"cores {where}, medians of {len(rows)} rounds")
        medians = [median(column) for column in zip(*rows, strict=True)]
        for name, seconds in zip(timers, medians, strict=True):
            print(f"  {name:<32}{1000 * seconds:7.1f} ms a pair  {medians[0] / seconds:.2f}×")


if __name__ == "__main__":
    main()
