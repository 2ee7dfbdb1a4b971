"""Which photo each value of a graph comes from."""

from collections import defaultdict

import onnx_ir as ir

from metafit.export.graph import operands

_PHOTO_OF_INPUT = {"person": "person", "garment": "garment", "mask": "garment"}


def photo_sources(graph: ir.Graph) -> defaultdict[ir.Value, frozenset[str]]:
    """For each value, those of "person" and "garment" that it depends on."""
    sources: defaultdict[ir.Value, frozenset[str]] = defaultdict(frozenset)
    for value in graph.inputs:
        sources[value] = frozenset([_PHOTO_OF_INPUT[str(value.name).removesuffix("_pixels")]])
    for node in graph:
        for output in node.outputs:
            sources[output] = frozenset().union(*(sources[value] for value in operands(node)))
    return sources
