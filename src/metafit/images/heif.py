"""What a HEIC or AVIF file says of its main picture and the decoders do not pass on.

Both are trees of boxes (ISO/IEC 23008-12). `ipco` lists properties, `ipma` gives them to the
pictures, and `pitm` names the main picture.
"""

import io
import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

from metafit.images.turns import combined

_LARGEST_INDEX = 1_000_000  # bytes; that of a 200-megapixel photo in 768 tiles has 40,000
_QUARTER_TURNS = (1, 8, 3, 6)  # anticlockwise
_MIRRORS = (4, 2)


class HeifHeader(NamedTuple):
    size: tuple[int, int] = (1, 1)
    orientation: int = 1
    av1_plane_bytes: float = 6
    """What a pixel's colour takes in the AV1 decoder; the most, if the file does not say."""


def read_header(file: IO[bytes]) -> HeifHeader:
    """Damage is left for the decoder to report."""
    file.seek(0)
    try:
        meta = dict(_boxes(io.BytesIO(next(b for kind, b in _boxes(file) if kind == b"meta")[4:])))
        tables = dict(_boxes(io.BytesIO(meta[b"iprp"])))
        listed = list(_boxes(io.BytesIO(tables[b"ipco"])))
        main = int.from_bytes(meta[b"pitm"][4:])
        own = [listed[number - 1] for number in _property_numbers(tables[b"ipma"], main) if number]
        return HeifHeader(
            struct.unpack(">4xII", dict(own)[b"ispe"]),
            combined(
                _QUARTER_TURNS[body[0] & 3] if kind == b"irot" else _MIRRORS[body[0] & 1]
                for kind, body in own
                if kind in (b"irot", b"imir")
            ),
            max((_plane_bytes(body) for kind, body in listed if kind == b"av1C"), default=6),
        )
    except (StopIteration, LookupError, struct.error):
        return HeifHeader()


def _boxes(file: IO[bytes]) -> Iterator[tuple[bytes, bytes]]:
    while len(head := file.read(8)) == 8:
        size, kind = struct.unpack(">I4s", head)
        length = int.from_bytes(file.read(8)) - 16 if size == 1 else size - 8
        if length < 0:  # it runs to the end of the file, as only the coded data does
            return
        body = file.read(min(length, _LARGEST_INDEX))
        yield kind, body
        file.seek(length - len(body), io.SEEK_CUR)


def _property_numbers(ipma: bytes, item: int) -> list[int]:
    id_bytes, number_bytes = 4 if ipma[0] else 2, 2 if ipma[3] & 1 else 1
    entries = io.BytesIO(ipma[8:])
    while owner := entries.read(id_bytes):
        numbers = [int.from_bytes(entries.read(number_bytes)) for _ in range(entries.read(1)[0])]
        if int.from_bytes(owner) == item:  # a number's top bit says whether it is essential
            return [number % (1 << 8 * number_bytes - 1) for number in numbers]
    return []


def _plane_bytes(av1c: bytes) -> float:
    deep, grey, half_across, half_down = (av1c[2] >> bit & 1 for bit in (6, 4, 3, 2))
    return (1 + deep) * (1 if grey else 1 + 2 / (1 + half_across) / (1 + half_down))
