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
from unittest import mock

import cv2
import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageDraw

from metafit.errors import InputError
from metafit.images import garment_pixels
from metafit.images.budget import budget
from metafit.machine import peak_memory_bytes

SIZE = (256, 192)


def write_pictures(folder: Path, megapixels: float) -> None:
    pillow_heif.register_heif_opener()
    mask = Image.new("L", (300, 400))
    ImageDraw.Draw(mask).ellipse((30, 40, 270, 360), 255)
    mask = mask.resize([round(side * (megapixels / 0.12) ** 0.5) for side in mask.size])
    rgb = Image.composite(*(Image.new("RGB", mask.size, c) for c in ("navy", "white")), mask)
    rgba = Image.merge("RGBA", [*rgb.split(), mask])
    deep = np.asarray(rgba).astype(np.uint16) * 257
    exif = Image.Exif()
    exif[0x0112] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    turned = {"exif": exif.tobytes(), "icc_profile": profile}
    heic = {"enc_params": {"preset": "ultrafast"}, "tile_size": 512, **turned}
    kinds = {
        "baseline.jpg": (rgb, turned),
        "progressive.jpg": (rgb, {"progressive": True}),
        "rgb.png": (rgb, turned),
        "rgba.png": (rgba, turned),
        "grey.png": (mask, {}),
        "16-bit-grey.png": (Image.fromarray(deep[..., 3].copy()), {}),
        "palette.gif": (mask.convert("P"), {"transparency": 0}),
        "rgb.bmp": (rgb, {}),
        "turned.tif": (rgb, {"compression": "tiff_lzw", **turned}),
        "rgb.webp": (rgb, {"method": 0}),
        "rgb.avif": (rgb, {"speed": 10}),
        "tiled.heic": (rgb, heic),
    }
    for name, (image, options) in kinds.items():
        image.save(folder / name, **options)
    cv2.imwrite(str(folder / "16-bit.png"), deep[..., :3])


def measure(path: Path, as_mask: bool) -> tuple[int, int]:
    """Return the estimate and the peak, in bytes."""
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = peak_memory_bytes()
    with mock.patch.object(budget, "share", wraps=budget.share) as share, suppress(InputError):
        garment_pixels(*((Image.new("RGB", (3, 4)), path) if as_mask else (path, None)), SIZE)
    return share.call_args.args[0], peak_memory_bytes() - before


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
