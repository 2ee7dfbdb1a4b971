"""The one kind of file that every cache on disk is made of."""

from concurrent.futures import ThreadPoolExecutor

from metafit.disk_cache import CacheFile


def test_a_cache_file_is_whole_or_empty(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    file, contents = CacheFile("tensorrt/timings", "key"), [bytes([n]) * 50_000 for n in range(16)]
    with ThreadPoolExecutor(4) as pool:
        seen = pool.map(lambda content: file.write(content) or file.read(), contents)
    assert set(seen) <= set(contents)
    [path] = (tmp_path / "metafit" / "tensorrt").iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert file.read() == b""
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # Nothing can be made inside a file.
    file.write(b"lost")
    assert file.read() == b""
