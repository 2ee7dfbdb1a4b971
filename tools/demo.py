"""Dress a drawn figure with the bundle in OUT_DIR/bundle, and write OUT_DIR/demo.png."""

import argparse
import statistics
from pathlib import Path

from PIL import ImageOps

from metafit import TryOn
from metafit.machine import wall_clock
from metafit.sheets import sheet
from tools.drawing import poster

CELL = (600, 900)
TIMED_RUNS = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT_DIR")
    out = parser.parse_args().out
    person, tops = poster.person(), poster.tops()
    with TryOn.load(out / "bundle") as model:
        cells = [
            ImageOps.pad(picture, CELL)
            for picture in (person, *(model(person, top) for top in tops))
        ]
        model.encodings.max_bytes = 0  # so that each timed pair counts as new
        timer = wall_clock(lambda: model(person, tops[0]))
        milliseconds = 1000 * statistics.median(timer() for _ in range(TIMED_RUNS))
    for cell, top in zip(cells[1:], tops, strict=True):
        cell.paste(ImageOps.contain(top, (150, 200)), (12, CELL[1] - 212))
    sheet([cells], ["before", "after", "after"]).save(out / "demo.png", optimize=True)
    print(f"{milliseconds:.0f} ms from two new photos to {person.width} × {person.height}")
    print(f"wrote {out / 'demo.png'}")


if __name__ == "__main__":
    main()
