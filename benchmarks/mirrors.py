"""Measures live mirrors on a server of its own, on loopback, with a drawn figure at 640 × 480.

    python -m benchmarks.mirrors speed --engine BUNDLE
    python -m benchmarks.mirrors soak --engine BUNDLE --minutes 5

`speed` takes turns between `model.stream` and a mirror, whose client first leaves two frames
unanswered, as the page does, and then sends twice as fast as it is answered. `soak` runs four
mirrors beside photo requests, and holds every answer to its mirror, frame and garment.
"""

import argparse
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
from websockets.sync.client import connect

from benchmarks.server_load import jpeg, serving
from metafit import TryOn
from metafit.machine import wall_clock
from tools.drawing import poster

COLOURS = [(220, 20, 20), (20, 200, 20), (20, 20, 220), (220, 200, 20)]
FRAMES, ROUNDS, BITS = 32, 6, 7


def clip():
    return [np.pad(frame, [(0, 0), (120, 120), (0, 0)], "edge") for frame in poster.swaying(FRAMES)]


def film_at(seconds):
    """The frame that the camera shows then. The figure sways once in two seconds, at any rate."""
    return int(seconds / 2 * FRAMES) % FRAMES


def stamp_of(mirror, number):
    """The bits that frame `number` of this mirror shows in its top left corner."""
    return (mirror * FRAMES + number) >> np.arange(BITS) & 1


def write_catalog(folder):
    mask = np.asarray(poster.tops()[1]).min(2) < 250
    for number, colour in enumerate(COLOURS):
        top = np.where(mask[..., None], colour, 255).astype(np.uint8)
        (folder / f"{number}.jpg").write_bytes(jpeg(top))


class Mirror:
    def __init__(self, client, number, frames):
        self.number, self.frames, self.wrong, self.plain = number, [], 0, 0
        for at, frame in enumerate(map(np.copy, frames)):
            frame[:16, : 16 * BITS] = 255 * stamp_of(number, at).repeat(16)[:, None]
            self.frames.append(jpeg(frame))
        self.address = str(client.base_url.copy_with(scheme="ws", path="/mirror"))

    def run(self, seconds, rate=None):
        """Give the frames a second, and each frame's seconds from being sent to being decoded."""
        delays = []
        with connect(self.address, proxy=None, ping_interval=None) as line:
            line.send(json.dumps({"garment_id": str(self.number)}))
            line.recv()
            line.send(self.frames[0])  # The first frame has to find the person.
            line.recv()
            start, answered, sent = time.perf_counter(), 1, [0.0]
            while (now := time.perf_counter()) < start + seconds or not delays:
                wait = start + (len(sent) - 1) / rate - now if rate else None
                if wait <= 0 if rate else len(sent) - answered < 2:
                    line.send(self.frames[film_at(now - start)])
                    sent.append(now - start)
                    continue
                with suppress(TimeoutError):
                    answered = self._check(line.recv(wait), sent)
                    delays.append(time.perf_counter() - start - sent[answered - 1])
        return len(delays) / (sent[answered - 1] + delays[-1]), delays

    def _check(self, message, sent):
        head, _, picture = message.partition(b"\n")
        head, pixels = json.loads(head), cv2.imdecode(np.frombuffer(picture, np.uint8), 1)
        stamp = pixels[8, 8 : 16 * BITS : 16, 0] > 127
        is_right = np.array_equal(stamp, stamp_of(self.number, film_at(sent[head["frame"] - 1])))
        if head["opacity"] == 1:
            chest = np.median(pixels[170:230, 310:346, ::-1], (0, 1))
            is_right &= np.abs(chest - COLOURS).sum(1).argmin() == self.number
        self.plain += bool(head["problem"])
        self.wrong += not is_right
        return head["frame"]


def own_rate(model, garment, frames, seconds):
    with model.stream(garment) as dress:
        dress(frames[0], time.perf_counter())
        start, done = time.perf_counter(), 0
        while (now := time.perf_counter()) < start + seconds:
            dress(frames[film_at(now - start)], now)
            done += 1
    return done / (now - start)


