"""Dress a drawn figure with the bundle in OUT_DIR/bundle, in a photo and in a clip."""

import argparse
import statistics
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageOps

from metafit import TryOn
from metafit.machine import wall_clock
from metafit.sheets import sheet
from metafit.video import dress_clip
from tools.drawing import poster

CELL = (600, 900)
TIMED_RUNS = 10
FRAMES, FRAME_RATE = 50, 20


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
        animate(model, tops[0], out)
        model.encodings.max_bytes = 0  # so that each timed pair counts as new
        timer = wall_clock(lambda: model(person, tops[0]))
        milliseconds = 1000 * statistics.median(timer() for _ in range(TIMED_RUNS))
    for cell, top in zip(cells[1:], tops, strict=True):
        cell.paste(ImageOps.contain(top, (150, 200)), (12, CELL[1] - 212))
    sheet([cells], ["before", "after", "after"]).save(out / "demo.png", optimize=True)
    print(f"{milliseconds:.0f} ms from two new photos to {person.width} × {person.height}")
    print(f"wrote {out / 'demo.png'}, and the clip as {out / 'demo.mp4'} and {out / 'demo.webp'}")


def animate(model: TryOn, top: Image.Image, out: Path) -> None:
    """Write clip.mp4, dress it as demo.mp4, and put both in an animation that GitHub can show."""
    plain, dressed = out / "clip.mp4", out / "demo.mp4"
    drawn = list(poster.swaying(FRAMES))
    with av.open(f"file:{plain}", "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, {"preset": "veryfast", "crf": "14"})
        stream.width, stream.height = drawn[0].size
        for frame in [*map(av.VideoFrame.from_image, drawn), None]:
            container.mux(stream.encode(frame))
    dress_clip(model, plain, top, dressed)
    with av.open(f"file:{plain}") as before, av.open(f"file:{dressed}") as after:
        pairs = zip(before.decode(video=0), after.decode(video=0), strict=True)
        first, *rest = (Image.fromarray(np.hstack([f.to_image() for f in pair])) for pair in pairs)
    options = {"duration": 1000 // FRAME_RATE, "quality": 70, "method": 2}
    first.save(out / "demo.webp", append_images=rest, save_all=True, **options)


if __name__ == "__main__":
    main()
