"""Photos of each kind that users bring, made from a few ordinary ones when first asked for."""

import struct
from itertools import count
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageCms, ImageOps

FRAMES = 45

_SIZES = {
    "small": (640, 480),
    "screenshot": (2532, 1170),
    "24 MP": (5712, 4284),
    "48 MP": (8064, 6048),
    **dict.fromkeys(["12 MP", "phone", "HEIC"], (4032, 3024)),
}
_SUFFIXES = {"screenshot": ".png", "cut-out": ".png", "HEIC": ".heic", "clip": ".mp4"}
_P3 = (0.51512, 0.2412, -0.00105), (0.29198, 0.69225, 0.04189), (0.1571, 0.06657, 0.78407)
_variants = count(1)


class Photos:
    def __init__(self, originals: dict[str, list[Path]], folder: Path) -> None:
        self._originals, self._folder = originals, folder

    def file(self, role: str, kind: str, number: int = 0) -> Path:
        """Give a "person" or "garment" of this kind. A "masked" one has its mask beside it."""
        originals = self._originals["garment" if kind == "nobody" else role]
        original = originals[number % len(originals)]
        path = self._folder / f"{role} {original.stem} {kind}{_SUFFIXES.get(kind, '.jpg')}"
        if not path.exists():
            _write(ImageOps.exif_transpose(Image.open(original)).convert("RGB"), kind, path)
        return path


def mask_of(garment: Path) -> Path:
    return garment.with_name(f"{garment.stem}_mask.png")


def variant(jpeg: bytes) -> bytes:
    """Change a JPEG's pixels a little, by its quantisation table, so that no cache knows it."""
    file, number = bytearray(jpeg), next(_variants)
    table = file.index(b"\xff\xdb\0\x43") + 5
    for bit in range(16):
        file[table + 3 + bit] += number >> bit & 1
    return bytes(file)


def frames(photo: Image.Image) -> list[np.ndarray]:
    """Pan over a photo, a pixel a frame."""
    wide = np.pad(np.asarray(photo), ((0, 0), (FRAMES // 2, FRAMES // 2), (0, 0)), "edge")
    return [wide[:, left : left + photo.width].copy() for left in range(FRAMES)]


def _write(photo: Image.Image, kind: str, path: Path) -> None:
    if kind in _SIZES:
        photo = _at_size(photo, _SIZES[kind])
    options = {"quality": 92, "compress_level": 1}
    if kind in ("phone", "24 MP", "48 MP"):  # stored on its side, in Display P3
        photo, exif = photo.transpose(Image.Transpose.ROTATE_90), Image.Exif()
        exif[0x0112] = 6
        options |= {"exif": exif, "icc_profile": _display_p3()}
    elif kind == "HEIC":
        import pillow_heif

        pillow_heif.register_heif_opener()
        options = {"quality": 50, "enc_params": {"preset": "ultrafast"}, "tile_size": 512}
    elif kind in ("cut-out", "masked"):
        from metafit import garment_mask

        mask = garment_mask(photo)
        photo.putalpha(mask) if kind == "cut-out" else mask.save(mask_of(path))
    elif kind == "clip":
        return _write_clip(frames(_at_size(photo, _SIZES["small"])), path)
    return photo.save(path, **options)


def _at_size(photo: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Enlarge or pad a photo, and give it a camera's grain, which is what codecs spend time on."""
    height, width = size
    padded = ImageOps.pad(photo, (photo.width, photo.width * height // width), color="white")
    pixels = cv2.resize(np.asarray(padded), (width, height), interpolation=cv2.INTER_CUBIC)
    grain = np.random.default_rng(0).integers(0, 7, size, np.uint8)
    return Image.fromarray(cv2.subtract(pixels, cv2.merge([grain] * 3)))


def _display_p3() -> bytes:
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), _P3, strict=True):
        [offset] = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(x * 65536) for x in xyz))
    return bytes(profile)


def _write_clip(pictures: list[np.ndarray], path: Path) -> None:
    import av

    with av.open(path, "w") as clip:
        stream = clip.add_stream("h264", 30, {"preset": "ultrafast"})
        stream.height, stream.width, _ = pictures[0].shape
        for picture in pictures:
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        clip.mux(stream.encode())
