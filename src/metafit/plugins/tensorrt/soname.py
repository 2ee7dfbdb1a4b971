"""Makes a loaded shared library answer to a second name, without touching the disk."""

import ctypes
import os
import struct
import sys
from pathlib import Path

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_TAG = struct.Struct("<qQ")
_ET_DYN, _PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK, _READ_WRITE = 3, 1, 2, 0x6474E551, 6
_DT_NULL, _DT_NEEDED, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SONAME = 0, 1, 5, 6, 10, 14


def add_alias(alias: str, library: str) -> None:
    """Let `dlopen(alias)` reach the symbols of `library`, on Linux.

    The loader matches a name against the SONAMEs in the process before it searches any folder,
    and looks for a symbol in a library's dependencies. So an empty library is enough.
    """
    # Left open: the loader knows libraries by path too, and a reused number would name this one.
    descriptor = ctypes.CDLL(None).memfd_create(alias.encode(), 1)  # conda's `os` lacks it
    os.write(descriptor, _empty_library(alias, library))
    ctypes.CDLL(f"/proc/self/fd/{descriptor}")


def _empty_library(name: str, needed: str) -> bytes:
    with Path(sys.executable).open("rb") as python:
        identity, _, machine, *_ = _HEADER.unpack(python.read(_HEADER.size))
    null_symbol = bytes(24)
    strings = f"\0{name}\0{needed}\0".encode()
    tags_at = _HEADER.size + 3 * _SEGMENT.size
    symbols_at = tags_at + 6 * _TAG.size
    strings_at = symbols_at + len(null_symbol)
    end = strings_at + len(strings)

    def segment(kind: int, start: int, size: int, alignment: int) -> bytes:
        return _SEGMENT.pack(kind, _READ_WRITE, start, start, start, size, size, alignment)

    sizes = (_HEADER.size, _SEGMENT.size, 3, 0, 0, 0)
    return b"".join(
        [
            _HEADER.pack(identity, _ET_DYN, machine, 1, 0, _HEADER.size, 0, 0, *sizes),
            segment(_PT_LOAD, 0, end, 1 << 16),
            segment(_PT_DYNAMIC, tags_at, symbols_at - tags_at, 8),
            segment(_PT_GNU_STACK, 0, 0, 16),  # Without it, the loader makes stacks executable.
            _TAG.pack(_DT_SONAME, 1),
            _TAG.pack(_DT_NEEDED, len(name) + 2),
            _TAG.pack(_DT_SYMTAB, symbols_at),
            _TAG.pack(_DT_STRTAB, strings_at),
            _TAG.pack(_DT_STRSZ, len(strings)),
            _TAG.pack(_DT_NULL, 0),
            null_symbol,
            strings,
        ]
    )
