"""Whether to run the C++ plugin library that an engine carries: it can do all that its user can."""

import hashlib
import os

OPT_IN = "METAFIT_ALLOW_HOST_CODE"

_built_here: set[bytes] = set()


def note_built(engine: bytes) -> None:
    """This process's user has just built it, and so has already run its library."""
    _built_here.add(hashlib.sha256(engine).digest())


def is_trusted(engine: bytes) -> bool:
    return os.environ.get(OPT_IN) == "1" or hashlib.sha256(engine).digest() in _built_here
