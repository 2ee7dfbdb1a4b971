"""What each graph rewrite is worth: the pipeline with all of them, and with each left out.

    python -m benchmarks.rewrites CHECKPOINT --backend openvino

On a CPU back end each variant is timed in turns with the whole. For a GPU back end, which may
not be at hand, it counts the FP16 graph's multiply-adds, bytes and nodes instead.
"""

import argparse
import gc
import math
from pathlib import Path
from typing import get_args
from unittest import mock

from metafit.backends import BACKENDS, BackendName
from metafit.bench.timing import interleaved
from metafit.export import pipeline
from metafit.export.trace import trace
from metafit.graphs.nodes import CONVOLUTIONS, operands, serialise, shape
from metafit.machine import wall_clock
from metafit.models.checkpoint import load_checkpoint
from metafit.models.drawn_probe import figure_and_shirt
from metafit.models.warping import VITON_SIZE
from metafit.runtime.onnxruntime_cpu import load_graph
from metafit.runtime.openvino_cpu import CompiledGraph

CPU_BACKENDS = [name for name, traits in BACKENDS.items() if not traits.on_gpu]

# Fused into a convolution, or a mere change of view, in any engine.
FREE = ("Relu", "LeakyRelu", "Transpose")


def without(rewrite, traced, backend):
    """The stages with every rewrite that the back end gets, but for one."""

    def kept(steps):
        return tuple(step for step in steps if step is not rewrite)

    for_stages = {backend: kept(pipeline.STAGE_REWRITES.get(backend, ()))}
    with mock.patch.multiple(pipeline, REWRITES=kept(pipeline.REWRITES), STAGE_REWRITES=for_stages):
        half = backend not in CPU_BACKENDS
        return pipeline.stage_graphs(pipeline.optimised(traced), backend, half=half)


def timers(name, stages, backend):
    load = CompiledGraph if backend == "openvino" else load_graph
    loaded = [(stage, load(serialise(stage.model))) for stage in stages]
    tensors = {key: pixels[None] for key, pixels in figure_and_shirt(VITON_SIZE).items()}

    def run(part):
        for stage, graph in part:
            tensors.update(graph({spec.name: tensors[spec.name] for spec in stage.inputs}))

    return {
        f"{name}: encoders": wall_clock(lambda: run(loaded[:2])),
        f"{name}: rest": wall_clock(lambda: run(loaded[2:])),
    }


def counts(stages):
    multiply_adds = traffic = nodes = 0
    for node in (node for stage in stages for node in stage.model.graph):
        if node.op_type in CONVOLUTIONS:
            positions = node.outputs[0] if node.op_type == "Conv" else node.inputs[0]
            multiply_adds += math.prod(shape(node.inputs[1])) * math.prod(shape(positions)[2:])
        if node.op_type not in FREE:
            nodes += 1
            values = (*operands(node), *node.outputs)
            traffic += sum(math.prod(shape(value)) * value.dtype.itemsize for value in values)
    return f"{multiply_adds / 1e9:5.1f} G, {traffic / 1e6:4.0f} MB, {nodes:3} nodes"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--backend", choices=get_args(BackendName), default="openvino")
    parser.add_argument("--only", nargs="+", metavar="REWRITE", help="default: each")
    parser.add_argument("--runs", type=int, default=11)
    args = parser.parse_args()
    traced = trace(load_checkpoint(args.checkpoint).network, VITON_SIZE)
    rewrites = (*pipeline.REWRITES, *pipeline.STAGE_REWRITES.get(args.backend, ()))
    rewrites = [r for r in rewrites if not args.only or r.__name__ in args.only]
    variants = {"all": None} | {f"without {rewrite.__name__}": rewrite for rewrite in rewrites}
    variants.pop("without transpose_upsampling", None)  # no runtime knows what it lowers

    print(f"{'':<32}{'a new pair':<32}both encodings reused")
    if args.backend not in CPU_BACKENDS:
        for name, rewrite in variants.items():
            stages = without(rewrite, traced, args.backend)
            print(f"{name:<32}{counts(stages):<32}{counts(stages[2:])}")
        return
    whole = timers("all", without(None, traced, args.backend), args.backend)
    for name, rewrite in list(variants.items())[1:]:
        variant = timers("variant", without(rewrite, traced, args.backend), args.backend)
        ms = {k: v.p50_ms for k, v in interleaved(whole | variant, 1, args.runs).items()}
        new = sum(ms[key] for key in variant) / sum(ms[key] for key in whole)
        print(f"{name:<32}{f'{new:.2f}×':<32}{ms['variant: rest'] / ms['all: rest']:.2f}×")
        del variant
        gc.collect()  # graphs are cycles, and each variant takes two gigabytes


if __name__ == "__main__":
    main()
