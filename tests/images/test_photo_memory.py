import io
import os
import random
import re
import signal
import struct
import subprocess
import sys
import threading
import time
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from drawn_photos import SIZE, encoded, scene, shirt, shirt_mask
from PIL import Image

from metafit.errors import InputError
from metafit.images import colour, garment_mask, garment_pixels, person_pixels
from metafit.images.budget import MEMORY_LIMIT, Budget, budget
from metafit.images.inputs import read_photo

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def png_claiming(mode, *size):
    file = encoded(Image.new(mode, (1, 1)))
    header = b"IHDR" + struct.pack(">II", *size) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def jpeg_claiming(width, height, subsampling=0, **options):
    file = encoded(scene(), "JPEG", subsampling=subsampling, **options)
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


def heif_claiming(file, width, height):
    return re.sub(rb"(?s)(?<=ispe\0{4}).{8}", lambda _: struct.pack(">II", width, height), file)


def small_heic():
    file = io.BytesIO()
    pillow_heif.from_pillow(scene()).save(file, enc_params={"preset": "ultrafast"})
    return file.getvalue()


HUNGRY = {
    "transparent PNG": png_claiming("RGBA", 15_500, 15_500),
    "palette PNG": png_claiming("P", 15_500, 15_500),
    "a sliver": png_claiming("L", 1, 200_000_000),
    "progressive JPEG": jpeg_claiming(15_500, 15_500, progressive=True),
    "JPEG of three scans": with_a_scan_for_each_colour(jpeg_claiming(15_500, 15_500)),
    "WebP": webp_claiming(13_000, 13_000),
    "TIFF": tiff_claiming(14_000),
    "AVIF": heif_claiming(encoded(scene(), "AVIF"), 14_000, 14_000),
    "HEIC": heif_claiming(small_heic(), 14_000, 14_000),
}
PROMISED = {
    "200 MP JPEG": jpeg_claiming(16_320, 12_240)[:1000],
    "200 MP progressive JPEG": jpeg_claiming(16_320, 12_240, "4:2:0", progressive=True)[:1000],
    "48 MP PNG": png_claiming("RGBA", 8064, 6048),
    "48 MP HEIC": heif_claiming(small_heic(), 8064, 6048)[:-50],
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


def test_a_file_too_long_to_hold_is_refused_unread(tmp_path):
    with (tmp_path / "long.webp").open("wb") as file:
        file.write(encoded(scene(), "WEBP"))
        file.truncate(MEMORY_LIMIT)
    with pytest.raises(InputError, match="would take 2,200 MB"):
        person_pixels(file.name, SIZE)


@pytest.mark.parametrize("kind", PROMISED)
def test_the_largest_photos_from_phones_are_admitted_in_a_container(kind, monkeypatch):
    """These files have only a header, so one that is admitted is then found to be cut short."""
    monkeypatch.setattr("metafit.images.budget.spare_container_bytes", lambda: 1_500_000_000)
    with pytest.raises(InputError, match="damaged or cut short"):
        read_photo(PROMISED[kind], 2048)


def test_the_mask_of_a_200_megapixel_photo_is_admitted():
    with pytest.raises(InputError, match=r"^mask: .*damaged or cut short"):
        garment_pixels(shirt(), png_claiming("L", 12_240, 16_320), SIZE)


def test_a_small_container_refuses_a_large_photo_and_reads_a_small_one(monkeypatch):
    monkeypatch.setattr("metafit.images.budget.spare_container_bytes", lambda: 400_000_000)
    with pytest.raises(InputError, match=r"too little memory .*takes 4\d\d MB; 250 MB are free"):
        person_pixels(PROMISED["48 MP PNG"], SIZE)
    assert (person_pixels(encoded(scene()), SIZE) == np.asarray(scene())).all()


@pytest.mark.filterwarnings("error")
def test_pillows_limit_does_not_call_a_tiff_damaged(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    for compression in ("raw", "tiff_lzw"):
        file = encoded(scene(), "TIFF", compression=compression)
        assert (person_pixels(file, SIZE) == np.asarray(scene())).all()


def test_running_out_is_that_photos_error_and_keeps_no_pixels(monkeypatch):
    images = []

    def failing(decoded, longest):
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

    def slowly(photo, longest):
        inside.append(photo)
        time.sleep(0.02)  # room for another thread to come in
        crowds.append(len(inside))
        inside.pop()
        return convert(photo, longest)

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
            with shared.share(size := rng.randint(0, 100)):
                held[seed] = size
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

    with ThreadPoolExecutor(2) as pool, shared.share(10):
        pool.submit(take, 100)
        while shared.turnstile.acquire(blocking=False):  # until the large one is waiting
            shared.turnstile.release()
            time.sleep(0.001)
        assert not wait([pool.submit(take, 1)], timeout=0.05).done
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
