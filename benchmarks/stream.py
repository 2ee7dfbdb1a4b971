"""How steady, how true and how fast `model.stream` is, beside single calls on the same frames.

python -m benchmarks.stream BUNDLE GARMENT CLIP... [--only flicker path speed memory]
"""

import argparse
import time
import tracemalloc
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path

import av
import cv2
import numpy as np

from metafit import TryOn
from metafit.errors import InputError
from metafit.pipelines.tops.customer import find_customer
from metafit.pipelines.tops.pose import Search

RATE = 30


def frames_of(clip, count=None):
    with av.open(clip) as file:
        return [frame.to_ndarray(format="rgb24") for frame in islice(file.decode(video=0), count)]


def streamed(model, garment, frames):
    with model.stream(garment) as dress:
        for number, frame in enumerate(frames):
            yield dress(frame, number / RATE)


def one_by_one(model, garment, frames):
    for frame in frames:
        with suppress(InputError):
            [frame] = model.batch([(frame, garment)])
        yield frame


def flicker(frames, results):
    """The mean change from one result to the next, where the try-on is and the scene is still."""
    changes = []
    for (before, dressed_before), (now, dressed) in pairwise(zip(frames, results, strict=True)):
        is_still = cv2.blur(cv2.absdiff(now, before).max(2).astype(np.float32), (15, 15)) < 4
        is_dressed = cv2.absdiff(dressed, now).max(2) > 25
        changes.append(cv2.absdiff(dressed, dressed_before)[is_still & is_dressed])
    return np.concatenate(changes).mean()


def camera_path(size, count):
    """Matrices that pan by a tenth of the picture and zoom by a fifth, with one sudden step."""
    for number in range(count):
        phase = 2 * np.pi * number / count
        zoom, pan = 1 - 0.1 * (1 - np.cos(phase)), 0.1 * np.sin(phase) + 0.03 * (phase > np.pi)
        shift = np.array([(1 - zoom) / 2 + pan, (1 - zoom) / 2 + 0.02 * np.sin(2 * phase)])
        yield np.column_stack([zoom * np.eye(2), shift * size[::-1]])


def path_errors(model, garment, photo, count=60):
    """How far the top is from where the first frame had it, in torsos, as a camera moves.

    Each result is moved back, and compared with the first by optical flow over the top.
    """
    size, rng = photo.shape[1::-1], np.random.default_rng(0)
    path = list(camera_path(photo.shape[:2], count))
    moved = (cv2.warpAffine(photo, m, size, borderMode=cv2.BORDER_REPLICATE) for m in path)
    noisy = (cv2.add(x, rng.normal(0, 2, x.shape), dtype=cv2.CV_8U) for x in moved)
    first, *others = (
        cv2.warpAffine(result, matrix, size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
        for result, matrix in zip(streamed(model, garment, noisy), path, strict=True)
    )
    on_top = cv2.absdiff(first, photo).max(2) > 25
    torso = find_customer(Search(model.pipeline.finder, photo)).torso
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    first, *others = (cv2.cvtColor(x, cv2.COLOR_RGB2GRAY) for x in (first, *others))
    return [np.hypot(*flow.calc(first, x, None)[on_top].T).mean() / torso for x in others]


def timed(results):
    start = time.perf_counter()
    count = sum(1 for _ in results)
    return (time.perf_counter() - start) / count


def at_720p(frame):
    tall = cv2.resize(frame, None, fx=720 / len(frame), fy=720 / len(frame))
    margin = max(0, 1280 - tall.shape[1]) // 2
    return cv2.copyMakeBorder(tall, 0, 0, margin, margin, cv2.BORDER_REPLICATE)


def peak_bytes(results):
    """Count Python's and NumPy's memory, which is all that a stream itself takes."""
    tracemalloc.start()
    timed(results)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def report_flicker(model, garment, clips):
    ratios = []
    for name, frames in clips.items():
        ours, single = (flicker(frames, f(model, garment, frames)) for f in (streamed, one_by_one))
        ratios.append(ours / single)
        print(f"{name}: flicker {ours:.2f}, frame by frame {single:.2f}")
    print(f"flicker is {np.mean(ratios):.2f} of frame by frame, on average")


def report_path(model, garment, clips):
    for name, frames in clips.items():
        errors = path_errors(model, garment, frames[0])
        print(
            f"{name}: off its path by {np.mean(errors):.1%} of the torso, at most {max(errors):.1%}"
        )


def report_speed(model, garment, clips):
    for name, own in clips.items():
        for frames in (own, [*map(at_720p, own)]):
            timed(one_by_one(model, garment, frames[1:3]))  # A first call sets things up.
            ours = timed(streamed(model, garment, frames))
            single = timed(one_by_one(model, garment, frames[::6]))
            height, width, _ = frames[0].shape
            rate = f"{1 / ours:.1f} frames a second, {ours / single:.2f} of a call's time"
            print(f"{name} at {width} × {height}: {rate}")


def report_memory(model, garment, clips):
    frames = next(iter(clips.values()))[:15]
    for laps in (1, 10):
        peak = peak_bytes(streamed(model, garment, (frames + frames[::-1]) * laps))
        print(f"{2 * laps * len(frames)} frames: at most {peak / 1e6:.1f} MB")


REPORTS = {
    "flicker": report_flicker,
    "path": report_path,
    "speed": report_speed,
    "memory": report_memory,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("bundle", type=Path)
    parser.add_argument("garment", type=Path, help="one with a print shows the most")
    parser.add_argument("clips", type=Path, nargs="+")
    parser.add_argument("--only", nargs="+", choices=REPORTS, default=REPORTS)
    parser.add_argument("--frames", type=int, default=45, help="of each clip")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--old-clothes", choices=("keep", "remove"))
    args = parser.parse_args()
    clips = {clip.stem: frames_of(clip, args.frames) for clip in args.clips}
    with TryOn.load(args.bundle, threads=args.threads, old_clothes=args.old_clothes) as model:
        garment = model.encode_garment(args.garment)
        for name in args.only:
            REPORTS[name](model, garment, clips)


if __name__ == "__main__":
    main()