def speed(engine, folder, seconds):
    frames, own, served = clip(), [], {"two unanswered": [], "twice as fast": []}
    with serving(engine, folder) as (_, client), TryOn.load(engine) as model:
        mirror, garment = Mirror(client, 0, frames), model.prepare_garment(folder / "0.jpg")
        while client.get("/garments").json()["checking"]:
            pass
        own_rate(model, garment, frames, 1)
        mirror.run(1)
        each = seconds / ROUNDS / 3
        for _ in range(ROUNDS):
            own.append(own_rate(model, garment, frames, each))
            served["two unanswered"].append(mirror.run(each))
            served["twice as fast"].append(mirror.run(each, 2 * served["two unanswered"][-1][0]))
    print(f"model.stream: {(own := np.mean(own)):.1f} frames a second")
    for name, runs in served.items():
        rate = np.mean([rate for rate, _ in runs])
        median, high = np.percentile(np.concatenate([delays for _, delays in runs]), [50, 95])
        print(
            f"{name}: {rate:.1f} a second, {rate / own:.2f} of that; on show after "
            f"{1000 * median:.0f} ms, {median * own:.1f} frames' time ({high * own:.1f} for 95%)"
        )
    print(f"{mirror.wrong} wrong frames, {mirror.plain} left plain")
    return bool(mirror.wrong or mirror.plain)


def soak(engine, folder, seconds):
    frames, request = clip(), {"files": {"person": jpeg(poster.person())}}
    request["data"] = {"garment_id": "0", "format": "jpeg"}
    with serving(engine, folder) as (server, client), ThreadPoolExecutor(len(COLOURS)) as pool:
        mirrors = [Mirror(client, number, frames) for number in range(len(COLOURS))]
        photos = []
        timed = wall_clock(lambda: photos.append(client.post("/tryon", **request)))
        alone = np.median([timed() for _ in range(5)])
        expected, beside, resident, wrong = photos[-1].raise_for_status().content, [], [], 0
        runs = [pool.submit(mirror.run, seconds) for mirror in mirrors]
        while not all(run.done() for run in runs):
            beside.append(timed())
            wrong += not is_alike(photos.pop().raise_for_status().content, expected)
            resident.append(server.memory_info().rss)
            time.sleep(
                beside[-1]
            )  # so that the mirrors have the server to themselves half the time
    for mirror, run in zip(mirrors, runs, strict=True):
        rate, delays = run.result()
        print(
            f"mirror {mirror.number}: {len(delays)} frames, {rate:.1f} a second, "
            f"{mirror.wrong} crossed, {mirror.plain} left plain"
        )
    print(
        f"{len(beside)} photos, {wrong} wrong: {1000 * np.median(beside):.0f} ms each, "
        f"at most {1000 * max(beside):.0f}; {1000 * alone:.0f} without mirrors"
    )
    sixths = [f"{np.median(part) / 1e6:.0f}" for part in np.array_split(np.array(resident), 6)]
    print(f"the server's memory in each sixth: {', '.join(sixths)} MB")
    return bool(wrong or any(mirror.wrong or mirror.plain for mirror in mirrors))


def is_alike(*files):
    """Allow for rounding, which may differ with the cores or the batch that a photo gets."""
    one, other = (cv2.imdecode(np.frombuffer(file, np.uint8), 1) for file in files)
    return one.shape == other.shape and cv2.PSNR(one, other) > 40


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=["speed", "soak"])
    parser.add_argument("--engine", type=Path, required=True, metavar="BUNDLE")
    parser.add_argument("--minutes", type=float, help="default: 1 for speed, 5 for soak")
    args = parser.parse_args()
    measure, usual = (speed, 1) if args.what == "speed" else (soak, 5)
    with tempfile.TemporaryDirectory() as folder:
        write_catalog(Path(folder))
        return measure(args.engine, Path(folder), 60 * (args.minutes or usual))


if __name__ == "__main__":
    sys.exit(main())
