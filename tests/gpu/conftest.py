"""`device` is first a fake, then a real GPU, so that the hardware tests' own code runs in CI."""

import gc
import importlib.util

import pytest
from support import lacking

from metafit.errors import BackendError

# A GPU machine may have little besides PyTorch, and these build and run whole bundles.
if not all(map(importlib.util.find_spec, ("cv2", "msgspec", "onnxscript", "PIL"))):
    collect_ignore = ["test_gpu_executors.py", "test_gpu_tryon.py", "test_pytorch_backends.py"]


def _driver():
    try:
        from metafit.plugins import driver
    except ModuleNotFoundError:
        lacking("cuda-bindings")
    return driver


@pytest.fixture(scope="session")
def real_gpu():
    try:
        return _driver().open_device()
    except BackendError as error:
        pytest.skip(f"needs an NVIDIA GPU: {error}")


@pytest.fixture
def fake(monkeypatch):
    """The fake driver. Whatever a test has made on it must be gone afterwards."""
    driver = _driver()
    from cuda.bindings import driver as cuda
    from fake_driver import FakeDriver

    try:
        has_driver = bool(cuda.cuDriverGetVersion())
    except RuntimeError:
        has_driver = False
    driver.open_device.cache_clear()
    fake = FakeDriver(monkeypatch, check_arguments=not has_driver)
    fake.device = driver.open_device()
    yield fake
    if fake.leftovers:
        gc.collect()
    driver.open_device.cache_clear()
    assert not fake.leftovers


@pytest.fixture(params=["fake", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def device(request):
    found = request.getfixturevalue(request.param)
    return found.device if request.param == "fake" else found
