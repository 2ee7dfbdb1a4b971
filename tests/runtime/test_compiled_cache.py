"""OpenVINO's compiled stages, kept between loads."""

import math
import shutil

import numpy as np
import pytest
from drawn_photos import scene, shirt
from support import bundle_of

from metafit import TryOn
from metafit import disk_cache as cache
from metafit.models.graphonomy.network import Graphonomy
from metafit.models.openpose import OpenPose
from metafit.models.pasta.network import PastaGan
from metafit.models.pfafn import Pfafn
from metafit.runtime import openvino_cpu


@pytest.fixture
def blobs(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return lambda: {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.blob")}


def picture(bundle):
    with TryOn.load(bundle) as model:
        return np.array(model(scene(), shirt()))


@pytest.mark.parametrize("options", [{}, {"max_batch": 3}], ids=["single", "batched"])
def test_they_are_reused_and_a_damaged_one_is_made_again(build, options, blobs):
    expected, kept = picture(bundle := build("pfafn", **options)), blobs()
    assert len(kept) == 4
    (damaged := min(kept)).chmod(0o600)
    content = damaged.read_bytes()
    damaged.write_bytes(content[:-20_000] + bytes(20_000))
    assert np.array_equal(picture(bundle), expected)
    assert [path for path, time in blobs().items() if kept.get(path) != time] == [damaged]
    assert damaged.read_bytes()[-20_000:] != bytes(20_000)


def test_the_cache_is_bounded_and_may_be_unwritable(bundle, blobs, monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "FOLDERS_BYTES", 1_000_000)
    expected = picture(bundle)
    assert 0 < sum(path.stat().st_size for path in blobs()) <= 1_000_000
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert np.array_equal(picture(bundle), expected)


@pytest.mark.parametrize(
    ("kind", "size", "frees"),
    [
        (PastaGan, (512, 320), True),
        (Graphonomy, (512, 320), True),
        (OpenPose, (512, 320), False),
        (Pfafn, (256, 192), False),
        (Pfafn, (512, 384), False),
        (Pfafn, (1024, 768), True),
    ],
)
def test_only_large_networks_free_their_scratch(kind, size, frees, tmp_path):
    network = bundle_of(tmp_path, signature=kind.signature(size), max_batch=1).network
    assert openvino_cpu._is_large(network) == frees


@pytest.mark.parametrize(
    ("size", "weight_bytes", "spare", "lanes"),
    [
        ((256, 192), 9e6, math.inf, 8),
        ((256, 192), 5e8, math.inf, 4),
        ((256, 192), 5e8, 2e9, 2),
        ((256, 192), 5e8, -1, 1),
        ((1024, 768), 9e3, math.inf, 1),
    ],
)
def test_lanes_fit_the_memory(size, weight_bytes, spare, lanes, tmp_path, monkeypatch):
    monkeypatch.setattr(openvino_cpu, "spare_container_bytes", lambda: spare)
    network = bundle_of(tmp_path, signature=Pfafn.signature(size), max_batch=1).network
    assert openvino_cpu._most_lanes(network, weight_bytes) == lanes


def test_lanes_load_after_the_bundle_and_the_cache_are_gone(bundle, blobs, tmp_path):
    expected = picture(copy := shutil.copytree(bundle, tmp_path / "copy"))
    with TryOn.load(copy) as model:
        for folder in list(tmp_path.iterdir()):
            shutil.rmtree(folder)
        model.warm_up()
        assert np.array_equal(model(scene(), shirt()), expected)


def test_giving_the_scratch_memory_back_changes_no_picture(bundle, monkeypatch):
    expected = picture(bundle)
    monkeypatch.setattr(openvino_cpu, "_LARGE_INPUT_PIXELS", 0)
    assert np.array_equal(picture(bundle), expected)
