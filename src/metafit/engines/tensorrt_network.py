"""ONNX to a strongly typed TensorRT network, with every custom node a plugin."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from metafit.errors import BuildError
from metafit.plugins.tensorrt import library
from metafit.plugins.tensorrt.ops import NAMESPACE
from metafit.plugins.tensorrt.reports import Report, logger, one_line


class CustomNode(NamedTuple):
    name: str
    op: str


def custom_nodes(onnx_file: Path) -> list[CustomNode]:
    try:
        graph = onnx.load(onnx_file, load_external_data=False).graph
    except (OSError, DecodeError) as error:
        raise BuildError(f"cannot read {onnx_file} as ONNX: {error}") from error
    return [CustomNode(node.name, node.op_type) for node in graph.node if node.domain == NAMESPACE]


def parse(builder: Any, onnx_file: Path, report: Report) -> tuple[Any, Any]:
    """The network, and the parser, which holds its weights until the engine is built."""
    trt = library.loaded()
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger())
    if not parser.parse_from_file(str(onnx_file)):
        place, cause = "", report.cause
        if parser.num_errors:
            error = parser.get_error(0)
            if error.node_operator():
                place = f" at the {error.node_operator()} node {error.node_name()!r}"
            cause = report.cause if report.plugin_failures else one_line(error.desc())
        raise BuildError(f"TensorRT cannot read {onnx_file.name}{place}:\n{cause}")
    return network, parser


def check_network(network: Any, nodes: Sequence[CustomNode]) -> None:
    """The parser silently inlines a node's function where it finds no plugin for it."""
    kind = library.loaded().LayerType.PLUGIN_V3
    plugins = [layer.name for layer in network if layer.type == kind]
    if len(plugins) < len(nodes):
        node = next(node for node in nodes if node.name not in plugins)
        raise BuildError(
            f"TensorRT replaced the {node.op} node {node.name!r} by standard layers.\n"
            f'To become a plugin, it needs the attribute plugin_namespace="{NAMESPACE}".'
        )


def check_engine(engine: bytes, nodes: Sequence[CustomNode]) -> None:
    """An engine names each plugin that it needs. Asking its inspector would take a GPU."""
    for op in sorted({node.op for node in nodes}):
        if op.encode() not in engine:
            raise BuildError(f"the engine that TensorRT built lacks the {op} plugin")
