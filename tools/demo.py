"""Dress drawn figures with the bundle in OUT_DIR/bundle, and write OUT_DIR/demo.png."""

import argparse
import statistics
import time
from pathlib import Path

from metafit import TryOn
from metafit.sheets import Picture, sheet
from tools.drawing.sample import draw_sample

# Training draws from streams 0 to 4, so the model has seen none of these.
STREAM = 9
DRAWINGS = (21, 23, 11, 19)
TIMED_RUNS = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT_DIR")
    out = parser.parse_args().out
    samples = [draw_sample(0, STREAM, number) for number in DRAWINGS]
    with TryOn.load(out / "bundle") as model:
        strips: list[list[Picture]] = [
            [s.person, s.garment, model(s.person, s.garment, s.mask)] for s in samples
        ]
        milliseconds = []
        for _ in range(TIMED_RUNS):
            start = time.perf_counter()
            model(samples[0].person, samples[0].garment, samples[0].mask)
            milliseconds.append(1000 * (time.perf_counter() - start))
    rows = [left + right for left, right in zip(strips[::2], strips[1::2], strict=True)]
    sheet(rows, ["person", "garment", "result"] * 2).save(out / "demo.png", optimize=True)
    print(f"{statistics.median(milliseconds):.1f} ms a try-on (median of {TIMED_RUNS})")
    print(f"wrote {out / 'demo.png'}")


if __name__ == "__main__":
    main()
