"""Soak a server of its own, on loopback.

    python -m benchmarks.server_load BUNDLE OTHER_BUNDLE --requests 20000 --clients 16

It holds every answer to its request, among stalled connections, edits of the catalogue and two
reloads.
"""

import argparse
import io
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count, product
from pathlib import Path

import httpx
import numpy as np
import psutil
from PIL import Image

from metafit import TryOn
from metafit.machine import wall_clock
from tools.drawing.sample import draw_sample

PEOPLE, GARMENTS, VERSIONS = 12, 4, 5
STALLS = (
    b"",
    b"GET / HTTP/1.1\r\nHo",
    b"POST /tryon HTTP/1.1\r\nHost: a\r\nContent-Length: 900000\r\n"
    b"Content-Type: multipart/form-data; boundary=b\r\n\r\n--b",
)


def jpeg(picture):
    file = io.BytesIO()
    (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(file, "JPEG")
    return file.getvalue()


@contextmanager
def serving(bundle, catalog, *flags):
    command = [sys.executable, "-c", "from metafit.cli.serve import main; main()", "--port=0"]
    command += [f"--engine={bundle}", f"--catalog={catalog}", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if "serving on" in line).split()[-1]
            threading.Thread(target=sys.stderr.writelines, args=[server.stderr]).start()
            limits = httpx.Limits(keepalive_expiry=2)
            with httpx.Client(base_url=url, timeout=120, trust_env=False, limits=limits) as client:
                yield psutil.Process(server.pid), client
        finally:
            server.terminate()


class Soak:
    def __init__(self, bundles, folder):
        self.bundles, self.link, self.catalog = bundles, folder / "bundle", folder / "catalog"
        self.people = [jpeg(draw_sample(1, n).person) for n in range(PEOPLE)]
        self.garments = [jpeg(tinted_top(n)) for n in range(GARMENTS * VERSIONS)]
        self.expected = {}
        for bundle in bundles:
            with TryOn.load(bundle) as model:
                for (p, person), (g, garment) in product(
                    enumerate(self.people), enumerate(self.garments)
                ):
                    self.expected[model.bundle.fingerprint[:12], p, g] = model(
                        person, garment
                    ).tobytes()
        self.catalog.mkdir()
        (self.catalog / "torn.jpg").write_bytes(b"no photo")
        self.link.symlink_to(bundles[0].resolve())
        self.begun, self.done, self.ids = [-1] * GARMENTS, [-1] * GARMENTS, {}
        for garment in range(GARMENTS):
            self.edit(garment)

    def edit(self, garment):
        self.begun[garment] += 1
        (self.catalog / ".new").write_bytes(self.garments[self.photo(garment, self.begun[garment])])
        (self.catalog / ".new").replace(self.catalog / f"{garment}.jpg")
        self.done[garment] += 1

    @staticmethod
    def photo(garment, edits):
        return garment * VERSIONS + edits % VERSIONS

    def request(self, client, number):
        """Its kind, its status, and whether the answer is right."""
        choose = random.Random(number)
        person, garment, chance = (
            choose.randrange(PEOPLE),
            choose.randrange(GARMENTS),
            choose.random(),
        )
        files, data = {"person": self.people[person]}, {"garment_id": str(garment)}
        if chance < 0.15:
            status, fields = choose.choice(
                [
                    (422, {"files": {"person": files["person"][:900]}, "data": data}),
                    (422, {"files": files, "data": {"garment_id": "torn"}}),
                    (404, {"files": files, "data": {"garment_id": "none"}}),
                    (413, {"files": {"person": bytes(1_100_000)}}),
                ]
            )
            found = client.post("/tryon", **fields).status_code
            return "bad", found, found == status
        if chance < 0.35:
            found = client.get(choose.choice(["/garments", f"/garments/{garment}"])).status_code
            return "browsing", found, found == 200
        if chance < 0.42 or person not in self.ids:
            answer = client.post("/people", files=files)
            old, self.ids[person] = self.ids.get(person), answer.json()["id"]
            client.delete(f"/people/{old}")
            return "upload", answer.status_code, answer.status_code == 200
        if chance < 0.8:
            files, data = {"format": (None, "png")}, data | {"person_id": self.ids[person]}
        first = self.done[garment]
        answer = client.post("/tryon", files=files, data=data)
        if answer.status_code != 200:
            replaced = data.get("person_id", self.ids[person]) != self.ids[person]
            return "try-on", answer.status_code, answer.status_code == 404 and replaced
        model, made = (
            answer.headers["metafit-model"][-12:],
            Image.open(io.BytesIO(answer.content)).tobytes(),
        )
        current = (self.photo(garment, n) for n in range(first, self.begun[garment] + 1))
        return f"try-on by {model}", 200, made in [self.expected[model, person, g] for g in current]

    def run(self, requests, clients):
        with (
            serving(self.link, self.catalog, "--max-upload-mb=1") as (server, client),
            ThreadPoolExecutor(clients) as pool,
        ):
            futures = [pool.submit(self.request, client, number) for number in range(requests)]
            stalled, resident, health, reloads = deque(), [], [], [(1 / 3, 1), (2 / 3, 0)]
            for tick in count():
                if futures[-1].done():
                    break
                health.append(wall_clock(lambda: client.get("/healthz").raise_for_status())())
                resident.append(server.memory_info().rss)
                self.edit(tick % GARMENTS)
                for start in STALLS * 4:
                    stalled.append(
                        socket.create_connection((client.base_url.host, client.base_url.port))
                    )
                    stalled[-1].sendall(start)
                while len(stalled) > 600:
                    stalled.popleft().close()
                if reloads and futures[int(reloads[0][0] * requests)].done():
                    self.link.unlink()
                    self.link.symlink_to(self.bundles[reloads.pop(0)[1]].resolve())
                    server.send_signal(signal.SIGHUP)
                time.sleep(0.3)
            outcomes = Counter(future.result() for future in futures)
            for each in stalled:
                each.close()
        for (kind, status, right), times in sorted(outcomes.items()):
            print(f"{times:>7} {kind}, status {status}{'' if right else ', WRONG'}")
        sixths = [f"{np.median(part) / 1e6:.0f}" for part in np.array_split(np.array(resident), 6)]
        print(f"{len(health)} edits; /healthz answered each time, within {max(health):.2f} s")
        print(f"the server's memory in each sixth: {', '.join(sixths)} MB")
        return not all(right for _, _, right in outcomes)


def tinted_top(number):
    drawn = draw_sample(2, number)
    tinted = drawn.garment * 0.5 + np.array([number * 5, 40, 100 - number * 5])
    return np.where(drawn.mask[..., None], tinted, 255).astype(np.uint8)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("bundles", type=Path, nargs=2)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=16)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        return Soak(args.bundles, Path(folder)).run(args.requests, args.clients)


if __name__ == "__main__":
    sys.exit(main())
