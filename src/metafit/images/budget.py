"""The memory that reading a photo takes, and the semaphore by which threads share it."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from metafit.errors import InputError
from metafit.machine import release_free_memory, spare_container_bytes, spare_memory_bytes

MEMORY_LIMIT = 1_100_000_000

# Peak bytes for each pixel; benchmarks/photo_memory.py compares them with real peaks.
_BY_FORMAT = {"WEBP": 18, "AVIF": 12, "HEIF": 9, "TIFF": 8}  # the others decode in place
_BY_MODE = {"L": 3, "RGB": 5, "CMYK": 5, "RGBA": 8}  # with the copies that converting makes
_OTHER_MODE = 10
_PER_KEPT_PIXEL = 24  # colour management, turning and framing, which follow shrinking
_FIXED = 40_000_000  # the codecs' tables, then finding a mask

_FOR_THE_NETWORK = 150_000_000  # of a limited process's spare memory
_SMALL = 200_000_000  # this much is worth trying under any limit


def reading_bytes(image: Image.Image, factors: tuple[int, int]) -> int:
    """Estimate the peak of loading an opened image, and shrinking its sides by `factors`."""
    keyed = "transparency" in image.info
    per_pixel = _OTHER_MODE if keyed else _BY_MODE.get(image.mode, _OTHER_MODE)
    if image.format in _BY_FORMAT and getattr(image, "fp", None):  # not loaded yet
        deep = image.info.get("bit_depth", 8) > 8
        per_pixel = max(per_pixel, _BY_FORMAT[image.format] * (2 if deep else 1))
    padded = (image.height + 32) * (image.width + 32)  # a sliver's memory is mostly padding
    kept = math.ceil(image.height / factors[0]) * math.ceil(image.width / factors[1])
    return _FIXED + per_pixel * padded + _PER_KEPT_PIXEL * kept


def coefficient_bytes(jpeg: JpegImageFile) -> int:
    """Return what a just-opened JPEG of several scans keeps, at whatever scale it is decoded."""
    if (file := getattr(jpeg, "fp", None)) is None:  # loaded already
        return 0
    if not jpeg.info.get("progressive"):
        # Pillow has just read the first scan's header, which says if that has every channel.
        length = 6 + 2 * jpeg.layers
        file.seek(max(0, file.tell() - length - 2))
        if file.read(5) == bytes([0xFF, 0xDA, 0, length, jpeg.layers]):
            return 0
    samples: list[int] = [across * down for _, across, down, _ in jpeg.layer]
    return 2 * jpeg.height * jpeg.width * sum(samples) // max(samples)


class Budget:
    """A semaphore that counts bytes. A thread must hold at most one share."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.reset()

    def reset(self) -> None:
        self.turnstile = threading.RLock()  # held while waiting, so small shares cannot overtake
        self._released = threading.Condition()
        self._held = 0

    def check(self, size: int) -> None:
        """Raise InputError if `size` bytes could never be granted."""
        if size > self.limit:
            raise InputError(
                f"decoding it would take {_megabytes(size)} of memory, over the limit of "
                f"{_megabytes(self.limit)}; scale it down, or save it as a baseline JPEG",
                "photo_too_large",
            )

    @contextmanager
    def share(self, size: int) -> Iterator[None]:
        """Wait for `size` bytes. Raise MemoryError if the process lacks them with no share out."""
        self.check(size)
        with self.turnstile, self._released:
            if size > _SMALL:  # what earlier photos freed would count on top
                release_free_memory()
            while (room := self._room(size)) < self._held + size:
                if not self._held:
                    raise MemoryError(f"it takes {_megabytes(size)}; {_megabytes(room)} are free")
                self._released.wait()
            self._held += size
        try:
            yield
        finally:
            if size > _SMALL:
                release_free_memory()
            with self._released:
                self._held -= size
                self._released.notify()

    def _room(self, size: int) -> int:
        if self._held + size <= _SMALL:
            return self.limit
        spare = min(spare_memory_bytes(), spare_container_bytes()) - _FOR_THE_NETWORK
        return int(min(self.limit, max(_SMALL, spare)))


def _megabytes(size: int) -> str:
    return f"{math.ceil(size / 1e6):,} MB"


budget = Budget(MEMORY_LIMIT)
if hasattr(os, "register_at_fork"):  # a child has none of the threads that held shares
    os.register_at_fork(after_in_child=budget.reset)
