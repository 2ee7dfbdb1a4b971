"""The memory that metafit expects each kind of picture to take, beside its real peak (Linux).

    python benchmarks/photo_memory.py [--megapixels 48] [FILE ...]

Exits with 1 if a peak is over its estimate, as after a change in Pillow or a codec.
"""

import argparse
import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageDraw

from metafit.errors import InputError
from metafit.images import footprint, garment_pixels
from metafit.machine import peak_memory_bytes

SIZE = (256, 192)


def write_pictures(folder: Path, megapixels: float) -> None:
    pillow_heif.register_heif_opener()
    mask = Image.new("L", (300, 400))
    ImageDraw.Draw(mask).ellipse((30, 40, 270, 360), 255)
    mask = mask.resize([round(side * (megapixels / 0.12) ** 0.5) for side in mask.size])
    rgb = Image.composite(*(Image.new("RGB", mask.size, c) for c in ("navy", "white")), mask)
    rgba = Image.merge("RGBA", [*rgb.split(), mask])
    deep, deep_grey = (np.asarray(image).astype(np.uint16) * 257 for image in (rgba, mask))
    exif = Image.Exif()
    exif[0x0112] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    turned = {"exif": exif.tobytes(), "icc_profile": profile}
    lzw, one_strip = {"compression": "tiff_lzw"}, {"strip_size": 2**31}
    heic = {"enc_params": {"preset": "ultrafast"}, **turned}
    kinds = {
        "baseline.jpg": (rgb, turned),
        "progressive.jpg": (rgb, {"progressive": True}),
        "progressive-cmyk.jpg": (rgb.convert("CMYK"), {"progressive": True}),
        "stereo.mpo": (rgb, {"save_all": True, "append_images": [rgb]}),
        "rgb.png": (rgb, turned),
        "rgba.png": (rgba, turned),
        "keyed.png": (rgb, {"transparency": (255, 255, 255)}),
        "grey.png": (mask, {}),
        "1-bit.png": (mask.convert("1"), {}),
        "16-bit.png": (Image.fromarray(deep_grey), {}),
        "16-bit-keyed.png": (Image.fromarray(deep_grey), {"transparency": 0}),
        "animated.png": (
            rgba,
            {"save_all": True, "append_images": [rgba.rotate(9)], "disposal": 1},
        ),
        "palette.gif": (mask.convert("P"), {"transparency": 0, "disposal": 2}),
        "rgb.bmp": (rgb, {}),
        "raw.tif": (rgb, {}),
        "turned.tif": (rgb, lzw | turned),
        "lab.tif": (rgb.convert("LAB"), lzw),
        "32-bit.tif": (mask.convert("I"), lzw),
        "one-strip.tif": (rgb, lzw | one_strip),
        "one-strip-ycbcr.tif": (rgb.convert("YCbCr"), lzw | one_strip),
        "rgb.webp": (rgb, {"method": 0}),
        "rgba.webp": (rgba, {"method": 0}),
        "lossless.webp": (rgba, {"method": 0, "lossless": True}),
        "rgb.avif": (rgb, {"speed": 10}),
        "rgba-444.avif": (rgba, {"speed": 10, "subsampling": "4:4:4"}),
        "rgb.heic": (rgb, heic),
        "tiled.heic": (rgb, heic | {"tile_size": 512}),
        "rgba-444.heic": (rgba, heic | {"chroma": 444}),
    }
    for name, (image, options) in kinds.items():
        image.save(folder / name, **options)
    for mode, chroma in (("RGB", 420), ("RGBA", 444)):
        frame = pillow_heif.from_bytes(f"{mode};16", mask.size, deep[..., : len(mode)].tobytes())
        frame.save(folder / f"10-bit-{chroma}.heic", chroma=chroma, **heic)
    avif = [cv2.IMWRITE_AVIF_DEPTH, 12, cv2.IMWRITE_AVIF_SPEED, 10, cv2.IMWRITE_AVIF_QUALITY, 100]
    cv2.imwrite(str(folder / "12-bit.avif"), deep >> 4, avif)
    cv2.imwrite(str(folder / "16-bit.tif"), deep, [cv2.IMWRITE_TIFF_ROWSPERSTRIP, mask.height])


def measure(path: Path, as_mask: bool) -> tuple[int, int]:
    """The estimate and the peak, in bytes."""
    estimates, estimate = [0], footprint.peak_bytes

    def recorded(*args, **options):
        estimates.append(estimate(*args, **options))
        return estimates[-1]

    footprint.peak_bytes = recorded
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = peak_memory_bytes()
    with suppress(InputError):
        garment_pixels(*((Image.new("RGB", (3, 4)), path) if as_mask else (path, None)), SIZE)
    return estimates[-1], peak_memory_bytes() - before


def apart(work: Callable, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(work, *args).result()


def report(paths: list[Path]) -> Iterator[bool]:
    print(f"{'MB':24}{'estimate':>10}{'peak':>6}{'as a mask':>12}{'peak':>6}")
    for path in paths:
        (a, b), (c, d) = (apart(measure, path, as_mask) for as_mask in (False, True))
        within = b <= a and d <= c
        row = f"{path.name:24}{a / 1e6:10.0f}{b / 1e6:6.0f}{c / 1e6:12.0f}{d / 1e6:6.0f}"
        print(row if within else f"{row}  over", flush=True)
        yield within


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="instead of drawn pictures")
    parser.add_argument("--megapixels", type=float, default=48)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not args.files:
            apart(write_pictures, Path(folder), args.megapixels)
        return int(not all(list(report(args.files or sorted(Path(folder).iterdir())))))


if __name__ == "__main__":
    sys.exit(main())
