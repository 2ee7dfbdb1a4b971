import io
import os
import random
import signal
import struct
import subprocess
import sys
import threading
import time
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from drawn_photos import SIZE, encoded, scene, shirt, shirt_mask
from PIL import Image

from metafit.errors import InputError
from metafit.images import colour, garment_mask, garment_pixels, person_pixels
from metafit.images.budget import MEMORY_LIMIT, Budget, budget

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def png_claiming(mode, *size):
    file = encoded(Image.new(mode, (1, 1)))
    header = b"IHDR" + struct.pack(">II", *size) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def jpeg_claiming(width, height, **options):
    file = encoded(scene(), "JPEG", subsampling=0, **options)
    return file.replace(struct.pack(">BHH", 8, *SIZE), struct.pack(">BHH", 8, height, width), 1)


def with_a_scan_for_each_colour(jpeg):
    at = jpeg.index(b"\xff\xda")
    return jpeg[:at] + b"\xff\xda\0\x08\x01\x01\0\0\x3f\0" + jpeg[at + 14 :]


def webp_claiming(width, height):
    file = encoded(scene(), "WEBP")
    return file[:26] + struct.pack("<HH", width, height) + file[30:]


def tiff_claiming(side):
    file = encoded(Image.new("RGB", (77, 77)), "TIFF", compression="tiff_lzw")
    return file.replace(struct.pack("<HII", 3, 1, 77), struct.pack("<HII", 3, 1, side))


HUNGRY = {
    "transparent PNG": png_claiming("RGBA", 15_500, 15_500),
    "palette PNG": png_claiming("P", 15_500, 15_500),
    "a sliver": png_claiming("L", 1, 200_000_000),
    "progressive JPEG": jpeg_claiming(15_500, 15_500, progressive=True),
    "JPEG of three scans": with_a_scan_for_each_colour(jpeg_claiming(15_500, 15_500)),
    "WebP": webp_claiming(14_000, 14_000),
    "TIFF of one strip": tiff_claiming(14_000),
    "AVIF": encoded(scene(), "AVIF").replace(
        b"ispe" + struct.pack(">4xII", 192, 256), b"ispe" + struct.pack(">4xII", 14_000, 14_000)
    ),
}


@pytest.mark.parametrize("kind", HUNGRY)
def test_what_would_take_too_much_is_refused_from_its_header(kind):
    cause = r"decoding it would take [\d,]+ MB of memory, over the limit of 1,100 MB"
    with pytest.raises(InputError, match=f"^person photo: {cause}"):
        person_pixels(HUNGRY[kind], SIZE)
    with pytest.raises(InputError, match=f"^mask: {cause}"):
        garment_pixels(shirt(), HUNGRY[kind], SIZE)


def test_a_large_file_that_is_no_picture_is_called_so(tmp_path):
    with (tmp_path / "archive.jpg").open("wb") as file:
        file.truncate(2 * MEMORY_LIMIT)
    with pytest.raises(InputError, match="not a readable"):
        person_pixels(file.name, SIZE)


def test_a_tiffs_layers_count(monkeypatch):
    monkeypatch.setattr(budget, "limit", 60_000_000)
    person_pixels(encoded(scene(), "TIFF"), SIZE)
    with pytest.raises(InputError, match="would take"):
        person_pixels(encoded(scene(), "TIFF", tiffinfo={37724: bytes(10_000_000)}), SIZE)


