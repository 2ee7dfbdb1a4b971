"""NVRTC builds every kernel for every GPU, and the cache can only save time."""

import shutil

import pytest
from support import lacking

try:
    from benchmarks.kernel_resources import KERNELS, find_tool, instructions, resources, widest
    from metafit.plugins import compiler
except ImportError:
    lacking("cuda-bindings")

from metafit.errors import BackendError

SOURCES = sorted({kernel.source for kernel in KERNELS.values()})


@pytest.fixture
def tools():
    for name in ("cuobjdump", "nvdisasm"):
        if not find_tool(name):
            lacking(name)


@pytest.mark.usefixtures("tools")
@pytest.mark.parametrize("sm", [75, 80, 86, 89, 90, 100, 120])
@pytest.mark.parametrize("source", SOURCES)
def test_compiles_without_spills_and_fits_a_multiprocessor(source, sm):
    used = resources(compiler.cached_cubin(source, sm))
    assert set(used) == {name for name, k in KERNELS.items() if k.source == source}
    for name, usage in used.items():
        assert (usage["STACK"], usage["LOCAL"]) == (0, 0), name
        assert usage["REG"] * KERNELS[name].threads <= 65536, name
        assert KERNELS[name].shared_bytes <= 65536, name  # All that Turing has.


@pytest.mark.usefixtures("tools")
@pytest.mark.parametrize(("sm", "mma"), [(75, "HMMA.1688.F32"), (90, "HMMA.16816.F32")])
def test_fast_paths_use_tensor_cores_and_16_byte_accesses(sm, mma):
    code = instructions(compiler.cached_cubin("correlation_mma.cu", sm))
    assert all(opcodes[mma] for opcodes in code.values())
    large = code["correlation_mma_large"]
    assert large["LDSM.16.M88.4"]
    assert widest(large, "LDGSTS" if sm >= 80 else "LDG") == widest(large, "STG") == 16
    warp = instructions(compiler.cached_cubin("warp.cu", sm))
    assert widest(warp["warp_vector_f16"], "LDG") == widest(warp["warp_vector_f16"], "STG") == 16
    assert widest(warp["warp_scalar_f16"], "STG") == 2


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """A folder with one quick source and its header, an empty cache, and a count of compiles."""
    sources = tmp_path / "sources"
    sources.mkdir()
    (sources / "value.cuh").write_text("constexpr int value = 1;")
    (sources / "tiny.cu").write_text(
        '#include "value.cuh"\n__global__ void k(int* p) {*p = value;}'
    )
    monkeypatch.setattr(compiler, "SOURCES", sources)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    compiles, compile_cubin = [], compiler.compile_cubin
    monkeypatch.setattr(
        compiler, "compile_cubin", lambda *a: compiles.append(a) or compile_cubin(*a)
    )
    return compiles


def test_cache_is_keyed_by_all_that_shapes_the_code(tiny, monkeypatch):
    first = compiler.cached_cubin("tiny.cu", 80)
    assert first.startswith(b"\x7fELF")
    assert compiler.cached_cubin("tiny.cu", 80) == first
    assert len(tiny) == 1
    assert compiler.cached_cubin("tiny.cu", 90) != first
    (compiler.SOURCES / "value.cuh").write_text("constexpr int value = 2;")
    assert compiler.cached_cubin("tiny.cu", 80) != first
    (compiler.SOURCES / "tiny.cu").write_text("__global__ void k() {}")
    compiler.cached_cubin("tiny.cu", 80)
    monkeypatch.setattr(compiler, "version", lambda: (99, 0))
    compiler.cached_cubin("tiny.cu", 80)
    assert len(tiny) == 5


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-1] + b"?"])
def test_damaged_cache_is_mended(tiny, tmp_path, damage):
    cubin = compiler.cached_cubin("tiny.cu", 80)
    (entry,) = (tmp_path / "cache/metafit/kernels").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiler.cached_cubin("tiny.cu", 80) == compiler.cached_cubin("tiny.cu", 80) == cubin
    assert len(tiny) == 2


def test_unwritable_cache_is_harmless(tiny, tmp_path):
    cubin = compiler.cached_cubin("tiny.cu", 80)
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert compiler.cached_cubin("tiny.cu", 80) == cubin


@pytest.mark.parametrize(("sm", "message"), [(70, "SM 75 or newer"), (990, "--upgrade")])
def test_unsupported_gpu_is_named(sm, message):
    with pytest.raises(BackendError, match=message):
        compiler.compile_cubin("warp.cu", sm)


def test_compile_error_carries_the_log(tiny):
    (compiler.SOURCES / "value.cuh").write_text("")
    with pytest.raises(BackendError, match='"value" is undefined'):
        compiler.compile_cubin("tiny.cu", 80)
