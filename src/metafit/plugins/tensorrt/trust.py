"""Deciding whether to run the C++ library inside an engine, which is arbitrary native code."""

import hashlib
import os

OPT_IN = "METAFIT_ALLOW_HOST_CODE"

_built_here: set[bytes] = set()


def note_built(engine: bytes) -> None:
    """Trust an engine that this process has built, since its library has already run."""
    _built_here.add(hashlib.sha256(engine).digest())


def is_trusted(engine: bytes) -> bool:
    return os.environ.get(OPT_IN) == "1" or hashlib.sha256(engine).digest() in _built_here
