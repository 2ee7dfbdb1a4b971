"""NNCF's INT8 beside ours, on the same pairs and on OpenVINO. It needs `pip install nncf`.

    python -m benchmarks.nncf_peer CHECKPOINT INT8_BUNDLE DATAROOT GIVEN.txt OTHERS.txt

NNCF gets the graph after our exact rewrites, and the photos that calibrated the bundle.
"""

import argparse
import statistics
import sys
from pathlib import Path

sys.modules["openvino_telemetry"] = None  # Both libraries would report their use.

import nncf  # noqa: E402
import openvino  # noqa: E402

from metafit import TryOn  # noqa: E402
from metafit.bench.benchmark import Workload  # noqa: E402
from metafit.bench.timing import interleaved  # noqa: E402
from metafit.bundle.measures import psnr  # noqa: E402
from metafit.calibration.division import divide_photos  # noqa: E402
from metafit.datasets.pairs import given_pairs  # noqa: E402
from metafit.evaluation.samples import Photos  # noqa: E402
from metafit.export.pipeline import optimised, single_graph  # noqa: E402
from metafit.export.trace import trace  # noqa: E402
from metafit.graphs.nodes import nodes_of, serialise  # noqa: E402
from metafit.machine import wall_clock  # noqa: E402
from metafit.models.checkpoint import network_behind  # noqa: E402

WEIGHTED = {"Convolution", "ConvolutionBackpropData", "GroupConvolution"}
STRUCTURE = {"Parameter", "Constant", "Result"}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("checkpoint", "bundle", "dataroot", "given", "others"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    loaded = TryOn.load(args.bundle)
    session = loaded.session
    network, signature = network_behind(session.bundle, [args.checkpoint], "-"), session.signature
    photos = Photos(given_pairs(args.dataroot, args.given), loaded.pipeline)
    given = divide_photos(photos, "int8").calibrating
    others = [photos.pixels(pair) for pair in given_pairs(args.dataroot, args.others)]

    def floats(pixels):
        return {name: tensor.numpy() for name, tensor in network.inputs(pixels).items()}

    graph = single_graph(optimised(trace(network, signature.size)), half=False, portable=True)
    assert not nodes_of(graph.graph, "Correlation")
    core, runners = openvino.Core(), {}
    model = core.read_model(serialise(graph))
    ops = model.get_ordered_ops()
    narrow = [
        op.get_friendly_name()
        for op in ops
        if op.get_type_name() in WEIGHTED and min(list(op.get_input_shape(1))[:2]) < 8
    ]
    other_types = sorted({op.get_type_name() for op in ops} - WEIGHTED - STRUCTURE)
    scopes = {
        "NNCF, as it comes": None,
        "NNCF, wide convolutions only": nncf.IgnoredScope(
            narrow, types=other_types, validate=False
        ),
    }
    for name, scope in scopes.items():
        data, preset = nncf.Dataset(given, floats), nncf.QuantizationPreset.MIXED
        quantised = nncf.quantize(model, data, preset=preset, ignored_scope=scope)
        compiled = core.compile_model(quantised, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        runners[name] = lambda pixels, compiled=compiled: compiled(floats(pixels))[0][0]
    timers = {name: wall_clock(lambda run=run: run(others[0])) for name, run in runners.items()}
    runners["metafit"] = lambda pixels: session.backend.run([pixels], ["tryon"])[0]["tryon"]
    timers["metafit"] = wall_clock(Workload.of(session, 1, "none"))

    expected = [network.answer(pixels)["tryon"] for pixels in others]
    for name, latency in interleaved(timers, 1, 11).items():
        scores = list(map(psnr, map(runners[name], others), expected))
        mean = statistics.fmean(scores)
        print(f"{name:<30} {mean:5.1f} dB, worst {min(scores):5.1f} dB, {latency.p50_ms:6.1f} ms")


if __name__ == "__main__":
    main()
