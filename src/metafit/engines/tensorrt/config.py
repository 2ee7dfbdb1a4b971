"""The builder's settings, through Polygraphy, which knows each TensorRT version's spelling."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import polygraphy.config
from polygraphy.exception import PolygraphyException
from polygraphy.logger import G_LOGGER

from metafit.engines.tensorrt.network import inputs
from metafit.engines.tensorrt.target import Target
from metafit.errors import BuildError
from metafit.plugins.tensorrt import library
from metafit.plugins.tensorrt.reports import one_line


def create_config(builder: Any, network: Any, target: Target, max_batch: int) -> Any:
    trt = library.loaded()
    with _polygraphy():
        from polygraphy.backend.tensorrt_rtx import CreateConfigRTX
        from polygraphy.backend.trt import CreateConfig, Profile

        profiles = []
        for smallest, largest in _batch_ranges(network, max_batch):
            profiles.append(Profile())
            for tensor in inputs(network):
                item = tuple(tensor.shape)[1:]
                profiles[-1].add(tensor.name, (smallest, *item), (largest, *item), (largest, *item))
        if not library.is_rtx():
            create = CreateConfig(profiles=profiles)
        elif set(target.sms) <= set(library.rtx_sms()):
            capabilities = [divmod(sm, 10) for sm in target.sms]
            create = CreateConfigRTX(profiles=profiles, compute_capabilities=capabilities)
        else:
            create = CreateConfigRTX(profiles=profiles, use_gpu=True)
        config = create(builder, network)
    config.clear_flag(trt.BuilderFlag.TF32)  # FP32 in the graph means FP32.
    if library.is_rtx():
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # Or it cannot be captured.
    return config


def _batch_ranges(network: Any, max_batch: int) -> list[tuple[int, int]]:
    """Batch 1 keeps a profile of its own, since a dynamic one can be far slower."""
    for tensor in inputs(network):
        batch, *item = tensor.shape
        if -1 in item or batch not in ((-1,) if max_batch > 1 else (-1, 1)):
            raise BuildError(
                f"the input {tensor.name} has shape {tuple(tensor.shape)}; batches of up to "
                f"{max_batch} need its first axis, and no other, to be dynamic"
            )
    return [(1, 1)] if max_batch == 1 else [(1, 1), (1, max_batch)]


@contextmanager
def _polygraphy() -> Iterator[None]:
    """Polygraphy on the loaded library, neither printing nor running pip."""
    polygraphy.config.AUTOINSTALL_DEPS = False
    polygraphy.config.USE_TENSORRT_RTX = library.is_rtx()
    try:
        with G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # It gives RTX a timing cache.
            yield
    except PolygraphyException as error:
        raise BuildError(f"cannot configure the builder: {one_line(str(error))}") from error
