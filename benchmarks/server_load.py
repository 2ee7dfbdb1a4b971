"""Loads a server of its own on loopback, and checks that every answer belongs to its request.

    python -m benchmarks.server_load BUNDLE --requests 2000 --clients 16
    python -m benchmarks.server_load BUNDLE --requests 96 --new-pairs

With --new-pairs every request is good and no encoding is reused, and the throughput is set
beside metafit-bench's, with which it takes turns.
"""

import argparse
import io
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil
from PIL import Image

from metafit import TryOn
from metafit.bench.benchmark import Workload
from metafit.bench.timing import interleaved
from metafit.machine import wall_clock
from metafit.runtime.session import read_probe

ROUNDS = 6


def photo(pixels, seed, kind="JPEG"):
    """`pixels` with a patch that is this seed's alone."""
    marked = pixels.copy()
    marked[100:116, 88:104] = np.random.default_rng(seed).integers(0, 200, (16, 16, 3))
    file = io.BytesIO()
    Image.fromarray(marked).save(file, kind, quality=95)
    return file.getvalue()


def requests(model, count, new_pairs):
    """Each request's files, and the status that it should get."""
    pixels, choices, mask = read_probe(model.bundle)[0], random.Random(0), io.BytesIO()
    Image.fromarray(pixels["mask_pixels"][..., 0]).save(mask, "PNG")
    for number in range(count):
        files = {
            "person": photo(pixels["person_pixels"], number),
            "garment": photo(pixels["garment_pixels"], number if new_pairs else number % 7),
            "mask": mask.getvalue(),
        }
        faults = [
            (files | {"person": files["person"][:900]}, 422),
            (files | {"garment": choices.randbytes(5000)}, 422),
            ({"garment": files["garment"]}, 422),
            (files | {"person": bytes(1_100_000)}, 413),
        ]
        yield (files, 200) if new_pairs or choices.random() < 0.7 else choices.choice(faults)


def load(url, process, planned, clients):
    def send(request):
        response = client.post("/tryon", files=request[0])
        resident.append(process.memory_info().rss)
        return response

    resident, start = [], time.perf_counter()
    with (
        httpx.Client(base_url=url, timeout=120, trust_env=False) as client,
        ThreadPoolExecutor(clients) as pool,
    ):
        responses = list(pool.map(send, planned))
    return responses, time.perf_counter() - start, resident


def bench_throughput(model):
    timer = wall_clock(Workload.of(model.session, 1, "none"))
    return interleaved({"": timer}, 1, 10)[""].pictures_per_second


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--new-pairs", action="store_true")
    args = parser.parse_args()
    model = TryOn.load(args.bundle)
    planned = list(requests(model, args.requests, args.new_pairs))

    command = [Path(sys.executable).with_name("metafit-serve"), "--engine", args.bundle]
    command += ["--port=0", "--max-upload-mb=1", f"--queue={2 * args.clients}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if "serving on" in line).split()[-1]
            responses, resident, seconds, benches = [], [], 0, []
            for part in np.array_split(np.arange(len(planned)), ROUNDS):
                chosen = [planned[index] for index in part]
                answers, took, sizes = load(url, psutil.Process(server.pid), chosen, args.clients)
                responses, resident, seconds = responses + answers, resident + sizes, seconds + took
                benches.append(bench_throughput(model))
        finally:
            server.terminate()

    statuses, wrong = Counter(response.status_code for response in responses), 0
    for (files, status), response in zip(planned, responses, strict=True):
        if response.status_code != status:
            wrong += 1
        elif status == 200:
            wrong += not np.array_equal(Image.open(io.BytesIO(response.content)), model(**files))
    quarters = [f"{part.max() / 1e6:.0f}" for part in np.array_split(np.array(resident), 4)]
    print(f"statuses {dict(statuses)}; answers that are not their request's: {wrong}")
    print(f"the server's peak memory in each quarter: {', '.join(quarters)} MB")
    served, bench = statuses[200] / seconds, statistics.harmonic_mean(benches)
    print(f"{served:.2f} pictures/s; metafit-bench {bench:.2f}; ratio {served / bench:.2f}")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
