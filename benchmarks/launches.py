"""Each FP16 engine's launches and bytes, and the longest chain of them, as TensorRT-RTX builds it.

    python -m benchmarks.launches CHECKPOINT [--gpu sm_89]

It needs no GPU. The two encoders run side by side, so the chain has only the longer one. Bytes are
those of each layer's inputs and results for one pair, without the weights.
"""

import argparse
import logging
import math
import re
import tempfile
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from metafit.engines.targets import compile_stage
from metafit.engines.tensorrt.builder import EngineBuilder
from metafit.export import pipeline
from metafit.export.trace import trace
from metafit.graphs.nodes import serialise
from metafit.models.checkpoint import load_checkpoint
from metafit.models.warping import VITON_SIZE

BACKEND = "tensorrt-rtx"
ITEM_BYTES = {"Float": 4, "Int32": 4, "Int64": 8, "Half": 2, "UInt8": 1, "Bool": 1}


class Cost(NamedTuple):
    launches: int
    bytes: int

    def __str__(self):
        return f"{self.launches} launches, {self.bytes / 1e6:5.1f} MB"


def engine_costs(model, gpu="sm_89"):
    """Measure each stage of an optimised graph, and the longest chain of them, as "chain"."""
    builder, costs = EngineBuilder(BACKEND, gpu=gpu), {}
    for stage in pipeline.stage_graphs(model, BACKEND, half=True):
        with _tensorrt_log() as records, tempfile.TemporaryDirectory() as scratch:
            compile_stage(builder, stage.name, serialise(stage.model), Path(scratch))
        messages = [record.getMessage() for record in records]
        *_, listing = (text for text in messages if text.startswith("TensorRT: Layers:"))
        layers = re.findall(r"^Name: .*", listing, re.MULTILINE)
        costs[stage.name] = Cost(len(layers), sum(map(_bytes, layers)))
    chain = max(costs["person"], costs["garment"]), costs["warp"], costs["generate"]
    return costs | {"chain": Cost(*map(sum, zip(*chain, strict=True)))}


def _bytes(layer):
    without_weights = re.sub(r"Constants: .*?Outputs: ", "", layer)
    tensors = re.findall(r"Dimensions: \[([\d,]+)\].*?Datatype: (\w+)", without_weights)
    return sum(math.prod(map(int, dims.split(","))) * ITEM_BYTES[dtype] for dims, dtype in tensors)


@contextmanager
def _tensorrt_log():
    """Read the layers from the builder's log, since an engine's inspector needs a GPU."""
    logger, handler = logging.getLogger("metafit.plugins.tensorrt"), BufferingHandler(10**9)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield handler.buffer
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--gpu", default="sm_89")
    args = parser.parse_args()
    model = pipeline.optimised(trace(load_checkpoint(args.checkpoint).network, VITON_SIZE))
    built = engine_costs(model, args.gpu)
    with mock.patch.dict(pipeline.STAGE_REWRITES, {BACKEND: ()}):
        plain = engine_costs(model, args.gpu)

    print(f"{'':<10}{'as built':>24}{'without stage rewrites':>28}")
    for name in built:
        print(f"{name:<10}{built[name]!s:>24}{plain[name]!s:>28}")


if __name__ == "__main__":
    main()
