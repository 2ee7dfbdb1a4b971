"""Checks that a Matroska, WebM or MPEG-TS file is whole.

FFmpeg skips a damaged part of such a file, and takes an early end for the real one. The duration
cannot reveal either, since MPEG-TS and a browser's recording have none.
"""

import zlib
from pathlib import Path
from typing import IO

_SEGMENT, _CLUSTER, _CHECKSUM = 0x18538067, 0x1F43B675, 0xBF
_CHUNK = 1 << 20
_TS_PACKETS = {188: 0, 192: 4, 204: 0}  # Each length, and where in such a packet its sync byte is.


def is_whole(path: Path, container: str) -> bool:
    """Check a file whose format FFmpeg calls `container`. Those that list their frames pass."""
    if container == "mpegts":
        return _ends_with_a_packet(path)
    return "matroska" not in container or _has_all_elements(path)


def _ends_with_a_packet(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 1024, 0))
        tail = file.read()
    return any(set(tail[at - length :: -length]) == {0x47} for length, at in _TS_PACKETS.items())


def _has_all_elements(path: Path) -> bool:
    """Tell whether the elements (RFC 9559) have no gaps, fit, and match their checksums."""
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
