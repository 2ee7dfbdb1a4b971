import pytest
from support import lacking

from metafit.errors import BackendError


@pytest.fixture(scope="session")
def trt():
    """TensorRT-RTX, which builds engines without a GPU, with the plugins registered."""
    try:
        from metafit.plugins.tensorrt import register_plugins

        return register_plugins("tensorrt-rtx")
    except BackendError as error:
        lacking(f"TensorRT-RTX ({error})")


@pytest.fixture(scope="session")
def builder(trt):
    """`builder(**options)` is an `EngineBuilder`, by default for one GPU that need not be here."""
    from metafit.engines.tensorrt.builder import EngineBuilder

    return lambda **options: EngineBuilder("tensorrt-rtx", **{"gpu": "sm_89"} | options)
