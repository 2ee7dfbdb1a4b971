"""The Python rows, in a process that imports the version under test: a JSON line in, and one out.

It uses only what commit 11b38e8 has too. Files have its server's encoder and quality.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from itertools import product
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
from PIL import Image

import metafit
from benchmarks.end_to_end.photos import frames, mask_of
from benchmarks.end_to_end.rows import Row
from metafit.errors import InputError
from metafit.runtime import session


class Replay:
    """A back end that runs each input once, and from then on repeats its answer."""

    def __init__(self, backend):
        self._backend, self._answers = backend, {}

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def turn(self, reading):
        return nullcontext(self._run)

    def _run(self, items, wanted, kept):
        key = *wanted, *kept, *(_sample(x) for item in items for x in item.values())
        if key not in self._answers:
            with self._backend.turn(items) as run:
                answer = run(items, wanted, kept)
            self._answers[key] = answer
        return self._answers[key]


def _sample(array):
    return array.flat[:: 1 + array.size // 251].tobytes() if hasattr(array, "flat") else id(array)


@cache
def loaded(replayed):
    real = session.open_backend
    backend = (lambda *args, **options: Replay(real(*args, **options))) if replayed else real
    with mock.patch.object(session, "open_backend", backend):
        return metafit.TryOn.load(sys.argv[1])


def file_of(pixels, image_format):
    if hasattr(metafit, "picture_bytes"):
        return metafit.picture_bytes(pixels, image_format, quality=92)
    from metafit.serve.pictures import encode

    return encode(Image.fromarray(pixels), image_format)


def request_for(row, model, people, garments):
    """Make a function that does the row's work once, and returns how many pictures that was."""
    mask = mask_of(Path(garments[0])) if row.garment == "masked" else None
    pair = Path(people[0]).read_bytes(), Path(garments[0]).read_bytes(), mask
    if row.known:
        pair = model.encode_person(pair[0]), model.encode_garment(*pair[1:])

    def dress():
        if hasattr(model, "encodings"):
            model.encodings.clear()
        file_of(model.batch([pair])[0], row.format)
        return 1

    def batch():
        sides = map(model.encode_person, people), map(model.encode_garment, garments)
        return len([file_of(pixels, row.format) for pixels in model.batch(product(*sides))])

    def trace():
        file_of(model.trace(*pair).picture, row.format)
        return 1

    def refusal():
        try:
            model(*pair)
        except InputError:
            return 1
        raise AssertionError("it was not refused")

    def stream():
        with model.stream(pair[1]) as dress:
            return len([dress(frame, n / 30) for n, frame in enumerate(pictures)])

    pictures = frames(Image.open(people[0])) if "stream" in row.feature else []
    others = {"batch": batch, "trace": trace, "refusal": refusal, "frame of a stream": stream}
    return others.get(row.feature, dress)


def measure(row, requests):
    """Return the seconds, the CPU seconds and the number of pictures."""
    row, replayed = Row(*row), row[0] == "replay"
    cv2.setNumThreads(1 if replayed else -1)  # so that a thread of a replay is one core
    model = loaded(replayed)
    work = [request_for(row, model, *files) for files in requests]
    with ThreadPoolExecutor(row.threads) as pool:
        start = np.array([time.perf_counter(), time.process_time()])
        pictures = sum(pool.map(lambda request: request(), work))
        return [*([time.perf_counter(), time.process_time()] - start), pictures]


def accepts(role, file):
    try:
        return bool(getattr(loaded(False), f"prepare_{role}")(file))
    except InputError:
        return False


if __name__ == "__main__":
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            answer = {"measure": measure, "accepts": accepts}[name](*arguments)
        except Exception as error:
            answer = f"{type(error).__name__}: {error}"
        print(json.dumps(answer), flush=True)
