"""`metafit-bench --photos`: from two files to a JPEG, step by step."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from metafit.bench.benchmark import Workload, setting
from metafit.bench.timing import Latency, interleaved
from metafit.images.inputs import read_photo
from metafit.images.silhouette import find_silhouette
from metafit.machine import peak_memory_bytes, wall_clock
from metafit.pipelines.settings import OUTFIT
from metafit.pipelines.tryon import TryOn
from metafit.runtime.photos import Photo

NETWORK = "the network, a new pair"


@dataclass(frozen=True)
class PhotoBenchmark:
    setting: dict[str, str]
    steps: dict[str, Latency]
    peak_host_bytes: int | None


def benchmark_photos(model: TryOn, person: Path, garment: Path, runs: int | None) -> PhotoBenchmark:
    pair = model.prepare_person(person), model.prepare_garment(garment)
    [finish] = model.dress([pair])
    picture = Image.fromarray(finish())

    def anew(prepare: Callable[[Path], Photo], photo: Path) -> Callable[[], object]:
        return lambda: model.method.forget(prepare(photo))

    steps: dict[str, Callable[[], object]] = {
        NETWORK: Workload.of(model.session, 1, "none"),
        "reading and framing the person": anew(model.prepare_person, person),
        "reading and placing the garment": anew(model.prepare_garment, garment),
    }
    if model.bundle.job == OUTFIT:
        steps["pasting it onto the person"] = lambda: model.method.item(pair, pair)
    else:
        product = read_photo(garment, 1024)
        steps["  of which, its mask"] = lambda: find_silhouette(product.image, product.size)
        steps["laying the result into the photo"] = finish
    steps["encoding a JPEG"] = lambda: picture.save(io.BytesIO(), "JPEG", quality=95)
    latencies = interleaved({name: wall_clock(step) for name, step in steps.items()}, 1, runs)
    facts = {"fit": model.fit, "result": f"{picture.height}x{picture.width}"}
    return PhotoBenchmark(setting(model.session, 1) | facts, latencies, peak_memory_bytes())
