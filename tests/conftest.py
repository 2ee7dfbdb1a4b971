"""Shared fixtures. Imports wait inside them: a GPU machine may have little besides PyTorch."""

import functools
import os
from pathlib import Path

import pytest

import metafit  # noqa: F401  (turns ONNX Runtime's telemetry off before any test imports it)

os.environ["METAFIT_POSE"] = "none"  # Only the tests of the pose networks fetch them.

ARCHITECTURES = ("pfafn", "pfafn-lite")


def pytest_collection_modifyitems(items):
    """Start the longest file first, so that no worker is left with it at the end."""
    items.sort(key=lambda item: item.path.name != "test_outfit_engines.py")


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("METAFIT_REFERENCE_DATA")
    if not folder:
        pytest.skip("METAFIT_REFERENCE_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", params=ARCHITECTURES)
def architecture(request):
    return request.param


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory):
    """`checkpoint_of(architecture)` is the folder of a narrow network with random weights."""
    from networks import narrow_network, save_checkpoint

    @functools.cache
    def save(architecture):
        return save_checkpoint(narrow_network(architecture), tmp_path_factory.mktemp("weights"))

    return save


@pytest.fixture(scope="session")
def build(checkpoint_of, tmp_path_factory):
    """`build(architecture, **options)` is the folder of a narrow bundle, shared: copy to change it.

    It asks for the CPU and `networks.SIZE` unless `options` says otherwise.
    """
    from networks import SIZE, remembering_traces

    from metafit.building.build import build_bundle
    from metafit.building.options import BuildOptions

    @functools.cache
    def build(architecture="pfafn", **options):
        output = tmp_path_factory.mktemp("built") / "bundle"
        defaults = {"size": SIZE, "target": "auto" if "backend" in options else "cpu"}
        with remembering_traces():
            build_bundle(BuildOptions(output, (checkpoint_of(architecture),), **defaults | options))
        return output

    return build


@pytest.fixture(scope="session")
def bundle(build):
    return build("pfafn")


@pytest.fixture(scope="session")
def posed_bundle(build):
    """With the real pose networks, for `fit="auto"`. It downloads them, so its tests are slow."""
    from support import lacking

    from metafit.errors import CheckpointError

    try:
        return build("pfafn-lite", pose=None)
    except CheckpointError:
        lacking("a package index with mediapipe")


@pytest.fixture(scope="session")
def customer(tmp_path_factory):
    """The file of a drawn, full-length figure, whom the pose networks find."""
    from tools.drawing import poster

    poster.person().save(file := tmp_path_factory.mktemp("customer") / "customer.jpg", quality=95)
    return file


@pytest.fixture
def quick_traces():
    """For tests that build in this process: each network is traced only once in the session."""
    from networks import remembering_traces

    with remembering_traces():
        yield
