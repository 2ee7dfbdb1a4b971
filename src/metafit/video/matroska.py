"""A check of a Matroska or WebM file's structure (RFC 8794 and 9559).

FFmpeg skips a damaged part of such a file, and takes an early end for the real one. The duration
cannot reveal either, since a browser's recording has none.
"""

import zlib
from pathlib import Path
from typing import IO

_SEGMENT, _CLUSTER, _CHECKSUM = 0x18538067, 0x1F43B675, 0xBF
_CHUNK = 1 << 20


def is_whole(path: Path) -> bool:
    """Tell whether the file's elements have no gaps, fit in it, and match their checksums."""
    end, cluster_end = path.stat().st_size, 0
    with path.open("rb") as file:
        while file.tell() < end:
            name, size = _number(file), _number(file)
            if not (name and size):
                return False
            # Its top bit only marks a number's length. A recorder sets all bits: size unknown.
            is_known = bool(size & (size + 1))
            stop = file.tell() + is_known * (size - (1 << size.bit_length() - 1))
            if stop > end:
                return False
            if name == _SEGMENT and is_known:
                end = stop  # Players ignore what follows.
            if name == _CLUSTER:
                cluster_end = stop
            if name == _CHECKSUM and stop < cluster_end and not _sums_up(file, cluster_end):
                return False
            if name not in (_SEGMENT, _CLUSTER):
                file.seek(stop)
    return True


def _sums_up(file: IO[bytes], end: int) -> bool:
    """Tell whether the next four bytes are the CRC of all that follows them, up to `end`."""
    stated, found = int.from_bytes(file.read(4), "little"), 0
    for at in range(file.tell(), end, _CHUNK):
        found = zlib.crc32(file.read(min(_CHUNK, end - at)), found)
    return found == stated


def _number(file: IO[bytes]) -> int:
    """Read a variable-length integer with its marker bit, or return 0 if it is invalid."""
    first = file.read(1)
    length = 9 - int.from_bytes(first).bit_length()
    digits = first + file.read(length - 1)
    return int.from_bytes(digits) if len(digits) == length < 9 else 0