@pytest.mark.filterwarnings("error")
def test_pillows_limit_does_not_call_a_tiff_damaged(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    for compression in ("raw", "tiff_lzw"):
        file = encoded(scene(), "TIFF", compression=compression)
        assert (person_pixels(file, SIZE) == np.asarray(scene())).all()


def test_a_heic_shrunk_in_bands_equals_one_shrunk_whole():
    noise = np.random.default_rng(0).integers(0, 256, (403, 301, 3), np.uint8)
    file = io.BytesIO()
    pillow_heif.from_pillow(Image.fromarray(noise)).save(file, enc_params={"preset": "ultrafast"})
    whole = pillow_heif.open_heif(file.getvalue()).to_pillow()
    assert (person_pixels(file, (32, 24)) == person_pixels(whole, (32, 24))).all()


def test_running_out_is_that_photos_error_and_keeps_no_pixels(monkeypatch):
    images = []

    def failing(decoded):
        images.append(weakref.ref(decoded.image))
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(colour, "srgb", failing)
        with pytest.raises(InputError, match=r"^garment photo: .* too little memory") as kept:
            garment_mask(encoded(shirt()))
    assert kept.value.__traceback__
    assert images[0]() is None
    with budget.share(MEMORY_LIMIT):  # so nothing is still held
        pass


def test_threads_decode_together_only_what_fits(monkeypatch):
    inside, crowds, convert = [], [], colour.srgb

    def slowly(photo):
        inside.append(photo)
        time.sleep(0.02)  # room for another thread to come in
        crowds.append(len(inside))
        inside.pop()
        return convert(photo)

    monkeypatch.setattr(budget, "limit", 100_000_000)  # for two small photos
    monkeypatch.setattr(colour, "srgb", slowly)
    files = encoded(shirt(), "JPEG"), encoded(shirt_mask(), "BMP")
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: garment_pixels(*files, SIZE), range(12)))
    assert max(crowds) == 2


def test_shares_never_add_up_to_more_than_the_limit():
    shared, held, totals = Budget(100), {}, []

    def work(seed):
        rng = random.Random(seed)
        for _ in range(100):
            first, second = rng.randint(0, 100), rng.randint(0, 100)
            with shared.share(first) as resize:
                held[seed] = min(first, second)
                held[seed] = second if resize(second) else first
                time.sleep(0)
                totals.append(sum(held.copy().values()))
                del held[seed]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert 90 < max(totals) <= 100


def test_small_shares_do_not_overtake_a_large_one():
    shared, order = Budget(100), []

    def take(size):
        with shared.share(size):
            order.append(size)

    with ThreadPoolExecutor(2) as pool, shared.share(10) as resize:
        for waiting, size in enumerate((100, 1)):
            pool.submit(take, size)
            while len(shared._waiting) + len(order) == waiting:
                time.sleep(0.001)
        assert not resize(11)
    assert order == [100, 1]


@linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_does_not_wait_for_its_parents_threads():
    file, holding, done = encoded(scene()), threading.Event(), threading.Event()

    def hold():
        with budget.share(MEMORY_LIMIT):
            holding.set()
            done.wait()

    threading.Thread(target=hold).start()
    holding.wait()
    if not (child := os.fork()):
        signal.alarm(20)
        try:
            os._exit(int(person_pixels(file, SIZE).shape != (*SIZE, 3)))
        finally:
            os._exit(2)
    done.set()
    assert os.waitpid(child, 0)[1] == 0


@linux
def test_under_a_cap_the_cause_is_memory_and_other_photos_load(tmp_path):
    (tmp_path / "large.jpg").write_bytes(jpeg_claiming(12_000, 12_000, progressive=True))
    scene().save(tmp_path / "small.jpg")
    script = """
import resource
from metafit.images import person_pixels
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 500_000_000,) * 2)
for name in ("large.jpg", "small.jpg"):
    try:
        print(person_pixels(name, (256, 192)).shape)
    except ValueError as error:
        print(error)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.startswith("person photo large.jpg: this process has too little memory")
    assert printed.endswith("(256, 192, 3)\n")


@linux
def test_real_peaks_are_within_the_estimates(tmp_path):
    cutout = shirt(scale=20)
    cutout.save(tmp_path / "progressive.jpg", progressive=True, subsampling=0)
    cutout.save(tmp_path / "one-strip.tif", compression="packbits", strip_size=2**30)
    cutout.putalpha(shirt_mask(20))
    cutout.save(tmp_path / "cutout.png", compress_level=1)
    benchmark = Path(__file__).parents[2] / "benchmarks/photo_memory.py"
    subprocess.run([sys.executable, benchmark, *tmp_path.iterdir()], check=True)
