"""Compiles the kernels with NVRTC, which needs no toolkit, headers or GPU, and caches them."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from metafit.disk_cache import CacheFile
from metafit.errors import BackendError
from metafit.extras import install_command

SOURCES = Path(__file__).with_name("kernels")
OLDEST_SM = 75

_log = logging.getLogger(__name__)


def cached_cubin(source: str, sm: int) -> bytes:
    """Return machine code for one file of kernels/, compiling it unless the cache has it."""
    recipe = (_read(source), _headers(), _options(sm), version())
    file = CacheFile(f"kernels/{Path(source).stem}-sm{sm}", *recipe)
    if not (cubin := file.read()):
        _log.info("Compiling %s for SM %d", source, sm)
        cubin = compile_cubin(source, sm)
        file.write(cubin)
    return cubin


def compile_cubin(source: str, sm: int) -> bytes:
    """Compile to machine code, not PTX, which a driver older than NVRTC would refuse."""
    if sm < OLDEST_SM:
        raise BackendError(f"The kernels need a GPU of SM {OLDEST_SM} or newer, not SM {sm}.")
    if sm not in _call(nvrtc.nvrtcGetSupportedArchs):
        major, minor = version()
        package = "nvidia-cuda-nvrtc-cu12" if major == 12 else f"'nvidia-cuda-nvrtc=={major}.*'"
        raise BackendError(
            f"NVRTC {major}.{minor} does not know SM {sm}: pip install --upgrade {package}"
        )
    headers, options = _headers(), _options(sm)
    program = _call(
        nvrtc.nvrtcCreateProgram,
        *(_read(source), source.encode()),
        *(len(headers), list(headers.values()), list(headers)),
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            cause = log.rstrip(b"\0\n").decode(errors="replace")
            raise BackendError(f"NVRTC could not compile {source} for SM {sm}: {cause}")
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def version() -> tuple[int, int]:
    major, minor = _call(nvrtc.nvrtcVersion)
    return major, minor


def _read(name: str) -> bytes:
    return (SOURCES / name).read_bytes()


def _headers() -> dict[bytes, bytes]:
    return {path.name.encode(): path.read_bytes() for path in sorted(SOURCES.glob("*.cuh"))}


def _options(sm: int) -> list[bytes]:
    return [f"--gpu-architecture=sm_{sm}".encode(), b"--std=c++17"]


def _fetch(program: Any, get_size: Callable[..., Any], get: Callable[..., Any]) -> bytes:
    buffer = bytearray(_call(get_size, program))
    _call(get, program, buffer)
    return bytes(buffer)


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:  # The bindings raise this when the library is absent.
        raise BackendError(
            "NVRTC, which compiles the kernels, was not found. "
            f"In metafit's checkout: {install_command('kernels')}"
        ) from error
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise BackendError(f"{function.__name__} failed with {status.name}.")
    return results[0] if len(results) == 1 else results
